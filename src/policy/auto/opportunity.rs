//! One start's worth of changes: what it promises, and the candidates that go with it.

use super::line_search::{GridPoint, LineSearch, limit_optimism};
use crate::domain::Candidate;
use crate::rate::TIE;

/// The candidates for one start, in the order in which to begin. Some may have been added before.
pub struct Proposal {
    pub members: Vec<Candidate>,
    /// The members' ancestors, which need not be measured.
    pub links: Vec<Candidate>,
}

pub struct Opportunity {
    /// With the limits of its parent.
    pub plain: Candidate,
    /// Those of its variants that have not been tried, the best first.
    grid_points: Vec<GridPoint>,
    spares: Vec<Candidate>,
    /// The best rate expected, and the best that may be hoped for, over that needed to lead.
    expected: f64,
    optimistic: f64,
}

impl Opportunity {
    /// `None` if nothing in it can lead. `base` is the candidate that it changes.
    pub fn of(line_search: &LineSearch, plain: Candidate, base: &Candidate) -> Option<Opportunity> {
        let surrogate = &line_search.surrogate;

        let Some(rate) = surrogate
            .predict_hopefully(&plain)
            .filter(|_| line_search.seen.hopeless.is_none())
        else {
            // With nothing to predict from, the smallest step is the safest.
            let (speed, rate) = surrogate.optimism(&plain);
            let optimism = speed * rate;
            let expected = optimism * f64::from(base.gpus()) / f64::from(plain.gpus());
            let optimistic = if line_search.seen.hopeless.is_some() {
                f64::INFINITY
            } else {
                optimism
            };
            let grid_points = vec![GridPoint {
                candidate: plain.clone(),
                rate: 0.0,
            }];
            return (!surrogate.is_tried(&plain) && optimistic > 1.0 + TIE).then_some(
                Opportunity {
                    plain,
                    grid_points,
                    spares: Vec::new(),
                    expected,
                    optimistic,
                },
            );
        };
        let (mut grid_points, mut spares) = line_search.grid_points(GridPoint {
            candidate: plain.clone(),
            rate,
        });
        grid_points.retain(|grid_point| !surrogate.is_tried(&grid_point.candidate));
        spares.retain(|spare| !surrogate.is_tried(spare));
        // A simpler candidate that only ties is left for the end.
        let needed = |grid_point: &GridPoint| {
            surrogate
                .rate_to_lead(&grid_point.candidate)
                .max(surrogate.rate_to_lead(base) / (1.0 - TIE))
                .min(surrogate.rate_for_fewer_gpus(&grid_point.candidate))
        };
        let promise = |grid_point: &GridPoint| grid_point.rate / needed(grid_point);
        let optimistic = |grid_point: &GridPoint| {
            promise(grid_point) * limit_optimism(surrogate, &grid_point.candidate)
        };
        let (expected, most) = (
            promise(grid_points.first()?),
            grid_points.iter().map(optimistic).fold(0.0, f64::max),
        );
        grid_points[1..].sort_by(|a, b| optimistic(b).total_cmp(&optimistic(a)));
        (most > 1.0).then_some(Opportunity {
            plain,
            grid_points,
            expected,
            optimistic: most,
            spares,
        })
    }

    /// What is expected counts first, and a probe's optimism at most as much as a tie.
    pub fn merit(&self) -> f64 {
        self.expected * self.optimistic.min(self.expected.max(1.0) * (1.0 + TIE))
    }

    pub fn proposal(self, is_plain_tried: bool, can_share: bool) -> Proposal {
        let mut grid_points: Vec<Candidate> = self
            .grid_points
            .into_iter()
            .map(|grid_point| grid_point.candidate)
            .collect();
        let mut links = vec![self.plain.clone()];
        let is_parent = |grid_point: &&Candidate| {
            grid_points
                .iter()
                .flat_map(|other| &other.origin)
                .any(|origin| origin.parent == grid_point.id)
        };
        links.extend(grid_points.iter().filter(is_parent).cloned());
        // Where only optimism calls for the start, the grid point that it rests on is the second.
        let best = grid_points.remove(usize::from(self.expected <= 1.0 && grid_points.len() > 1));
        if !can_share {
            return Proposal {
                members: vec![best],
                links,
            };
        }
        let (own, usual) = (best.variant(), self.plain.variant());
        grid_points.extend(self.spares);
        // The launch has room for the probes above the best, and no more, since that comes out of the KV cache.
        grid_points.retain(|other| {
            other.variant().tokens
                <= usual
                    .tokens
                    .max(own.tokens.map(|tokens| (2 * tokens).max(2048)))
        });
        let mut members: Vec<Candidate> = [best].into_iter().chain(grid_points).collect();
        // The change can be measured alone too, so that the results can say what it gave. Not so beside a lower cap, whose
        // gain is the memory that a larger one on the same start would take.
        let is_member = members.iter().any(|member| member.id == self.plain.id);
        if !is_member && !is_plain_tried && own.seqs >= usual.seqs.min(own.tokens) {
            members.push(self.plain);
        }
        Proposal { members, links }
    }
}
