//! Commands pasted into a folded YAML block (`args: >`).
//!
//! Folding joins lines, after which a comment would swallow the flags below it. So comments and closing backslashes are
//! taken out of the file's text first. Every line stays where it is.

use std::sync::LazyLock;

use regex::Regex;

use crate::shell;

static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^ *(args|baseline|command|stop[-_]command|sbatch[-_]args) *: +(&\S+ +)?>")
        .expect("the pattern is valid")
});

pub fn clean_commands(yaml: &str) -> String {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let (mut cleaned, mut lines) = (String::new(), yaml.lines().peekable());
    while let Some(line) = lines.next() {
        cleaned.extend([line, "\n"]);
        if HEADER.is_match(line) {
            let is_inside = |next: &&str| indent(next) > indent(line) || next.trim().is_empty();
            let block = std::iter::from_fn(|| lines.next_if(is_inside));
            let block = block.flat_map(|line| [line.trim_end().trim_end_matches('\\'), "\n"]);
            cleaned += &shell::without_comments(&block.collect::<String>());
        }
    }
    cleaned
}
