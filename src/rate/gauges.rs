//! What limits a server, read from its own metrics where loads are listed or the loop is closed.

use crate::domain::{Bottleneck, EngineLimits, Trial};

/// `trial` is the one nearest to the capacity from above.
pub fn bottleneck(trial: &Trial, limits: Option<EngineLimits>) -> Option<Bottleneck> {
    let counts = &trial.counts;
    if trial.client_limited {
        return Some(Bottleneck::Client);
    } else if counts.preemptions.is_some_and(|count| count > 0.0)
        || counts.peak_kv_usage.is_some_and(|usage| usage > 0.95)
    {
        return Some(Bottleneck::KvCache);
    }
    let (limits, running, waiting) = (limits?, counts.peak_running?, counts.peak_waiting?);
    Some(if waiting > 0.0 && running >= f64::from(limits.max_seqs) {
        Bottleneck::MaxNumSeqs
    } else if waiting > 0.0
        && counts
            .mean_step_tokens
            .is_some_and(|tokens| tokens > 0.7 * f64::from(limits.max_tokens))
    {
        Bottleneck::MaxNumBatchedTokens
    } else {
        Bottleneck::Compute
    })
}

/// Names the part of the budget that gave way in a trial.
pub fn binding_note(trial: &Trial) -> Option<String> {
    let judgement = &trial.judgement;
    if trial.client_limited {
        Some(CLIENT_BEHIND.to_owned())
    } else if let Some(flaw) = judgement.flaw {
        Some(flaw.to_string())
    } else if judgement.growing
        && judgement
            .budget_share
            .is_none_or(|budget_share| budget_share <= 1.0)
    {
        Some(SATURATES.to_owned())
    } else {
        judgement.binding.as_deref().map(binds)
    }
}

pub const CLIENT_BEHIND: &str = "the client could not keep up, so the server may carry more";
pub const SATURATES: &str = "the server saturates before any limit binds";

pub fn binds(key: &str) -> String {
    format!("{key} binds")
}
