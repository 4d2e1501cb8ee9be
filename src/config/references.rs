//! References to environment variables: `${NAME}` and `${NAME:-default}`.

use std::sync::LazyLock;

use regex::{Captures, Regex};

static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(\w+)(?::-([^}]*))?\}").expect("the pattern is valid"));

/// The variables that a text refers to without a default.
pub fn needed(text: &str) -> Vec<String> {
    let plain = REFERENCE
        .captures_iter(text)
        .filter(|found| found.get(2).is_none());
    plain.map(|found| found[1].to_owned()).collect()
}

/// Each reference as it is written.
pub fn all(text: &str) -> impl Iterator<Item = &str> {
    REFERENCE.find_iter(text).map(|found| found.as_str())
}

/// Rewrites a text for another tool: `plain` gets what lies between the references, and `reference` a name and its default.
pub fn rewrite(
    text: &str,
    plain: impl Fn(&str) -> String,
    reference: impl Fn(&str, Option<&str>) -> Option<String>,
) -> String {
    let (mut written, mut done) = (String::new(), 0);
    for found in REFERENCE.captures_iter(text) {
        if let Some(replacement) =
            reference(&found[1], found.get(2).map(|default| default.as_str()))
        {
            written += &(plain(&text[done..found.get_match().start()]) + &replacement);
            done = found.get_match().end();
        }
    }
    written + &plain(&text[done..])
}

/// A reference that has neither a value nor a default stays as it is.
pub fn expand(text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let replace = |found: &Captures| {
        let default = found.get(2).map(|default| default.as_str().to_owned());
        value_of(&found[1])
            .or(default)
            .unwrap_or_else(|| found[0].to_owned())
    };
    REFERENCE.replace_all(text, replace).into_owned()
}

/// A value in which `$` can only begin a reference, so that a shell's `$NAME` and Kubernetes' `$(NAME)` count too.
pub fn whole_value(text: &str) -> Result<String, String> {
    let braced = match text.strip_prefix('$') {
        Some(name) if !name.starts_with('{') => format!("${{{}}}", name.trim_matches(['(', ')'])),
        _ => text.to_owned(),
    };
    let value = expand(&braced, |name| {
        std::env::var(name).ok().filter(|value| !value.is_empty())
    });
    match needed(&value).first() {
        Some(name) => Err(format!(
            "the variable {name} is not set; export it, or write its value here"
        )),
        None => Ok(value),
    }
}
