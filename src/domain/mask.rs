//! The one place where secrets are taken out of text.
//!
//! Others' words enter through `text::excerpt`, `Fault::new` or a server's log, and messages leave through the console.
//! Each of these calls `masked`, before it cuts anything.

use std::sync::{PoisonError, RwLock};

/// The longest first, so that no part of one is left behind by another that it holds.
static SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// From now on the value is masked, in this whole process.
pub fn add(secret: &str) {
    let quoted = serde_json::Value::from(secret).to_string();
    // A server that rejects "Bearer abc" may quote just the "abc".
    let forms = [
        secret,
        &quoted[1..quoted.len() - 1],
        secret.trim().rsplit(' ').next().unwrap_or(secret),
    ];
    let mut secrets = SECRETS.write().unwrap_or_else(PoisonError::into_inner);
    // A shorter value cannot be told from ordinary text, and masking it would give it away.
    secrets.extend(
        forms
            .into_iter()
            .filter(|form| form.len() >= 4)
            .map(str::to_owned),
    );
    secrets.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
    secrets.dedup();
}

/// For another process of ours that handles text.
pub fn secrets() -> Vec<String> {
    SECRETS
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .clone()
}

pub fn masked(text: &str) -> String {
    let secrets = SECRETS.read().unwrap_or_else(PoisonError::into_inner);
    secrets.iter().fold(text.to_owned(), |text, secret| {
        text.replace(secret, "[secret]")
    })
}
