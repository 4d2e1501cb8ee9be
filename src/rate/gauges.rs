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

fn saturates(trial: &Trial) -> bool {
    trial.judgement.growing
        && trial
            .judgement
            .budget_share
            .is_none_or(|share| share <= 1.0)
}

/// The key of the limit that gave way in a trial, unless something else ended it.
pub fn binding(trial: &Trial) -> Option<String> {
    let is_other = trial.client_limited || trial.judgement.flaw.is_some() || saturates(trial);
    trial.judgement.binding.clone().filter(|_| !is_other)
}

/// Says why a trial failed.
pub fn binding_note(trial: &Trial) -> Option<String> {
    if trial.client_limited {
        Some(CLIENT_BEHIND.to_owned())
    } else if let Some(flaw) = trial.judgement.flaw {
        Some(flaw.to_string())
    } else if saturates(trial) {
        Some(SATURATES.to_owned())
    } else {
        binding(trial).as_deref().map(reached_first)
    }
}

pub fn reached_first(key: &str) -> String {
    format!("the limit on {key} is reached first")
}

pub const CLIENT_BEHIND: &str = "the client could not keep up, so the server may carry more";
pub const SATURATES: &str = "the server saturates before it reaches any limit";
