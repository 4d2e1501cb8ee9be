//! The ways to add a flag or a variable to a text, each in the manner of what stands beside it.

use std::ops::Range;

use serde_json::Value;

use super::edit::{Edit, after_line, indent, line, line_before, pattern};
use super::setting::{flags_in, words};
use crate::config::yaml_text;
use crate::domain::text::shell_line;

/// The start of a line, or of the comments above it, which are about it.
fn above_comments(text: &str, mut start: usize) -> usize {
    while let Some(previous) = line_before(text, start)
        .filter(|it| text[it.clone()].trim_start().starts_with('#') && it.start > 0)
    {
        start = previous.start;
    }
    start
}

/// A list's item is always text, because Kubernetes refuses a number there.
fn item(word: &str, quote: &str) -> String {
    let is_plain = |sign: char| sign.is_ascii_alphanumeric() || "-_./=".contains(sign);
    match quote {
        "'" => format!("'{}'", word.replace('\'', "''")),
        "" if word.starts_with("--") && word.chars().all(is_plain) => word.to_owned(),
        "" => yaml_text::text(word),
        _ => Value::from(word).to_string(),
    }
}

/// A command inside another string needs its quotes escaped, once or twice, as only trying can tell.
fn command_spellings(words: &[String]) -> Vec<String> {
    let plain = shell_line(words.iter().map(String::as_str));
    let single: Vec<String> = words
        .iter()
        .map(|word| {
            if word.contains('"') {
                format!("'{word}'")
            } else {
                word.clone()
            }
        })
        .collect();
    let single = single.join(" ");
    let mut all = vec![
        single.replace('"', "\\\""),
        single.replace('\'', "''"),
        plain,
    ];
    all.insert(0, single);
    all.dedup();
    all
}

/// Before the flag at `anchor`.
fn beside_flag(text: &str, anchor: Range<usize>, flag: &str, value: &Value) -> Vec<Edit> {
    let own_line = line(text, anchor.start);
    let (before, after) = (
        &text[own_line.start..anchor.start],
        &text[anchor.end..own_line.end],
    );
    let lead = before.trim_end_matches(['"', '\'']);
    let (quote, top) = (&before[lead.len()..], above_comments(text, own_line.start));
    let mut words = words(flag, value);
    if !text[anchor.clone()].starts_with('-') {
        // In a config file, vLLM ignores `false`.
        let (key, value) = (
            words.first().map_or(flag, |word| &word[2..]),
            if value.is_boolean() {
                &Value::Bool(true)
            } else {
                value
            },
        );
        let entry = format!("{lead}{key}: {}\n", yaml_text::value(value));
        return Vec::from_iter(lead.trim().is_empty().then(|| Edit::insertion(top, entry)));
    } else if words.len() == 2 && after.starts_with('=') {
        words = vec![words.join("=")];
    }
    let items = || words.iter().map(|word| item(word, quote));
    let is_item =
        !after.starts_with(' ') || quote.is_empty() && after.trim_start().starts_with('#');
    let mut edits = Vec::new();
    if lead.trim() == "-" && is_item {
        edits.push(Edit::insertion(
            top,
            items().map(|item| format!("{lead}{item}\n")).collect(),
        ));
    } else if is_item
        && text[..own_line.start + lead.len()]
            .trim_end()
            .ends_with(['[', ','])
    {
        let list = items().collect::<Vec<_>>().join(", ");
        edits.push(match lead.trim() {
            "" => Edit::insertion(top, format!("{lead}{list},\n")),
            _ => Edit::insertion(own_line.start + lead.len(), format!("{list}, ")),
        });
    }
    for command in command_spellings(&words) {
        let is_continued =
            line_before(text, own_line.start).is_some_and(|it| text[it].trim_end().ends_with('\\'));
        edits.push(match (lead.trim(), is_continued) {
            ("", true) => Edit::insertion(own_line.start, format!("{lead}{command} \\\n")),
            ("", false) => Edit::insertion(top, format!("{lead}{command}\n")),
            _ if is_item && !quote.is_empty() => {
                Edit::insertion(own_line.start + lead.len(), format!("{command} "))
            }
            _ => Edit::insertion(anchor.start, format!("{command} ")),
        });
    }
    edits
}

/// For a command that has no flag yet.
fn after_model(text: &str, model: Range<usize>, words: &[String]) -> Vec<Edit> {
    let own_line = line(text, model.start);
    let lead = text[own_line.start..model.start].trim_end_matches(['"', '\'']);
    let quote = &text[own_line.start + lead.len()..model.start];
    let items = words.iter().map(|word| item(word, quote));
    if lead.trim() == "-" {
        return vec![Edit::insertion(
            own_line.end,
            items.map(|item| format!("\n{lead}{item}")).collect(),
        )];
    } else if lead.trim_end().ends_with(['[', ',']) {
        return vec![Edit::insertion(
            model.end + quote.len(),
            items.map(|item| format!(", {item}")).collect(),
        )];
    }
    let end = model.end
        + if text[model.end..].starts_with(quote) {
            quote.len()
        } else {
            0
        };
    command_spellings(words)
        .into_iter()
        .map(|command| Edit::insertion(end, format!(" {command}")))
        .collect()
}

