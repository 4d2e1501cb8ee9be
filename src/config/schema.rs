//! The sweep file's JSON Schema, and what it says about a key that stands in the wrong place.

use std::sync::LazyLock;

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Map, Value, json};

use super::file::File;
use crate::domain::text;
use crate::engine::DEFAULT;

static SCHEMA: LazyLock<Value> = LazyLock::new(json_schema);

/// Keys spelled with `_` are accepted too, but an editor should not offer them.
fn allow_other_spellings(schema: &mut Schema) {
    let Some(Value::Object(properties)) = schema.get("properties") else {
        return;
    };
    let mut patterns = Map::from_iter([("^(x-|\\.)".to_owned(), json!({}))]);
    for (name, schema) in properties.iter().filter(|(name, _)| name.contains('-')) {
        patterns.insert(format!("^{}$", name.replace('-', "[-_]")), schema.clone());
    }
    schema.insert("patternProperties".to_owned(), patterns.into());
}

pub fn json_schema() -> Value {
    let settings =
        SchemaSettings::draft07().with_transform(RecursiveTransform(allow_other_spellings));
    let mut schema = settings
        .into_generator()
        .into_root_schema_for::<File>()
        .to_value();
    schema["title"] = "servetune sweep file".into();
    schema
}

/// Where one of our keys belongs.
fn home(key: &str) -> Option<&'static str> {
    let sections = [
        "server",
        "workload",
        "search",
        "capacity",
        "auto",
        "quality",
        "workload.conversations",
    ];
    let has_key = |place: &&str| {
        let mut all = SCHEMA["definitions"].as_object().into_iter().flatten();
        all.any(|(name, section)| {
            place.ends_with(&name.to_lowercase()) && section["properties"].get(key).is_some()
        })
    };
    SCHEMA["properties"]
        .get(key)
        .map(|_| "")
        .or_else(|| sections.into_iter().find(has_key))
}

/// Whether it is a key of the sweep file, at its top or under `server`.
pub fn is_own(key: &str) -> bool {
    matches!(home(key), Some("" | "server"))
}

/// For a key that is not among those `here`.
pub fn advice(key: &str, here: &[&str]) -> String {
    match (home(key), text::nearest(key, here.iter().copied())) {
        (Some(""), _) => "it belongs under the top level".to_owned(),
        (Some(place), _) => format!("it belongs under `{place}`"),
        _ if key.contains('-') && DEFAULT.is_known(&DEFAULT.setting_name(key)) => {
            "flags of vLLM belong under `server.args` or `sweep`".to_owned()
        }
        (_, Some(nearest)) => format!("did you mean `{nearest}`?"),
        _ => format!("the keys here are {}", here.join(", ")),
    }
}
