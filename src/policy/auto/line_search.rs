//! The batching limits worth measuring for one launch, found by climbing on the performance model.

use serde_json::Value;

use super::mutation::Mutator;
use super::parallelism::with;
use super::surrogate::Surrogate;
use super::symptoms::Symptoms;
use crate::domain::Candidate;
use crate::engine::Knob;
use crate::rate::TIE;

/// Under a tight E2EL budget a cap of a few protects requests from each other's prefills, within a narrow range.
const CAPS: [u64; 15] = [2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048];
/// Under an ITL budget the rate falls off a cliff at one budget, so the small ones lie close together.
const BUDGETS: [u64; 12] = [
    128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192, 16_384,
];
/// A limit is changed only for this much: about twice the noise of a rough forecast.
pub const WORTHWHILE: f64 = 1.02;
/// A performance model knows little of steps unlike those that it has seen, least of all across the end of the CUDA graphs. So budgets
/// are probed on any launch within this factor of the lead, and a probe may give as much. Set on development seeds.
const PROBE_OPTIMISM: f64 = 1.15;

/// A candidate with its hoped-for rate per GPU.
#[derive(Clone)]
pub struct GridPoint {
    pub candidate: Candidate,
    pub rate: f64,
}

/// Whether its budget is the next to try on its launch whatever the performance model says: one beside the best so far, or, while
/// that is too large to matter, one that splits the usual prefill. Once in a run it is halved until that hurts, because
/// the rate can be flat for long and then rise.
pub fn is_probe(surrogate: &Surrogate, candidate: &Candidate) -> bool {
    let siblings = || {
        let all = 0..surrogate.states.len();
        let siblings =
            all.filter(|index| surrogate.candidates[*index].same_apart_from_limits(candidate));
        siblings.filter_map(|index| Some((index, surrogate.measured(index)?)))
    };
    let budget_of = |index: usize| {
        let told = surrogate.states[index]
            .info()
            .and_then(|info| info.max_tokens);
        surrogate.candidates[index]
            .variant()
            .tokens
            .or(told.map(|tokens| u64::from(tokens) / candidate.ranks()))
    };
    let best = siblings().reduce(|best, other| {
        if other.1 > WORTHWHILE.sqrt() * best.1 {
            other
        } else {
            best
        }
    });
    let (Some((index, rate)), Some(own)) = (best, candidate.variant().tokens) else {
        return false;
    };
    // A budget does no better without the larger graphs that it was measured with.
    let settles = |other: usize| {
        let theirs = &surrogate.candidates[other];
        let usual_graphs = [Knob::LargestGraph, Knob::PrefillGraph].map(|it| (it, Value::Null));
        budget_of(other) == Some(own)
            && (theirs.same_apart_from_limits(candidate)
                || with(theirs, &usual_graphs).same_apart_from_limits(candidate))
    };
    if PROBE_OPTIMISM * rate < surrogate.rate_to_lead(candidate)
        || surrogate.all_measured().any(settles)
    {
        return false;
    }
    let seen = Symptoms::of(surrogate, index);
    let (budget, step) = (
        budget_of(index).unwrap_or(own),
        seen.prefill_step() / candidate.ranks(),
    );
    let below = |limit: u64| BUDGETS.into_iter().rfind(|other| *other < limit);
    let lowest = surrogate
        .all_measured()
        .filter_map(budget_of)
        .min()
        .unwrap_or(u64::MAX);
    let is_flat = siblings()
        .any(|(other, its)| budget_of(other) == Some(lowest) && its >= (1.0 - 2.0 * TIE) * rate);
    if is_flat && lowest < step && own == lowest / 2 {
        true
    } else if budget > 2 * step {
        below(step * 3 / 4) == Some(own)
    } else {
        below(budget) == Some(own) || BUDGETS.into_iter().find(|other| *other > budget) == Some(own)
    }
}

/// Whether it has vLLM's own cap, where every candidate so far had a lower one. No performance model has then seen such batches, so
/// none can tell what they cost, or at which cap they stop paying.
pub fn lifts_cap(surrogate: &Surrogate, candidate: &Candidate) -> bool {
    let own = candidate.variant();
    let usual = candidate.origin.as_ref().and_then(|it| it.defaults.seqs);
    let is_lower = |index: usize| {
        let cap = surrogate.candidates[index].variant().seqs;
        cap.is_some() && cap < own.seqs
    };
    own.seqs == usual.min(own.tokens) && surrogate.all_measured().all(is_lower)
}

/// What its limits may give beyond the prediction.
pub fn limit_optimism(surrogate: &Surrogate, candidate: &Candidate) -> f64 {
    if is_probe(surrogate, candidate) {
        PROBE_OPTIMISM
    } else {
        1.0
    }
}

