//! Settings with which vLLM does not start.

use crate::domain::Candidate;
use crate::engine::Knob;

pub fn refusal(candidate: &Candidate) -> Option<String> {
    let (seqs, tokens, context) = (
        candidate.number(Knob::MaxSeqs),
        candidate.number(Knob::MaxTokens),
        candidate.number(Knob::MaxLen),
    );
    let less = |a: Option<u64>, b: Option<u64>| a.zip(b).filter(|(a, b)| a < b);
    if let Some((tokens, seqs)) = less(tokens, seqs) {
        Some(format!(
            "max-num-batched-tokens {tokens} is less than max-num-seqs {seqs}"
        ))
    } else if let Some((tokens, context)) = less(tokens, context)
        && !candidate.chunks_prefill()
    {
        Some(format!(
            "without chunked prefill, max-num-batched-tokens {tokens} must be at \
             least max-model-len {context}"
        ))
    } else if let Some((context, threshold)) = less(context, candidate.number(Knob::LongPrefill)) {
        Some(format!(
            "long-prefill-token-threshold {threshold} exceeds max-model-len {context}"
        ))
    } else {
        less(seqs, candidate.number(Knob::ActiveSeqs)).map(|(seqs, active)| {
            format!("max-num-active-seqs {active} exceeds max-num-seqs {seqs}")
        })
    }
}

/// Those of vLLM 0.35. Its parser lets any value through, because a plugin may add more.
pub const KV_CACHE_DTYPES: &str = "auto float16 bfloat16 fp8 fp8_e4m3 fp8_e5m2 fp8_inc fp8_ds_mla nvfp4_ds_mla \
    turboquant_k8v4 turboquant_4bit_nc turboquant_k3v4_nc turboquant_3bit_nc octave_k3v4 octave_k3v3 \
    octave_k3v3_compact ultraquant_4bit int4_per_token_head int8_per_token_head fp8_per_token_head nvfp4 \
    nvfp4_4over6 mxfp4_mla";

/// A value that vLLM 0.35 refuses only after its parser.
pub fn late_refusal(candidate: &Candidate) -> Option<String> {
    let dtype = candidate.word(Knob::KvType)?;
    let is_known = dtype.contains('$') || KV_CACHE_DTYPES.split(' ').any(|known| known == dtype);
    (!is_known).then(|| format!("vLLM 0.35 has no kv-cache-dtype `{dtype}`, unless a plugin adds it; use one such as auto or fp8"))
}
