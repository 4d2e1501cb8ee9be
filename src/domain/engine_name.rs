//! The inference engines that servetune can start.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EngineName {
    #[default]
    Vllm,
    Sglang,
}

impl EngineName {
    pub const ALL: [EngineName; 2] = [EngineName::Vllm, EngineName::Sglang];

    pub fn is_default(&self) -> bool {
        *self == EngineName::default()
    }

    /// As in a sweep file, and in a server's list of models.
    pub fn key(self) -> String {
        self.to_string().to_lowercase()
    }
}

impl fmt::Display for EngineName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            EngineName::Vllm => "vLLM",
            EngineName::Sglang => "SGLang",
        })
    }
}
