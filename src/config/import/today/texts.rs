//! The files that reading a deployment opens. A patch is tried by reading again with other texts in their place.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use indexmap::IndexMap;

/// By canonical path, in the order in which they were first read.
pub type Texts = IndexMap<PathBuf, String>;

thread_local! {
    static OPENED: RefCell<Option<Texts>> = const { RefCell::new(None) };
}

pub fn read_text(path: &Path) -> Result<String> {
    let read = || crate::config::node::read_text(path);
    OPENED.with_borrow_mut(|opened| {
        let (Some(texts), Ok(key)) = (opened, path.canonicalize()) else {
            return read();
        };
        if !texts.contains_key(&key) {
            texts.insert(key.clone(), read()?);
        }
        Ok(texts[&key].clone())
    })
}

/// Runs `work` with `texts` standing for their files, and adds those that it reads beside them.
pub fn with_texts<T>(texts: &mut Texts, work: impl FnOnce() -> T) -> T {
    OPENED.set(Some(std::mem::take(texts)));
    let outcome = work();
    *texts = OPENED.take().unwrap_or_default();
    outcome
}
