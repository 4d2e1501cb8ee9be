//! Shell text as tokens and as a syntax tree.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use brush_parser::{ParseError, ParserOptions, Token, ast};
use regex::Regex;

/// The parser recurses, and backtracks at each level. Hand-written scripts stay below half of this.
const MOST_NESTING: usize = 16;

fn check_nesting(steps: impl Iterator<Item = isize>) -> Result<()> {
    ensure!(
        crate::domain::text::nesting(steps) <= MOST_NESTING,
        "it is nested more than {MOST_NESTING} levels deep"
    );
    Ok(())
}

pub(super) fn check_brackets(text: &str) -> Result<()> {
    check_nesting(text.chars().map(|sign| match sign {
        '(' | '{' => 1,
        ')' | '}' => -1,
        _ => 0,
    }))
}

fn tokens(text: &str) -> Result<Vec<Token>> {
    check_brackets(text)?;
    let options = ParserOptions::default().tokenizer_options();
    brush_parser::uncached_tokenize_str(text, &options)
        .map_err(|error| anyhow!("a quote or a bracket is not closed ({error})"))
}

pub(super) fn parse(text: &str) -> Result<ast::Program> {
    let tokens = tokens(&(text.replace("\r\n", "\n").replace('\r', "\n") + "\n"))?;
    check_nesting(tokens.iter().map(|token| match token.to_str() {
        "if" | "case" | "do" | "(" | "{" => 1,
        "fi" | "esac" | "done" | ")" | "}" => -1,
        _ => 0,
    }))?;
    brush_parser::parse_tokens(&tokens, &ParserOptions::default()).map_err(|error| match error {
        ParseError::ParsingNear(at) => anyhow!("line {} is not valid shell syntax", at.line),
        _ => anyhow!("it ends inside an `if`, a loop or a bracket"),
    })
}

/// The words of one pasted command, without their quotes. Nothing is expanded, and an operator is a word like any other.
pub fn words(text: &str) -> Result<Vec<String>> {
    // Where YAML has joined lines, a closing backslash is left standing before a space.
    static CONTINUATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\[ \t]*(\n|$)|\\( +-)|( )\\ ").expect("the pattern is valid")
    });
    let mut typed: Vec<String> = Vec::new();
    let mut previous_end = None;
    let text = CONTINUATION.replace_all(text, "$1$2$3");
    let signs: Vec<char> = text.chars().collect();
    for token in tokens(&text)? {
        let span = token.location();
        let is_joined = previous_end == Some(span.start.index)
            && signs
                .get(span.start.index)
                .is_some_and(|sign| !sign.is_whitespace());
        let is_word = token.to_str() != "\n";
        match typed.last_mut() {
            Some(last) if is_word && is_joined => *last += token.to_str(),
            _ if is_word => typed.push(token.to_str().to_owned()),
            _ => {}
        }
        previous_end = is_word.then_some(span.end.index);
    }
    let unquoted = |word: &String| {
        let parts = shlex::split(word).ok_or_else(|| anyhow!("a quote is not closed"))?;
        Ok(parts.join(" "))
    };
    typed.iter().map(unquoted).collect()
}

/// An env file allows spaces around `=` and in a value without quotes. This writes such lines as a shell needs them, where
/// `is_setting` agrees to the name and the value.
pub fn assignments_as_script(text: &str, is_setting: impl Fn(&str, &str) -> bool) -> String {
    static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?mR)^[ \t]*((?:export )?(\w+))[ \t]*=[ \t]*(.*?)([ \t]+#.*)?[ \t]*$")
            .expect("the pattern is valid")
    });
    let rewritten = ASSIGNMENT.replace_all(text, |line: &regex::Captures| match &line[3] {
        value if !is_setting(&line[2], value) => line[0].to_owned(),
        value if value.starts_with(['"', '\'']) => format!(
            "{}={value}{}",
            &line[1],
            line.get(4).map_or("", |it| it.as_str())
        ),
        value => format!(
            "{}=\"{}\"",
            &line[1],
            value
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('`', "\\`")
        ),
    });
    rewritten.into_owned()
}

/// The same lines without their comments. Text that is not valid comes back as it is.
pub fn without_comments(text: &str) -> String {
    let Ok(tokens) = tokens(text) else {
        return text.to_owned();
    };
    let mut word_ends: Vec<Option<usize>> = vec![None; text.lines().count() + 2];
    for token in tokens.iter().filter(|token| token.to_str() != "\n") {
        let span = token.location();
        word_ends[span.start.line..span.end.line].fill(Some(usize::MAX));
        word_ends[span.end.line] = Some(span.end.column - 1);
    }
    let cut = |(line, end): (&str, &Option<usize>)| {
        line.chars()
            .take(end.unwrap_or(0))
            .chain(['\n'])
            .collect::<String>()
    };
    text.lines().zip(&word_ends[1..]).map(cut).collect()
}
