//! Keys and tokens. Only the names of their variables are ever stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::{env, fmt};

use anyhow::{Result, anyhow};
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};

static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(\w+)\}").expect("the pattern is valid"));

/// Whether a variable or header of this name holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    const WORDS: [&str; 9] = [
        "token",
        "key",
        "apikey",
        "secret",
        "password",
        "passwd",
        "credentials",
        "authorization",
        "cookie",
    ];
    let name = name.to_lowercase();
    let points_elsewhere = ["_path", "_file", "_dir"]
        .iter()
        .any(|ending| name.ends_with(ending));
    // vLLM's own settings speak of tokens and keys in another sense.
    let telling_words = if name.starts_with("vllm_") {
        1
    } else {
        usize::MAX
    };
    !points_elsewhere
        && name
            .rsplit(['_', '-'])
            .take(telling_words)
            .any(|word| WORDS.contains(&word))
}

/// Whether a value is a URL with a password in it, as a proxy's may be.
pub fn holds_password(value: &str) -> bool {
    reqwest::Url::parse(value).is_ok_and(|url| url.password().is_some())
        && references(value).is_empty()
}

/// A key of a JSON flag that is given a credential, and not a reference to one.
pub fn credential_in(json: &str) -> Option<String> {
    static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r#"(?i)"(\w*(?:secret|password|api_key|access_key|access_token|hf_token)\w*)":"[^$"]"#,
        )
        .expect("the pattern is valid")
    });
    CREDENTIAL.captures(json).map(|found| found[1].to_owned())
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

/// The variables that a text refers to as `${NAME}`.
pub fn references(text: &str) -> Vec<String> {
    REFERENCE
        .captures_iter(text)
        .map(|found| found[1].to_owned())
        .collect()
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets {
    /// Variables that must be set for the run to go on.
    needed: BTreeSet<String>,
    /// Values written in the sweep file.
    #[serde(skip)]
    given: BTreeMap<String, String>,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(&self.needed).finish()
    }
}

impl Secrets {
    pub fn keep(&mut self, name: &str, value: String) {
        self.needed.insert(name.to_owned());
        self.given.insert(name.to_owned(), value);
    }

    pub fn need(&mut self, name: &str) {
        self.needed.insert(name.to_owned());
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.given
            .get(name)
            .cloned()
            .or_else(|| env::var(name).ok())
            .filter(|value| !value.is_empty())
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.needed.iter()
    }

    /// The variables to hand to a child process.
    pub fn variables(&self) -> Vec<(String, String)> {
        self.needed
            .iter()
            .filter_map(|name| Some((name.clone(), self.get(name)?)))
            .collect()
    }

    pub fn check_present(&self) -> Result<()> {
        let missing = self.needed.iter().find(|name| self.get(name).is_none());
        missing.map_or(Ok(()), |name| {
            Err(anyhow!(
                "the environment variable {name} is not set; secrets are never \
                 stored, so export it and try again"
            ))
        })
    }

    /// Replaces each `${NAME}` that is set.
    pub fn expand(&self, text: &str) -> String {
        REFERENCE
            .replace_all(text, |found: &Captures| {
                self.get(&found[1]).unwrap_or_else(|| found[0].to_owned())
            })
            .into_owned()
    }

    /// The references in a text that `expand` would replace, as they are written.
    pub fn expandable(&self, text: &str) -> BTreeSet<String> {
        references(text)
            .into_iter()
            .filter(|name| self.get(name).is_some())
            .map(|name| format!("${{{name}}}"))
            .collect()
    }

    /// Everything that must be kept out of files and messages, inherited variables included.
    pub fn values(&self) -> Vec<String> {
        let inherited = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let inherited = inherited.filter(|(name, value)| is_secret_name(name) && value.len() >= 8);
        let values = self
            .variables()
            .into_iter()
            .chain(inherited)
            .map(|(_, value)| value);
        // A server that rejects "Bearer abc" may quote just the "abc".
        values
            .flat_map(|value| [value.rsplit(' ').next().map(str::to_owned), Some(value)])
            .flatten()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }
}
