//! One start's worth of changes: what it promises, and the candidates that go with it.

use super::ladder::{Ladder, Rung, limit_hope};
use crate::domain::Candidate;
use crate::rate::TIE;

/// The candidates for one start, in the order in which to begin. Some may have been added before.
pub struct Proposal {
    pub members: Vec<Candidate>,
    /// The members' ancestors, which need not be measured.
    pub links: Vec<Candidate>,
}

pub struct Opening {
    /// With the limits of its parent.
    pub plain: Candidate,
    /// Those of its variants that have not been tried, the best first.
    rungs: Vec<Rung>,
    spares: Vec<Candidate>,
    /// The best rate expected, and the best that may be hoped for, over that needed to lead.
    expected: f64,
    hoped: f64,
}

impl Opening {
    /// `None` if nothing in it can lead. `base` is the candidate that it changes.
    pub fn of(ladder: &Ladder, plain: Candidate, base: &Candidate) -> Option<Opening> {
        let prospects = &ladder.prospects;

        let Some(rate) = prospects
            .predict_hopefully(&plain)
            .filter(|_| ladder.seen.hopeless.is_none())
        else {
            // With nothing to predict from, the smallest step is the safest.
            let (speed, rate) = prospects.hope(&plain);
            let hope = speed * rate;
            let expected = hope * f64::from(base.gpus()) / f64::from(plain.gpus());
            let hoped = if ladder.seen.hopeless.is_some() {
                f64::INFINITY
            } else {
                hope
            };
            let rungs = vec![Rung {
                candidate: plain.clone(),
                rate: 0.0,
            }];
            return (!prospects.is_tried(&plain) && hoped > 1.0 + TIE).then_some(Opening {
                plain,
                rungs,
                spares: Vec::new(),
                expected,
                hoped,
            });
        };
        let (mut rungs, mut spares) = ladder.rungs(Rung {
            candidate: plain.clone(),
            rate,
        });
        rungs.retain(|rung| !prospects.is_tried(&rung.candidate));
        spares.retain(|spare| !prospects.is_tried(spare));
        // A simpler candidate that only ties is left for the end.
        let needed = |rung: &Rung| {
            prospects
                .rate_to_lead(&rung.candidate)
                .max(prospects.rate_to_lead(base) / (1.0 - TIE))
        };
        let promise = |rung: &Rung| rung.rate / needed(rung);
        let hoped = |rung: &Rung| promise(rung) * limit_hope(prospects, &rung.candidate);
        let (expected, most) = (
            promise(rungs.first()?),
            rungs.iter().map(hoped).fold(0.0, f64::max),
        );
        rungs[1..].sort_by(|a, b| hoped(b).total_cmp(&hoped(a)));
        (most > 1.0).then_some(Opening {
            plain,
            rungs,
            expected,
            hoped: most,
            spares,
        })
    }

    /// What is expected counts first, and a probe's hope at most as much as a tie.
    pub fn merit(&self) -> f64 {
        self.expected * self.hoped.min(self.expected.max(1.0) * (1.0 + TIE))
    }

    pub fn proposal(self, is_plain_tried: bool, can_share: bool) -> Proposal {
        let mut rungs: Vec<Candidate> = self.rungs.into_iter().map(|rung| rung.candidate).collect();
        let mut links = vec![self.plain.clone()];
        let is_parent = |rung: &&Candidate| {
            rungs
                .iter()
                .flat_map(|other| &other.origin)
                .any(|origin| origin.parent == rung.id)
        };
        links.extend(rungs.iter().filter(is_parent).cloned());
        // Where only a hope calls for the start, the rung that it rests on is the second.
        let best = rungs.remove(usize::from(self.expected <= 1.0 && rungs.len() > 1));
        if !can_share {
            return Proposal {
                members: vec![best],
                links,
            };
        }
        let (own, usual) = (best.variant(), self.plain.variant());
        rungs.extend(self.spares);
        // The launch has room for the probes above the best, and no more, since that comes out of the KV cache.
        rungs.retain(|other| {
            other.variant().tokens
                <= usual
                    .tokens
                    .max(own.tokens.map(|tokens| (2 * tokens).max(2048)))
        });
        let mut members: Vec<Candidate> = [best].into_iter().chain(rungs).collect();
        // The change is measured alone first, so that the results can say what it gave. Not so beside a lower cap, whose
        // gain is the memory that a larger one on the same start would take.
        if !is_plain_tried && own.seqs >= usual.seqs.min(own.tokens) {
            members.retain(|member| member.id != self.plain.id);
            members.insert(0, self.plain);
        }
        Proposal { members, links }
    }
}
