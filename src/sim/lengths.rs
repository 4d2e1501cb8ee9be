//! The lengths of the requests served, as a histogram counts them.

use std::collections::BTreeMap;

/// How many requests had each length.
#[derive(Default)]
pub struct Lengths {
    pub prompts: BTreeMap<u32, u64>,
    pub outputs: BTreeMap<u32, u64>,
}

impl Lengths {
    pub fn count(&mut self, prompt: u32, output: u32) {
        *self.prompts.entry(prompt).or_default() += 1;
        *self.outputs.entry(output).or_default() += 1;
    }
}
