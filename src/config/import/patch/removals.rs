//! The ways to take a flag or a variable out of a text, the smallest first.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::edit::{Edit, after_line, indent, line, line_before, pattern};

/// A value of JSON can be this long.
const LONGEST_BYTES: usize = 1500;

/// What belongs to a name and stands before it.
static OPENING: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(\bexport +|\bENV +|\bEnvironment=|-e +|--env[ =]|(\{ *)?"?\bname"?: *)?["']?$"#)
});
/// A line that has lost all that it said.
static EMPTIED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*-?\s*,?\s*\\?\s*(#.*)?$"));
static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\s(#[^\r\n]*)"));

/// Where a word may end.
fn ends(text: &str, from: usize) -> impl Iterator<Item = usize> {
    let signs = text[from..]
        .char_indices()
        .map(move |(at, sign)| (from + at, sign));
    let signs = signs
        .chain([(text.len(), '\n')])
        .take_while(move |(at, _)| *at < from + LONGEST_BYTES);
    let is_end = |(at, sign): &(usize, char)| {
        (sign.is_whitespace() || ",])};\"'".contains(*sign))
            && !text[..*at].ends_with(char::is_whitespace)
    };
    signs.filter(is_end).map(|(at, _)| at)
}

/// Takes out the stretch with what separates it from its neighbours, or its whole lines if nothing else is on them.
fn removal(text: &str, Range { start, end }: Range<usize>) -> Vec<Edit> {
    let lines = line(text, start).start..line(text, end).end;
    let (before, after) = (&text[lines.start..start], &text[end..lines.end]);
    let gone = |range| Edit {
        range,
        new: String::new(),
    };
    if !EMPTIED.is_match(&format!("{before}{after}")) {
        let kept = before.trim_end().trim_end_matches(',').len();
        let has_neighbour = !before.trim_end().ends_with(['[', '(', '{', '"', '\''])
            || before.ends_with(' ') && !before.trim_end().ends_with(['[', '(', '{']);
        return match kept < before.len() && has_neighbour && !EMPTIED.is_match(before) {
            true => vec![gone(lines.start + kept..end)],
            false => vec![gone(
                start..lines.end - after.trim_start_matches([',', ' ']).len(),
            )],
        };
    }
    let comments = COMMENT.captures_iter(&text[start..lines.end]);
    let new = comments
        .map(|it| format!("{}{}\n", indent(before), &it[1]))
        .collect();
    let mut edits = vec![Edit {
        range: lines.start..after_line(text, lines.end),
        new,
    }];
    let Some(previous) = line_before(text, lines.start) else {
        return edits;
    };
    let (said, next) = (
        text[previous.clone()].trim_end(),
        line(text, edits[0].range.end),
    );
    let is_last = indent(&text[next.clone()]).len() < indent(before).len()
        || !before.contains('-') && text[next].trim().is_empty();
    // The line before it may now go on into nothing, or head an empty list.
    if let Some(mark) = ['\\', ',']
        .into_iter()
        .find(|mark| said.ends_with(*mark) && !after.contains(*mark))
    {
        edits.push(gone(
            previous.start + said.trim_end_matches(mark).trim_end().len()..previous.end,
        ));
    } else if is_last && ["env:", "environment:"].contains(&said.trim_start()) {
        edits.push(gone(previous.start..lines.start));
    }
    edits
}

/// `name` is where the flag or the variable is named.
pub fn removals(text: &str, name: Range<usize>) -> Vec<Vec<Edit>> {
    let own_line = line(text, name.start).start;
    let opening = OPENING
        .find(&text[own_line..name.start])
        .map_or(name.start, |it| own_line + it.start());
    // An entry of Kubernetes' `env` goes as a whole, though our reader would not mind its value being left behind.
    let is_entry = text[opening..name.start].contains("name");
    let mut starts = vec![opening, if is_entry { opening } else { name.start }];
    starts.dedup();
    let is_balanced = |stretch: &Range<usize>| {
        let count = |sign: char| text[stretch.clone()].matches(sign).count();
        count('"') % 2 == 0
            && count('\'') % 2 == 0
            && count('{') == count('}')
            && count('[') == count(']')
    };
    let stretches = starts.into_iter().flat_map(|start| {
        let is_whole = move |end: &usize| {
            let stretch = &text[start..*end];
            !stretch.ends_with([':', ',', '-', '\\']) && (!is_entry || stretch.contains("value"))
        };
        ends(text, name.end)
            .filter(is_whole)
            .map(move |end| start..end)
            .filter(is_balanced)
            .take(12)
    });
    stretches.map(|stretch| removal(text, stretch)).collect()
}
