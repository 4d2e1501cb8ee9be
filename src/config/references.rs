//! References to environment variables in text that no shell reads: `${NAME}` and `${NAME:-default}` in a sweep file,
//! and Kubernetes' `$(NAME)`.

use std::sync::LazyLock;

use regex::{Captures, Regex};

static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(\w+)(?::-([^}]*))?\}").expect("the pattern is valid"));

/// A stretch of a text, as another tool must be given it.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Variable(String),
}

/// The variables that a text refers to.
pub fn names(text: &str) -> impl Iterator<Item = &str> {
    REFERENCE
        .captures_iter(text)
        .filter_map(|found| Some(found.get(1)?.as_str()))
}

/// Those without a default.
pub fn needed(text: &str) -> Vec<String> {
    let plain = REFERENCE
        .captures_iter(text)
        .filter(|found| found.get(2).is_none());
    plain.map(|found| found[1].to_owned()).collect()
}

/// A reference stays a variable where `has_value` says so. Any other becomes the text that `expand` makes of it.
pub fn parts(text: &str, has_value: impl Fn(&str) -> bool) -> Vec<Part> {
    let (mut parts, mut done) = (Vec::new(), 0);
    let plain = |text: &str| (!text.is_empty()).then(|| Part::Text(expand(text, |_| None)));
    for found in REFERENCE
        .captures_iter(text)
        .filter(|found| has_value(&found[1]))
    {
        parts.extend(plain(&text[done..found.get_match().start()]));
        parts.push(Part::Variable(found[1].to_owned()));
        done = found.get_match().end();
    }
    parts.extend(plain(&text[done..]));
    parts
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

/// As the kubelet does: `$$` is a dollar sign, and a reference without a value stays as it is.
pub fn expand_for_kubernetes<'a>(
    text: &str,
    value_of: impl Fn(&str) -> Option<&'a String>,
) -> String {
    static FORMS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\$|\$\(([\w.-]+)\)").expect("the pattern is valid"));
    let replace = |found: &Captures| match found.get(1) {
        Some(name) => value_of(name.as_str())
            .cloned()
            .unwrap_or_else(|| found[0].to_owned()),
        None => "$".to_owned(),
    };
    FORMS.replace_all(text, replace).into_owned()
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
