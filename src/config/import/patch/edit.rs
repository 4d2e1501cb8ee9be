//! A change of one stretch of text, and the ways to look at the text around it.

use std::ops::Range;

use regex::Regex;

#[derive(Clone, Debug)]
pub struct Edit {
    pub range: Range<usize>,
    pub new: String,
}

impl Edit {
    pub fn insertion(at: usize, new: String) -> Edit {
        Edit { range: at..at, new }
    }
}

/// Those that overlap a later one are left out. New lines end as the text's own do.
pub fn applied(text: &str, edits: &[Edit]) -> String {
    let (mut edits, mut edited) = (Vec::from_iter(edits), text.to_owned());
    edits.sort_by_key(|edit| std::cmp::Reverse(edit.range.start));
    let (ending, mut limit) = (
        if text.contains("\r\n") { "\r\n" } else { "\n" },
        text.len(),
    );
    for edit in edits {
        if edit.range.end <= limit {
            edited.replace_range(edit.range.clone(), &edit.new.replace('\n', ending));
            limit = edit.range.start;
        }
    }
    edited
}

pub fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// The line that holds this place, without its ending.
pub fn line(text: &str, at: usize) -> Range<usize> {
    let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
    start
        ..text[at..]
            .find(['\r', '\n'])
            .map_or(text.len(), |length| at + length)
}

pub fn line_before(text: &str, start: usize) -> Option<Range<usize>> {
    let ending = text[..start].strip_suffix('\n')?;
    Some(line(text, ending.trim_end_matches('\r').len()))
}

/// Where the next line begins.
pub fn after_line(text: &str, at: usize) -> usize {
    text[at..]
        .find('\n')
        .map_or(text.len(), |length| at + length + 1)
}

pub fn indent(line: &str) -> &str {
    &line[..line.len() - line.trim_start().len()]
}
