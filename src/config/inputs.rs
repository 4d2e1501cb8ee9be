//! What a run's servers were given beyond the text of the sweep. Evidence counts only while all of it stays the same.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::domain::digest;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    /// A digest of the value behind each `${NAME}`, and none where it was not set.
    pub values: BTreeMap<String, Option<String>>,
    /// The same for variables that the engine inherited, or got from the sweep without their values being stored.
    pub variables: BTreeMap<String, String>,
    /// A digest of each local model's files, or the commit of one in the hub's cache.
    pub models: BTreeMap<String, String>,
    /// A digest of the image, variables, volumes and placement under Kubernetes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
}

/// So short that it cannot confirm a guess at a password, and still misses only one change in 65,536.
pub fn value_digest(value: &str) -> String {
    format!("{:04x}", digest(value.as_bytes()) & 0xFFFF)
}

impl Inputs {
    /// One sentence for each thing that is no longer as it was in `self`.
    pub fn differences(&self, now: &Inputs) -> Vec<String> {
        fn changed<'a, T: PartialEq>(
            was: &'a BTreeMap<String, T>,
            now: &BTreeMap<String, T>,
        ) -> impl Iterator<Item = &'a String> {
            was.keys()
                .filter(|name| now.get(*name).is_some_and(|value| *value != was[*name]))
        }
        let names: BTreeSet<&String> = self.variables.keys().chain(now.variables.keys()).collect();
        let variables = names.into_iter().filter_map(|name| {
            match (self.variables.get(name), now.variables.get(name)) {
                (None, _) => Some(format!("the variable {name} was not set, and now is")),
                (_, None) => Some(format!("the variable {name} was set, and now is not")),
                (was, now) => {
                    (was != now).then(|| format!("the variable {name} has another value"))
                }
            }
        });
        changed(&self.values, &now.values)
            .map(|name| format!("${{{name}}} has another value"))
            .chain(variables)
            .chain(
                changed(&self.models, &now.models)
                    .map(|model| format!("the files of {model} have changed")),
            )
            .chain((self.pod != now.pod).then(|| "the pod's template has changed".to_owned()))
            .collect()
    }
}
