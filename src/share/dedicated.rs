//! A launch has larger CUDA graphs than a variant's dedicated server, which overrates it, and a smaller KV cache.

use crate::domain::{Basis, Candidate, EngineLimits, Finding, Launch};
use crate::predict;
use crate::rate::{Context, TIE};

/// The launch's KV cache is too small to stand in for the candidate.
pub struct Cramped;

/// What was found on a launch, less what the performance model puts down to the launch's graphs.
pub fn without_graph_gain(
    mut finding: Finding,
    context: &Context,
    candidate: &Candidate,
    launch: Launch,
) -> Finding {
    if let Some(fit) = &mut finding.fit
        && fit.limits.unusual_graph == candidate.usual_graph(launch, fit.limits.drafts)
        && context
            .limits
            .is_some_and(|served| served.unusual_graph == fit.limits.unusual_graph)
    {
        let own = EngineLimits {
            unusual_graph: None,
            ..fit.limits
        };
        // A listed rate or a number of users is what was measured, and cannot be scaled.
        if let Some(estimate) = &mut finding.estimate
            && estimate.basis == Basis::Calibrated
            && candidate.variant().seqs < launch.seqs
        {
            // Where the performance model sees no rate at all, the order among the variants still matters.
            let kept = predict::gain(&context.demand, fit, own, estimate.rate).clamp(0.01, 1.0);
            *estimate = estimate.scaled(kept);
            if kept < 1.0 - TIE {
                estimate.low = None;
                finding.notes.push(format!(
                    "{:.0}% is taken off for the CUDA graphs that a dedicated server would lack, and it may be more",
                    100.0 * (1.0 - kept)
                ));
            }
        }
        fit.limits = own;
    }
    finding
}

/// Fails if the `displaced_kv` tokens that a dedicated server has more would raise its rate by more than a tie, and that
/// rate is needed.
pub fn as_on_dedicated_server(
    finding: Finding,
    context: &Context,
    candidate: &Candidate,
    (launch, displaced_kv): (Launch, u64),
) -> Result<Finding, Cramped> {
    if let (Some(fit), Some(estimate)) = (&finding.fit, &finding.estimate) {
        let served = fit.limits;
        let kv_tokens = served
            .kv_tokens
            .map(|tokens| tokens.saturating_add(displaced_kv));
        let gain = predict::gain(
            &context.demand,
            fit,
            EngineLimits {
                kv_tokens,
                ..served
            },
            estimate.rate,
        );
        let may_win =
            context.task.rate_to_beat < Some(gain * estimate.high.unwrap_or(estimate.rate));
        if gain > 1.0 + TIE && (may_win || !context.task.may_prune) {
            return Err(Cramped);
        }
    }
    Ok(without_graph_gain(finding, context, candidate, launch))
}
