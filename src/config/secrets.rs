//! Keys, tokens and every other value that is not known to be harmless. Only the names of their variables are ever stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::{env, fmt};

use anyhow::{Result, anyhow};
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::references;
use super::secret_signs::{
    URL_PASSWORD, holds_password, is_credential, is_harmless, is_secret, password_in,
};
use crate::domain::mask;

/// Servers inherit our environment, and may print it.
pub fn mask_inherited() {
    for (name, value) in env::vars_os() {
        let value = value.to_string_lossy();
        // A short value that nobody has called a secret is more likely an ordinary word.
        match password_in(&value) {
            Some(password) => mask::add(password),
            None if value.len() >= 8 && is_secret(&name.to_string_lossy(), &value) => {
                mask::add(&value)
            }
            None => {}
        }
    }
}

pub fn for_each_text(key: &str, value: &mut Value, visit: &mut dyn FnMut(&str, &mut String)) {
    match value {
        Value::Object(fields) => fields
            .iter_mut()
            .for_each(|(key, value)| for_each_text(key, value, visit)),
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| for_each_text(key, item, visit)),
        Value::String(text) => visit(key, text),
        _ => {}
    }
}

/// Whom a command is for.
#[derive(Clone, Copy)]
pub enum Scope {
    AllServers,
    OneServer,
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
        mask::add(&value);
        self.needed.insert(name.to_owned());
        self.given.insert(name.to_owned(), value);
    }

    /// For a value that may itself be `$OTHER`, or hold references.
    pub fn keep_or_need(&mut self, name: &str, value: String) {
        let found = match value.strip_prefix('$') {
            Some(other) if !other.starts_with('{') => self.get(other),
            _ => Some(self.expand(&value)).filter(|found| references::needed(found).is_empty()),
        };
        match found {
            Some(found) => self.keep(name, found),
            None => self.need(name),
        }
    }

    /// Keeps a secret that has no variable of its own, and returns the reference to it.
    pub fn keep_as(&mut self, stem: &str, value: &str) -> String {
        let (value, mut name) = (
            self.expand(value),
            format!("SERVETUNE_{}", stem.to_uppercase()),
        );
        name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        while self.given.get(&name).is_some_and(|other| *other != value) {
            name.push('_');
        }
        self.keep(&name, value);
        format!("${{{name}}}")
    }

    /// Returns the reference to it. A variable under its own name goes to every server.
    fn keep_variable(&mut self, name: &str, value: &str, scope: Scope) -> String {
        match scope {
            Scope::OneServer if !value.starts_with('$') => self.keep_as(name, value),
            Scope::OneServer => value.to_owned(),
            Scope::AllServers => {
                self.keep_or_need(name, value.to_owned());
                format!("${{{name}}}")
            }
        }
    }

    /// One word of a command or one line of a script, with references for its secrets: `NAME=value`, a URL's password,
    /// or a field of JSON.
    pub fn keep_from_word(&mut self, word: &str, scope: Scope) -> String {
        static WHOLE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^(-e|--env=)?([A-Z][A-Z0-9_]*)=(\S*)$").expect("the pattern is valid")
        });
        static NAMED: LazyLock<Regex> = LazyLock::new(|| {
            let assignment = r#"(?:^-e|^|[\s,=])(?<name>\w+)=(?:"(?<double>[^"]*)"|'(?<single>[^']*)'|(?<bare>(?:Bearer )?[^\s,;"']+))"#;
            Regex::new(&format!(r#"{assignment}|"(?<key>\w+)": ?"(?<field>[^"]+)"#))
                .expect("the pattern is valid")
        });
        let word = URL_PASSWORD.replace_all(word, |found: &Captures| match &found[2] {
            password if password.starts_with('$') => found[0].to_owned(),
            password => format!("{}{}@", &found[1], self.keep_as("url-password", password)),
        });
        // An option such as `type=bind` is no variable, and what a shell computes is not ours to keep.
        let is_withheld = |name: &str, value: &str| {
            let is_variable = name == name.to_uppercase() && !value.contains(['$', '`', '~']);
            is_secret(name, value) || (is_variable && !is_harmless(name, value))
        };
        if let Some(found) = WHOLE
            .captures(&word)
            .filter(|found| is_withheld(&found[2], &found[3]))
        {
            let reference = self.keep_variable(&found[2], &found[3], scope);
            return format!("{}{reference}", &word[..word.len() - found[3].len()]);
        }
        let replace = |found: &Captures| {
            let whole = found.get_match();
            let Some(value) = ["double", "single", "bare", "field"]
                .iter()
                .find_map(|group| found.name(group))
            else {
                return whole.as_str().to_owned();
            };
            let reference = match (
                found.name("name").map(|name| name.as_str()),
                found.name("key"),
            ) {
                (Some(name), _) if is_withheld(name, value.as_str()) => {
                    self.keep_variable(name, value.as_str(), scope)
                }
                (_, Some(key)) if is_credential(key.as_str(), &value.as_str().into()) => {
                    self.keep_as(key.as_str(), value.as_str())
                }
                _ => return whole.as_str().to_owned(),
            };
            let around = [
                &word[whole.start()..value.start()],
                &word[value.end()..whole.end()],
            ];
            around.map(|text| text.replace('\'', "\"")).join(&reference)
        };
        NAMED.replace_all(&word, replace).into_owned()
    }

    /// Replaces the credentials in a request's fields by references.
    pub fn keep_from(&mut self, fields: &mut Map<String, Value>) {
        for (key, value) in fields {
            for_each_text(key, value, &mut |key, text| {
                if is_credential(key, &text.as_str().into()) || holds_password(text) {
                    *text = self.keep_as(&format!("body-{key}"), text);
                }
            });
        }
    }

    pub fn expand_in(&self, fields: &mut Map<String, Value>) {
        for (key, value) in fields {
            for_each_text(key, value, &mut |_, text| *text = self.expand(text));
        }
    }

    pub fn need(&mut self, name: &str) {
        self.needed.insert(name.to_owned());
    }

    /// For a variable that the servers have where they run, and that need not be set here.
    pub fn leave_to_server(&mut self, name: &str) {
        if self.get(name).is_none() {
            self.needed.remove(name);
        }
    }

    /// Whatever is handed out as a secret is masked from then on.
    pub fn get(&self, name: &str) -> Option<String> {
        let value = self
            .given
            .get(name)
            .cloned()
            .or_else(|| env::var(name).ok());
        let value = value.filter(|value| !value.is_empty())?;
        if self.needed.contains(name) || is_secret(name, &value) {
            mask::add(&value);
        }
        Some(value)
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

    /// Takes the values that the submitter has, in a process that lacks its environment.
    pub fn receive(&mut self, values: Vec<(String, String)>) {
        self.given.extend(values);
        // Asking for a secret masks it.
        self.variables();
    }

    pub fn check_present(&self) -> Result<()> {
        let missing = self.needed.iter().find(|name| self.get(name).is_none());
        missing.map_or(Ok(()), |name| {
            Err(anyhow!(
                "the environment variable {name} is not set; a value that may be a secret is never \
                 stored, so export it and try again"
            ))
        })
    }

    pub fn expand(&self, text: &str) -> String {
        references::expand(text, |name| self.get(name))
    }

    /// Takes the values that this lacks, and the environment too, from the same sweep as it has been read again.
    pub fn restore_from(&mut self, again: Secrets) {
        let lacking = |name: &String| self.needed.contains(name) && env::var_os(name).is_none();
        self.given = again
            .given
            .into_iter()
            .filter(|(name, _)| lacking(name))
            .collect();
    }
}
