//! Commands pasted into a folded YAML block (`args: >`).
//!
//! Folding joins lines, after which a comment would swallow the flags below it. So comments and closing backslashes are
//! taken out of the file's text first. Every line stays where it is.

use std::sync::LazyLock;

use regex::Regex;

static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^ *(args|baseline|command|stop[-_]command|sbatch[-_]args) *: +(&\S+ +)?>")
        .expect("the pattern is valid")
});

/// `quote` is the one that is open, before and after.
fn without_comment<'a>(line: &'a str, quote: &mut Option<char>) -> &'a str {
    let mut previous = ' ';
    for (place, next) in line.char_indices() {
        match (*quote, next) {
            (None | Some('"'), _) if previous == '\\' => {}
            (None, '#') if previous.is_whitespace() => return &line[..place],
            (None, '\\') if line[place + 1..].trim().is_empty() => return &line[..place],
            (None, '"' | '\'') => *quote = Some(next),
            (Some(open), _) if open == next => *quote = None,
            _ => {}
        }
        previous = next;
    }
    line
}

pub fn clean_commands(yaml: &str) -> String {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let (mut cleaned, mut block, mut quote) = (String::new(), None, None);
    for line in yaml.lines() {
        if block.is_some_and(|depth| indent(line) > depth || line.trim().is_empty()) {
            cleaned += without_comment(line, &mut quote).trim_end();
        } else {
            (block, quote) = (HEADER.is_match(line).then(|| indent(line)), None);
            cleaned += line;
        }
        cleaned.push('\n');
    }
    cleaned
}
