//! The set-ups that may be best, among all combinations of the moves that can be predicted.

use serde_json::Value;

use super::moves::{Kind, MOVES, all_layouts, lossy_sets, open_moves};
use super::mutation::Mutator;
use super::parallelism::{Change, with};
use super::surrogate::Surrogate;
use super::symptoms::Symptoms;
use crate::domain::Candidate;
use crate::engine::Knob;

/// So many lossless ones, and as many lossy ones, get a search for their batching limits.
const KEPT: usize = 3;
/// Tokens in a step, from a decoding batch's worth to a long prompt's.
const ROUGH_BUDGETS: [u64; 3] = [384, 1024, 2048];
/// While nothing has met the budget, the next try should do so even if the GPUs are this much slower than predicted.
const CAUTION: f64 = 1.15;

pub struct Combinations<'a> {
    pub surrogate: Surrogate<'a>,
    pub mutator: &'a Mutator<'a>,
    pub seen: &'a Symptoms,
    pub from: &'a Candidate,
}

struct Scored {
    changes: Vec<Change>,
    is_lossy: bool,
    promise: f64,
}

impl Combinations<'_> {
    fn values(&self, changes: &[Change], flag: Knob) -> Vec<Vec<Change>> {
        let (auto, changed) = (self.mutator.auto, with(self.from, changes));
        let own = open_moves(auto, &changed).filter(|it| it.flag == flag);
        own.flat_map(|it| (it.values)(auto, &changed))
            .map(|more| [changes, &more].concat())
            .collect()
    }

    /// One is left out once a server has failed with it, since the user may have had a reason.
    fn harmless(&self) -> Vec<Change> {
        let (auto, all) = (self.mutator.auto, self.surrogate);
        let has_failed = |(flag, value): &Change| {
            all.steps_to(flag.key(), value).any(|(_, after)| {
                all.states[after].has_failed() && all.states[after].stated_limit.is_none()
            })
        };
        let called_for = open_moves(auto, self.from).filter(|it| {
            it.kind == Kind::Harmless && (it.evidence)(self.seen, self.from, &[]).is_some()
        });
        called_for
            .flat_map(|it| (it.values)(auto, self.from))
            .flatten()
            .filter(|change| !has_failed(change))
            .collect()
    }

    /// What each set-up is tried with. Larger graphs take memory, and a low cap suits only the set-up that it was found for.
    fn accompaniments(&self) -> Vec<Vec<Change>> {
        let (auto, usual) = (self.mutator.auto, self.mutator.defaults.seqs);
        let mut all = vec![self.harmless()];
        let first = with(self.from, &all[0]);
        let graphs = [Knob::LargestGraph, Knob::PrefillGraph]
            .into_iter()
            .find(|flag| first.has(flag));
        let cap = first
            .variant()
            .tokens
            .min(usual)
            .filter(|cap| first.variant().seqs < Some(*cap));
        let others = [
            graphs.map(|flag| (flag, Value::Null)),
            cap.map(|cap| (Knob::MaxSeqs, cap.into())),
        ];
        for change in others
            .into_iter()
            .flatten()
            .filter(|(flag, _)| !auto.fixes(flag))
        {
            all.extend(
                all.clone()
                    .into_iter()
                    .map(|changes| [changes, vec![change.clone()]].concat()),
            );
        }
        all
    }

    /// What was seen that calls for any of these changes.
    fn why(&self, changes: &[Change]) -> String {
        let changed = self.mutator.child(self.from, changes, "");
        let made = MOVES
            .iter()
            .filter(|it| changed.setting(it.flag) != self.from.setting(it.flag));
        let reasons: indexmap::IndexSet<String> = made
            .filter_map(|it| (it.evidence)(self.seen, self.from, changes))
            .collect();
        let reasons: Vec<String> = reasons.into_iter().take(2).collect();
        if reasons.is_empty() {
            self.seen.slow_steps()
        } else {
            reasons.join("; ")
        }
    }

    /// A token budget suits only the layout that it was found for, so each is ranked near the one that its own search would find.
    fn rate_at_best_budget(&self, child: &Candidate) -> Option<f64> {
        let own = self.surrogate.predict_hopefully(child)?;
        if !child.chunks_prefill() || self.mutator.auto.fixes(Knob::MaxTokens) {
            return Some(own);
        }
        let rate_with = |tokens: u64| {
            let cap = child.variant().seqs.map(|seqs| seqs.min(tokens));
            let changes = [
                (Knob::MaxTokens, tokens.into()),
                (Knob::MaxSeqs, cap.into()),
            ];
            let other = self.mutator.child(child, &changes, "");
            if other.invalid.is_some() {
                return None;
            }
            self.surrogate.predict_hopefully(&other)
        };
        Some(
            ROUGH_BUDGETS
                .into_iter()
                .filter_map(rate_with)
                .fold(own, f64::max),
        )
    }

    /// The best first, each with the reason for it. `is_open` says whether one may be started at all.
    pub fn best(&self, is_open: impl Fn(&Candidate) -> bool) -> Vec<(Vec<Change>, String)> {
        let (auto, surrogate) = (self.mutator.auto, &self.surrogate);
        let score = |changes: Vec<Change>| {
            let child = Some(self.mutator.child(self.from, &changes, ""))
                .filter(|it| is_open(it) && !surrogate.is_tried(it))?;
            let promise = match self.seen.hopeless {
                Some(_) => surrogate.predict_unmeasured(&child, 1.0 / CAUTION)?,
                None => self.rate_at_best_budget(&child)? / surrogate.rate_to_lead(&child),
            };
            (promise > 0.0).then(|| Scored {
                changes,
                is_lossy: child.is_lossy(),
                promise,
            })
        };
        let leaders = |mut all: Vec<Scored>| {
            all.sort_by(|a, b| b.promise.total_cmp(&a.promise));
            let (lossy, lossless): (Vec<Scored>, Vec<Scored>) =
                all.into_iter().partition(|it| it.is_lossy);
            lossless
                .into_iter()
                .take(KEPT)
                .chain(lossy.into_iter().take(KEPT))
                .collect::<Vec<_>>()
        };
        let (along, mut all) = (self.accompaniments(), Vec::new());
        for lossy in [Vec::new()].into_iter().chain(lossy_sets(auto, self.from)) {
            for layout in [Vec::new()]
                .into_iter()
                .chain(all_layouts(auto, &with(self.from, &lossy)))
            {
                let setup = [lossy.clone(), layout].concat();
                for setup in self
                    .values(&setup, Knob::KvOffload)
                    .into_iter()
                    .chain([setup])
                {
                    // Alone, the others are left to the search for limits and to the simplifying at the end.
                    let ways = if setup.is_empty() {
                        &along[..1]
                    } else {
                        &along[..]
                    };
                    let each = ways
                        .iter()
                        .filter_map(|changes| score([&changes[..], &setup].concat()));
                    all.extend(each.reduce(|best, other| {
                        if other.promise > best.promise {
                            other
                        } else {
                            best
                        }
                    }));
                }
            }
        }
        // Speculation hardly changes the order of the layouts, so only the leaders are tried with it.
        let mut all = leaders(all);
        let plain: Vec<Vec<Change>> = all
            .iter()
            .map(|it| it.changes.clone())
            .chain([along[0].clone()])
            .collect();
        all.extend(
            plain
                .iter()
                .flat_map(|changes| self.values(changes, Knob::Speculation))
                .filter_map(score),
        );
        leaders(all)
            .into_iter()
            .map(|it| (self.why(&it.changes), it.changes))
            .map(|(why, changes)| (changes, why))
            .collect()
    }
}