pub struct LineSearch<'a> {
    pub surrogate: Surrogate<'a>,
    pub mutator: &'a Mutator<'a>,
    pub seen: &'a Symptoms,
}

impl LineSearch<'_> {
    fn variant(&self, from: &Candidate, flag: Knob, value: u64) -> Option<Candidate> {
        let (seen, own) = (self.seen, from.variant());
        let mut changes = vec![(flag, value.into())];
        let why = match flag {
            Knob::MaxSeqs if Some(value) > own.seqs => {
                format!("requests queue at the cap of {}", own.seqs?)
            }
            Knob::MaxSeqs => seen.full_kv().unwrap_or_else(|| seen.slow_steps()),
            Knob::MaxTokens if Some(value) > own.tokens => format!(
                "prompts queue for a budget of {} tokens a step",
                own.tokens?
            ),
            Knob::MaxTokens => {
                changes.extend(
                    (from.number(Knob::MaxSeqs) > Some(value))
                        .then(|| (Knob::MaxSeqs, value.into())),
                );
                format!(
                    "{}, and decoding waits for steps of up to {} tokens",
                    seen.binding, own.tokens?
                )
            }
            _ => format!(
                "{}, and prompts of {} tokens hold up those of {}",
                seen.binding,
                seen.prompt_tokens.1.round(),
                seen.prompt_tokens.0.round()
            ),
        };
        let candidate = self.mutator.child(from, &changes, &why);
        (candidate.invalid.is_none()
            && !self.mutator.auto.fixes(flag)
            && candidate.engine().supports(flag, None))
        .then_some(candidate)
    }

    fn grid_point(&self, candidate: Candidate) -> Option<GridPoint> {
        Some(GridPoint {
            rate: self.surrogate.predict_hopefully(&candidate)?,
            candidate,
        })
    }

    /// Goes through `values` until the rate falls, or, unless `is_patient`, stops rising.
    fn climb(
        &self,
        from: &GridPoint,
        flag: Knob,
        values: impl Iterator<Item = u64>,
        is_patient: bool,
    ) -> Vec<GridPoint> {
        let (mut grid_points, mut best) = (Vec::new(), from.rate);
        for grid_point in
            values.map_while(|value| self.grid_point(self.variant(&from.candidate, flag, value)?))
        {
            let goes_on = if is_patient {
                grid_point.rate >= (1.0 - TIE) * best
            } else {
                grid_point.rate > WORTHWHILE * best
            };
            best = best.max(grid_point.rate);
            grid_points.push(grid_point);
            if !goes_on {
                break;
            }
        }
        grid_points
    }

    /// `from` with vLLM's own cap, if that is news. It is taken to do as well as the best of the `higher` caps.
    fn uncapped(&self, from: &GridPoint, higher: &[GridPoint]) -> Option<GridPoint> {
        let budget = from.candidate.variant().tokens;
        let cap = self.mutator.defaults.seqs.min(budget)?;
        let candidate = self.variant(&from.candidate, Knob::MaxSeqs, cap)?;
        let rate = higher
            .iter()
            .map(|grid_point| grid_point.rate)
            .reduce(f64::max)?;
        lifts_cap(&self.surrogate, &candidate).then_some(GridPoint { candidate, rate })
    }

    /// `from` with the cap that suits it: its own unless another is clearly better, and then the largest that is as good,
    /// up to vLLM's own. With it come the caps near a lower one, which a better performance model may prefer.
    fn with_best_cap(&self, from: GridPoint, cap: u64) -> (GridPoint, Vec<Candidate>) {
        let higher = || CAPS.into_iter().filter(|other| *other > cap);
        // A cap that is never reached changes nothing but the memory for sampling.
        let crowd = self.seen.running + 4.0 * self.seen.running.sqrt() + 2.0;
        let binds = 2.0 * crowd >= cap as f64
            && self
                .climb(&from, Knob::MaxSeqs, higher().take(1), false)
                .iter()
                .any(|grid_point| grid_point.rate > WORTHWHILE * from.rate);
        let mut grid_points = self.climb(&from, Knob::MaxSeqs, higher().filter(|_| binds), true);
        if let Some(uncapped) = self.uncapped(&from, &grid_points) {
            let own = uncapped.candidate.variant().seqs;
            let between = higher().filter(|other| Some(*other) < own);
            let between =
                between.filter_map(|other| self.variant(&from.candidate, Knob::MaxSeqs, other));
            return (uncapped, between.collect());
        }
        let is_near = |other: &u64| self.seen.full_kv().is_some() || *other as f64 <= crowd;
        let lower = CAPS
            .into_iter()
            .rev()
            .filter(|other| *other < cap)
            .filter(is_near);
        grid_points.extend(self.climb(&from, Knob::MaxSeqs, lower, true));
        let best = grid_points
            .iter()
            .map(|grid_point| grid_point.rate)
            .fold(0.0, f64::max);
        let mut others: Vec<Candidate> = grid_points
            .iter()
            .map(|grid_point| grid_point.candidate.clone())
            .collect();
        // A lower cap leaves less room to spare and shrinks the graphs, so it must do better than a tie, twice over.
        let bar = |grid_point: &GridPoint| {
            if grid_point.candidate.variant().seqs < Some(cap) {
                1.0 + 2.0 * TIE
            } else {
                WORTHWHILE
            }
        };
        grid_points.retain(|grid_point| {
            grid_point.rate > bar(grid_point) * from.rate
                && WORTHWHILE.sqrt() * grid_point.rate >= best
        });
        let chosen = grid_points
            .into_iter()
            .max_by_key(|grid_point| {
                let own = grid_point.candidate.variant().seqs;
                own.filter(|_| own <= self.mutator.defaults.seqs)
            })
            .unwrap_or(from);
        let own = chosen.candidate.variant().seqs.unwrap_or(cap);
        others.retain(|other| {
            own < cap
                && other.id != chosen.candidate.id
                && other.variant().seqs <= Some((2 * own).min(cap - 1))
        });
        (chosen, others)
    }

    /// `from` with the budgets above and below its own that are worth a forecast.
    fn budgets(&self, from: &GridPoint, budget: u64) -> Vec<GridPoint> {
        let higher = BUDGETS.into_iter().filter(|other| *other > budget);
        let lower = BUDGETS
            .into_iter()
            .rev()
            .filter(|other| *other < budget.min(4 * self.seen.prefill_step()));
        let mut grid_points = self.climb(from, Knob::MaxTokens, higher, false);
        // Under an ITL budget, smaller steps are more steps that miss it, until suddenly none does. So all are tried.
        grid_points.extend(lower.filter_map(|tokens| {
            self.grid_point(self.variant(&from.candidate, Knob::MaxTokens, tokens)?)
        }));
        grid_points
    }

    /// `from` with half of each step left to others while a long prompt is prefilled.
    fn with_threshold(&self, from: &Candidate) -> Option<GridPoint> {
        let ((usual, long), own) = (self.seen.prompt_tokens, from.variant());
        let half = own.tokens? / 2;
        let may_help = self.seen.limits_ttft && long > (4.0 * usual).max(half as f64);
        if !may_help || own.long_prefill.is_some() {
            return None;
        }
        self.grid_point(self.variant(from, Knob::LongPrefill, half)?)
    }

    /// The variants of `plain` that look best, in that order, and others for the probes of its launch.
    pub fn grid_points(&self, plain: GridPoint) -> (Vec<GridPoint>, Vec<Candidate>) {
        let own = plain.candidate.variant();
        let (Some(cap), Some(budget), true) =
            (own.seqs, own.tokens, plain.candidate.chunks_prefill())
        else {
            return (vec![plain], Vec::new());
        };
        let (mut from, mut near_caps) = self.with_best_cap(plain.clone(), cap);
        // A low cap hides what a budget would give, so it goes first only if it gives more.
        if from.candidate.variant().seqs < Some(cap)
            && self
                .budgets(&plain, budget)
                .iter()
                .any(|grid_point| grid_point.rate > from.rate)
        {
            (from, near_caps) = (plain, Vec::new());
        }
        let mut grid_points = self.budgets(&from, budget);
        let best = grid_points
            .iter()
            .chain([&from])
            .max_by(|a, b| a.rate.total_cmp(&b.rate));
        grid_points.extend(best.and_then(|best| self.with_threshold(&best.candidate)));
        let others = BUDGETS.into_iter().filter(|other| *other != budget);
        let others =
            others.filter_map(|other| self.variant(&from.candidate, Knob::MaxTokens, other));
        let (probes, spares): (Vec<Candidate>, Vec<Candidate>) = others
            .filter(|other| {
                grid_points
                    .iter()
                    .all(|grid_point| grid_point.candidate.id != other.id)
            })
            .partition(|other| is_probe(&self.surrogate, other));
        grid_points.extend(
            probes
                .into_iter()
                .filter_map(|probe| self.grid_point(probe)),
        );
        let merit = |grid_point: &GridPoint| {
            grid_point.rate
                / if grid_point.candidate.id == from.candidate.id {
                    1.0
                } else {
                    WORTHWHILE
                }
        };
        grid_points.push(from.clone());
        grid_points.sort_by(|a, b| merit(b).total_cmp(&merit(a)));
        (grid_points, [spares, near_caps].concat())
    }
}