/// Near the end of the command first.
pub fn of_flag(text: &str, model: &str, flag: &str, value: &Value) -> Vec<Edit> {
    let mut anchors: Vec<Range<usize>> = flags_in(text).map(|(range, _)| range).collect();
    anchors.dedup();
    anchors.reverse();
    anchors.sort_by_key(|anchor| !text[anchor.clone()].starts_with('-'));
    let beside = anchors
        .into_iter()
        .flat_map(|anchor| beside_flag(text, anchor, flag, value));
    let models = text.match_indices(model).filter(|_| !model.is_empty());
    let after =
        models.flat_map(|(at, _)| after_model(text, at..at + model.len(), &words(flag, value)));
    beside.chain(after).collect()
}

/// Each line that matches `head`, with `new` before it at the same indent.
fn before_lines(text: &str, head: &str, new: &str) -> Vec<Edit> {
    let found = pattern(&format!(r"(?m)^([ \t]*)(?:{head})"));
    let each = found.captures_iter(text).map(|it| {
        let lines = new.lines().map(|line| format!("{}{line}\n", &it[1]));
        Edit::insertion(
            above_comments(text, it.get(0).map_or(0, |all| all.start())),
            lines.collect(),
        )
    });
    each.collect()
}

/// Each block of YAML under `key`, with what `entry` makes of its first line as its new first entry.
fn in_blocks(text: &str, key: &str, entry: impl Fn(&str) -> String) -> Vec<Edit> {
    let heads = pattern(&format!(r"(?m)^[ \t-]*{key}: *(&\S+ *)?(#.*)?\r?$"));
    let each = heads.find_iter(text).filter_map(|head| {
        let start = after_line(text, head.start());
        let first = text[start..]
            .lines()
            .find(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'))?;
        let lines = entry(first.trim_start())
            .lines()
            .map(|line| format!("{}{line}\n", indent(first)))
            .collect();
        Some(Edit::insertion(start, lines))
    });
    each.collect()
}

pub fn of_variable(text: &str, name: &str, value: &str) -> Vec<Edit> {
    let (quoted, assignment) = (
        Value::from(value),
        format!("{name}={}", shell_line([value])),
    );
    let (entry, pair) = (
        format!("- name: {name}\n  value: {quoted}"),
        Value::from(format!("{name}={value}")),
    );
    let in_compose = |first: &str| match first.starts_with('-') {
        true => format!(
            "- {}",
            item(
                &format!("{name}={value}"),
                if value.contains([' ', '#', ':']) {
                    "\""
                } else {
                    "'"
                }
            )
        ),
        false => format!("{name}: {quoted}"),
    };
    let after = |head: &str, new: String| -> Vec<Edit> {
        pattern(head)
            .find_iter(text)
            .map(|it| match text[it.end()..line(text, it.end()).end].trim() {
                "" => {
                    let next = after_line(text, it.end());
                    Edit::insertion(
                        next,
                        format!("{}{}\n", indent(&text[line(text, next)]), new.trim_end()),
                    )
                }
                _ => Edit::insertion(it.end(), new.clone()),
            })
            .collect()
    };
    let keys = "(args|command|image):";
    [
        in_blocks(text, "env", |_| entry.clone()),
        in_blocks(text, "environment", in_compose),
        after(
            r"\benv: *\[",
            format!("{{name: {name}, value: {quoted}}}, "),
        ),
        after(
            r#""env": *\["#,
            format!("{{\"name\": \"{name}\", \"value\": {quoted}}},"),
        ),
        after(r"\benvironment: *\[", format!("{pair}, ")),
        after(r"\benvironment: *\{", format!("{name}: {quoted}, ")),
        before_lines(
            text,
            keys,
            &format!("env:\n  {}", entry.replace('\n', "\n  ")),
        ),
        before_lines(text, keys, &format!("environment:\n  {name}: {quoted}")),
        before_lines(text, "(-e|--env)[ =]", &format!("-e {assignment} \\")),
        after(
            r"\b(docker|podman|nerdctl) +run ",
            format!("-e {assignment} "),
        ),
        before_lines(text, "ExecStart=", &format!("Environment={pair}")),
        before_lines(text, "(ENTRYPOINT|CMD) ", &format!("ENV {name}={quoted}")),
        // A line that goes on from the one before it is no place for a command, and reading the edited text shows that.
        before_lines(
            text,
            r"[^#\s].*(\bserve\b|vllm\.entrypoints)",
            &format!("export {assignment}"),
        ),
    ]
    .concat()
}

pub fn of_replicas(text: &str, count: &Value) -> Vec<Edit> {
    before_lines(text, "(selector|template):", &format!("replicas: {count}"))
}
