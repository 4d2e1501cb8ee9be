//! Which values may be stored with the results, and which are surely secrets.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::references;
use crate::engine::variables;

pub static URL_PASSWORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(://[^/:@\s"]*:)([^/@\s"]+)@"#).expect("the pattern is valid"));

/// Whether a variable or header of this name holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    const WORDS: &str = "token key apikey secret password passwd pwd passphrase pass pat auth \
 credential credentials creds authorization cookie";
    let name = name.to_lowercase();
    let points_elsewhere = ["_path", "_file", "_dir"]
        .iter()
        .any(|ending| name.ends_with(ending));
    // An engine's own settings speak of tokens and keys in another sense.
    let telling_words = if crate::engine::variables::is_own(&name.to_uppercase()) {
        1
    } else {
        usize::MAX
    };
    !points_elsewhere
        && !["pwd", "oldpwd"].contains(&name.as_str())
        && name.rsplit(['_', '-']).take(telling_words).any(|word| {
            WORDS.split(' ').any(|telling| telling == word)
                || ["token", "password", "secret"]
                    .iter()
                    .any(|ending| word.ends_with(ending))
        })
}

/// Whether a variable holds a secret, by its name or by the look of its value.
pub fn is_secret(name: &str, value: &str) -> bool {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(hf_|sk-|gh[pousr]_|github_pat_|glpat-|nvapi-)[\w-]{16,}$|(Bearer|Basic)( |%20)[^$]|^https?://[^/:@$]+@").expect("the pattern is valid")
    });
    let is_setting = super::units::switch(value).is_some() || value.parse::<u8>().is_ok();
    (is_secret_name(name) && !is_setting)
        || holds_password(value)
        || TOKEN.is_match(value)
        || assigned_secret(value).is_some()
}

/// Whether a variable's value is known to give nothing away. No other value is stored.
pub fn is_harmless(name: &str, value: &str) -> bool {
    // A password, a path or a query may each hold a credential.
    static BARE_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[a-z0-9+]+://[\w.-]+(:\d+)?/?$").expect("the pattern is valid")
    });
    let literal = ["{port}", "{gpus}", "{id}"]
        .iter()
        .fold(references::expand(value, |_| None), |text, placeholder| {
            text.replace(placeholder, "")
        });
    let literal = references::expand(&literal, |_| Some(String::new()));
    let is_number = literal
        .parse::<f64>()
        .is_ok_and(|number| number.abs() < 1000.0 || variables::affects_engine(name));
    let is_setting = is_number || super::units::switch(&literal).is_some() || literal.is_empty();
    let is_known_text = variables::holds_plain_text(name)
        && (!literal.contains("://") || BARE_ADDRESS.is_match(&literal));
    !is_secret(name, value) && (is_setting || is_known_text)
}

/// A swept value is a result by the user's own choice, so a plain word or path of any variable will do.
pub fn may_be_swept(name: &str, value: &str) -> bool {
    let is_plain = !value.contains("://") && !value.contains(['=', ';', '&', '@']);
    is_harmless(name, value) || (is_plain && !is_secret(name, value))
}

/// The password in a URL, as a proxy's may have.
pub fn password_in(text: &str) -> Option<&str> {
    Some(URL_PASSWORD.captures(text)?.get(2)?.as_str())
}

pub fn holds_password(value: &str) -> bool {
    password_in(value).is_some_and(|password| !password.starts_with('$'))
}

/// In JSON, `token` and `key` are mostly meant in another sense.
pub fn is_credential(key: &str, value: &Value) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)secret|password|api[_-]?key|access[_-]?(key|token)|(hf|auth)[_-]token|authorization")
            .expect("the pattern is valid")
    });
    NAME.is_match(key)
        && value
            .as_str()
            .is_some_and(|text| !text.is_empty() && (!text.starts_with('$') || text.contains(":-")))
}

/// The key, at any depth, that is given a credential and not a reference to one.
pub fn credential_in<'a>(key: &'a str, value: &'a Value) -> Option<&'a str> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .find_map(|(key, value)| credential_in(key, value)),
        Value::Array(items) => items.iter().find_map(|item| credential_in(key, item)),
        _ => is_credential(key, value).then_some(key),
    }
}

/// The name of a secret to which shell text gives a literal value, one that is no variable, command or path.
pub fn assigned_secret(text: &str) -> Option<String> {
    static LITERAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(\w+)=["']?[^\s"'$`/~]"#).expect("the pattern is valid"));
    LITERAL
        .captures_iter(text)
        .map(|found| found[1].to_owned())
        .find(|name| is_secret_name(name))
}
