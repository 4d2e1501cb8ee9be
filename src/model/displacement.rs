//! How much KV cache the buffers for larger batching limits take away.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Architecture, Device, Memory};
use crate::domain::{Candidate, Launch};

/// The GPU that a sweep was sized for, and those of its models that could be sized.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sizes {
    pub device: Device,
    pub models: IndexMap<String, Architecture>,
}

/// Llama 3 8B on an H100 stands in for what cannot be sized.
pub static TYPICAL: LazyLock<(Architecture, Device)> =
    LazyLock::new(|| (Architecture::typical(), Device::h100()));

/// How many more tokens a candidate's KV cache would hold without the larger limits of a shared server.
pub fn displaced_kv_tokens(sizes: Option<&Sizes>, candidate: &Candidate, launch: Launch) -> u64 {
    let between = |(model, device): (&Architecture, &Device), own: &Candidate| {
        let tokens = |it: &Candidate| Some(Memory::of(model, device, it).ok()?.kv_tokens);
        Some(tokens(own)?.saturating_sub(tokens(&own.launched_as(launch))?))
    };
    let sized = sizes.and_then(|it| Some((it.models.get(&candidate.model)?, &it.device)));
    let typical = || {
        let each = between((&TYPICAL.0, &TYPICAL.1), &candidate.with_only_limits())?;
        Some(each.saturating_mul(candidate.ranks()))
    };
    if candidate.features().fixes_kv_cache {
        return 0;
    }
    sized
        .and_then(|sized| between(sized, candidate))
        .or_else(typical)
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::Sharing;
    use crate::engine::Knob;

    #[test]
    fn the_larger_of_two_peaks_displaces_the_cache_of_the_model_at_hand() {
        let mut candidate = Candidate::default();
        for flag in [Knob::MaxSeqs, Knob::MaxTokens] {
            candidate.set(flag, 1024);
        }
        let launch = |seqs, tokens| Launch {
            sharing: Sharing::Start,
            seqs: Some(seqs),
            tokens: Some(tokens),
        };
        // The logits of 1,024 sequences need more than a step of 8,192 tokens, so that step adds little.
        assert!(displaced_kv_tokens(None, &candidate, launch(1024, 8192)) < 1000);
        let usual = displaced_kv_tokens(None, &candidate, launch(2048, 2048));
        assert!((13_500..15_000).contains(&usual), "{usual}");

        let mut model = TYPICAL.0.clone();
        model.vocabulary *= 2.0;
        let sizes = Sizes {
            device: TYPICAL.1.clone(),
            models: IndexMap::from([(String::new(), model)]),
        };
        assert!(displaced_kv_tokens(Some(&sizes), &candidate, launch(2048, 2048)) > 27_000);
    }
}
