//! The kinds of matrix in a model.

use serde::{Deserialize, Serialize};

/// Matrices that a checkpoint quantises alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Part {
    Embedding,
    Head,
    Attention,
    /// Mamba and linear attention.
    Recurrence,
    Mlp,
    Experts,
    SharedExperts,
    Vision,
}
