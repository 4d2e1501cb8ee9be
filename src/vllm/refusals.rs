//! Settings with which vLLM does not start.

use super::flags;
use crate::domain::Candidate;

/// Why vLLM would refuse to start with these flags.
pub fn refusal(candidate: &Candidate) -> Option<String> {
    let (seqs, tokens, context) = (
        candidate.number(flags::MAX_SEQS),
        candidate.number(flags::MAX_TOKENS),
        candidate.number(flags::MAX_LEN),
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
    } else if let Some((context, threshold)) =
        less(context, candidate.number("long-prefill-token-threshold"))
    {
        Some(format!(
            "long-prefill-token-threshold {threshold} exceeds max-model-len {context}"
        ))
    } else {
        less(seqs, candidate.number("max-num-active-seqs")).map(|(seqs, active)| {
            format!("max-num-active-seqs {active} exceeds max-num-seqs {seqs}")
        })
    }
}

/// The same, for what depends on the model: its attention heads, and the context that it gets.
pub fn refusal_for_model(
    candidate: &Candidate,
    heads: Option<u64>,
    context: Option<u32>,
) -> Option<String> {
    if let Some((parts, heads)) = candidate.number(flags::TENSOR_PARALLEL).zip(heads)
        && heads % parts != 0
    {
        return Some(format!(
            "the model's {heads} attention heads cannot be divided by tensor-parallel-size {parts}"
        ));
    }
    let (tokens, context) = (candidate.number(flags::MAX_TOKENS)?, context?);
    (!candidate.chunks_prefill() && tokens < u64::from(context)).then(|| {
        format!(
            "without chunked prefill, max-num-batched-tokens {tokens} must be at least \
             the context of {context}"
        )
    })
}

/// Those of vLLM 0.35. Its parser lets any value through, because a plugin may add more.
pub const KV_CACHE_DTYPES: &str = "auto float16 bfloat16 fp8 fp8_e4m3 fp8_e5m2 fp8_inc fp8_ds_mla nvfp4_ds_mla \
    turboquant_k8v4 turboquant_4bit_nc turboquant_k3v4_nc turboquant_3bit_nc octave_k3v4 octave_k3v3 \
    octave_k3v3_compact ultraquant_4bit int4_per_token_head int8_per_token_head fp8_per_token_head nvfp4 \
    nvfp4_4over6 mxfp4_mla";

/// A value that vLLM 0.35 refuses only after its parser.
pub fn late_refusal(candidate: &Candidate) -> Option<String> {
    let dtype = flags::word(candidate.flags.get("kv-cache-dtype")?);
    let is_known = dtype.contains('$') || KV_CACHE_DTYPES.split(' ').any(|known| known == dtype);
    (!is_known).then(|| format!("vLLM 0.35 has no kv-cache-dtype `{dtype}`, unless a plugin adds it; use one such as auto or fp8"))
}
