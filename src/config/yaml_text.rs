//! Values as they are written in a sweep file that a person will go on editing.

use serde_json::Value;

/// Text in quotes unless YAML reads it back unchanged without them, also inside brackets.
pub fn text(text: &str) -> String {
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || "/.".contains(c))
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
        && serde_saphyr::from_str::<Value>(text).is_ok_and(|read| read == text);
    if plain {
        text.to_owned()
    } else {
        printable(&Value::from(text).to_string())
    }
}

/// Escapes what JSON allows in a string, and YAML refuses or takes for a line break.
pub fn printable(json: &str) -> String {
    let escaped = |sign: char| match sign {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(sign))
        }
        _ => sign.to_string(),
    };
    json.chars().map(escaped).collect()
}

/// As `text`, but a number that was typed as one stays one.
pub fn word(word: &str) -> String {
    if word.parse::<serde_json::Number>().is_ok() {
        word.to_owned()
    } else {
        text(word)
    }
}

pub fn value(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| printable(&value.to_string()), text)
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!(
        "[{}]",
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// `key:` with its lines indented below it, or nothing if there are none.
pub fn section(key: &str, lines: &[String]) -> String {
    let body: String = lines
        .iter()
        .flat_map(|line| line.lines())
        .map(|line| format!("  {line}\n"))
        .collect();
    if lines.is_empty() {
        body
    } else {
        format!("{key}:\n{body}")
    }
}

/// The lines of a map as one item of a list.
pub fn item(lines: &[String]) -> String {
    if lines.is_empty() {
        "- {}".to_owned()
    } else {
        format!("- {}", lines.join("\n  "))
    }
}
