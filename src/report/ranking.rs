//! One workload's rows in order, and what is said about its winner.

use super::best::deployed_flags;
use super::changes::{Step, steps};
use super::row::Row;
use super::sizing::Sizing;
use crate::config::NamedWorkload;
use crate::domain::{Basis, Bottleneck, Status, text};
use crate::estimate::Change;
use crate::rate::TIE;
use crate::space::{edges, ranking, tied};
use crate::store::Run;
use crate::vllm::{command_line, flags};

pub struct Ranking<'a> {
    pub index: usize,
    pub workload: &'a NamedWorkload,
    pub rows: Vec<Row<'a>>,
    pub gain: Option<Change>,
    pub steps: Vec<Step>,
    pub sizing: Option<Sizing>,
    /// Values worth adding to the sweep.
    pub advice: Vec<String>,
}

impl<'a> Ranking<'a> {
    pub fn new(run: &'a Run, index: usize) -> Ranking<'a> {
        let (sweep, order) = (
            run.sweep(),
            ranking(&run.sweep().candidates, &run.states, index),
        );
        let mut rows: Vec<Row> = (0..run.states.len())
            .map(|candidate| Row::new(run, candidate, index))
            .collect();
        let mut advice = Vec::new();
        if let Some((&winner, best)) = order
            .first()
            .and_then(|winner| Some((winner, rows[*winner].estimate.clone()?)))
        {
            for (place, row) in order.iter().enumerate() {
                let (row, best) = (&mut rows[*row], (&best, sweep.candidates[winner].gpus()));
                row.rank = Some(place + 1);
                row.tied = row
                    .estimate
                    .as_ref()
                    .map(|estimate| tied(best, (estimate, row.candidate.gpus())));
            }
            rows[winner].recommended = run.states[winner].confirmed(index);
            // Where the next value inwards does as well, going further out is unlikely to help.
            let binds = |key: &str| {
                best.limited_by
                    .is_some_and(|limit| limit.name() == key.replace('-', "_"))
            };
            let promising = edges(&sweep.candidates, winner)
                .into_iter()
                .filter(|_| sweep.auto.is_none())
                .filter(|edge| {
                    let inner = &rows[edge.inner];
                    let beaten = inner.tied == Some(false)
                        || matches!(inner.status, Status::Pruned | Status::OverBudget);
                    beaten || (binds(&edge.key) && edge.beyond[0] > edge.value)
                });
            advice.extend(promising.map(|edge| {
                let [near, far] = edge.beyond;
                format!(
                    "the winner's {} {} is on the edge of the sweep; add {near} and {far}",
                    edge.key, edge.value
                )
            }));
        }
        // What `auto` only considered is no result.
        rows.retain(|row| row.candidate.origin.is_none() || row.state.entries > 0);
        let baseline = rows
            .iter()
            .find(|row| row.candidate.baseline)
            .and_then(Row::rate_per_gpu);
        for row in rows.iter_mut().filter(|row| row.state.starts > 0) {
            row.gain_over_baseline = row
                .rate_per_gpu()
                .zip(baseline)
                .map(|(own, usual)| 100.0 * (own / usual - 1.0));
        }
        rows.sort_by(|a, b| {
            let rate = |row: &Row| row.rate_per_gpu().unwrap_or(0.0);
            (a.status, a.rank)
                .cmp(&(b.status, b.rank))
                .then(rate(b).total_cmp(&rate(a)))
        });
        let mut ranking = Ranking {
            index,
            workload: &sweep.workloads[index],
            rows,
            gain: None,
            steps: order
                .first()
                .map_or(Vec::new(), |winner| steps(run, *winner, index)),
            sizing: None,
            advice,
        };
        ranking.gain = ranking.gain_over_baseline();
        ranking.sizing = ranking
            .winner()
            .and_then(|winner| Sizing::of(winner, sweep.capacity.as_ref()));
        ranking
    }

    pub fn winner(&self) -> Option<&Row<'a>> {
        self.rows.first().filter(|row| row.rank.is_some())
    }

    pub fn row(&self, id: &str) -> Option<&Row<'a>> {
        self.rows.iter().find(|row| row.candidate.id == id)
    }

    fn baseline(&self) -> Option<&Row<'a>> {
        self.rows.iter().find(|row| row.candidate.baseline)
    }

    fn gain_over_baseline(&self) -> Option<Change> {
        let (winner, baseline) = (
            self.winner()?,
            self.baseline().filter(|row| row.rank.is_some())?,
        );
        let error = winner
            .estimate
            .as_ref()?
            .own_error
            .hypot(baseline.estimate.as_ref()?.own_error);
        Some(Change::new(
            winner.rate_per_gpu()? / baseline.rate_per_gpu()?,
            if baseline.rank == Some(1) { 0.0 } else { error },
        ))
    }

    /// The best that cannot change the answers, where the winner can.
    pub fn best_lossless(&self) -> Option<&Row<'a>> {
        self.winner().filter(|winner| winner.candidate.is_lossy())?;
        self.rows
            .iter()
            .find(|row| row.rank.is_some() && !row.candidate.is_lossy())
    }

    fn nothing_gained(&self) -> String {
        let mut others = self.rows.iter().filter(|row| !row.candidate.baseline);
        let comparison = if others.any(|row| row.state.starts > 0) {
            format!(", and already within {}% of the best found", 100.0 * TIE)
        } else {
            String::new()
        };
        format!("none: the baseline is the winner{comparison}")
    }

    fn about_answers(&self, winner: &Row) -> Vec<(&'static str, String)> {
        if !winner.candidate.is_lossy() {
            return Vec::new();
        }
        let lossless = self.best_lossless().and_then(|row| {
            let (own, best) = (row.rate_per_gpu()?, winner.rate_per_gpu()?);
            let words = command_line::words(&deployed_flags(row));
            let flags = if words.is_empty() {
                "no flags".to_owned()
            } else {
                text::shell_line(words.iter().map(String::as_str))
            };
            Some(format!(
                "{}, with {} req/s per GPU, {:.0}% of the winner's: {flags}",
                row.candidate.id,
                text::figure(own),
                100.0 * own / best
            ))
        });
        let mut facts = vec![(
            "Best lossless",
            lossless.unwrap_or("none that was measured meets the budget".to_owned()),
        )];
        let scores = winner
            .state
            .scored
            .flatten()
            .zip(self.baseline().and_then(|row| row.state.scored.flatten()));
        facts.extend(
            scores
                .map(|(own, usual)| ("Quality", format!("{own}, against the baseline's {usual}"))),
        );
        facts
    }

    /// The traffic and the budget.
    pub fn conditions(&self) -> String {
        format!("{}; {}", self.workload.spec, self.workload.slo)
    }

    pub fn headline(&self) -> String {
        let Some(winner) = self.winner() else {
            let over = self.rows.iter().any(|row| row.status == Status::OverBudget);
            return if over {
                "No candidate meets the budget"
            } else {
                "No candidate could be measured"
            }
            .to_owned();
        };
        let (id, users) = (
            &winner.candidate.id,
            winner.estimate.as_ref().and_then(|estimate| estimate.users),
        );
        let tokens = if self.workload.slo.limits.is_empty() {
            winner.tokens_per_gpu()
        } else {
            None
        };
        let lead = tokens.map(|tokens| {
            format!(
                "{} output tokens/s per GPU at full load. ",
                text::figure(tokens)
            )
        });
        let users =
            users.map(|users| format!(", or {}", text::count(users as usize, "simultaneous user")));
        lead.unwrap_or_default()
            + &match winner.recommended {
                Some(rate) => format!(
                    "Recommended: {} req/s per replica{}, with {id}",
                    text::figure(rate),
                    users.unwrap_or_default()
                ),
                None => format!("Best, but not confirmed by a long trial: {id}"),
            }
    }

    /// What someone deciding needs to know, by label.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let Some((winner, estimate)) = self
            .winner()
            .and_then(|row| Some((row, row.estimate.as_ref()?)))
        else {
            return self
                .rows
                .iter()
                .take(1)
                .map(|row| ("Cause", format!("{}: {}", row.candidate.id, row.note)))
                .collect();
        };
        let interval = match (estimate.low, estimate.high) {
            (Some(low), Some(high)) => format!(
                ", 90% interval {} to {}",
                text::figure(low),
                text::figure(high)
            ),
            (Some(_), None) => " or more".to_owned(),
            _ => String::new(),
        };
        let basis = if estimate.basis == Basis::Calibrated {
            "a model fitted to its own trials"
        } else {
            "measured"
        };
        let gpus = if winner.gpus() > 1.0 {
            format!(", on {} GPUs", winner.gpus())
        } else {
            String::new()
        };
        let mut facts = vec![(
            "Capacity",
            format!(
                "{} req/s{interval}{gpus} ({basis})",
                text::figure(estimate.rate)
            ),
        )];
        facts.extend(self.baseline().map(|baseline| {
            let gain = match (self.gain, baseline.rate()) {
                _ if baseline.rank == Some(1) => self.nothing_gained(),
                (Some(gain), Some(rate)) => {
                    let gpus = text::count(baseline.gpus() as usize, "GPU");
                    let size = (baseline.gpus() != winner.gpus()).then(|| format!(" on {gpus}"));
                    format!(
                        "{gain} per GPU; the baseline carries {} req/s{}",
                        text::figure(rate),
                        size.unwrap_or_default()
                    )
                }
                _ => format!(
                    "unknown: the baseline is {} ({})",
                    baseline.status.name(),
                    baseline.note
                ),
            };
            ("Gain over baseline", gain)
        }));
        facts.extend(
            self.steps
                .iter()
                .skip(1)
                .map(|step| ("Change", step.sentence())),
        );
        facts.extend(self.about_answers(winner));
        let cause = estimate.limited_by.map(|limit| match limit {
            Bottleneck::MaxNumSeqs => flags::MAX_SEQS,
            Bottleneck::MaxNumBatchedTokens => flags::MAX_TOKENS,
            Bottleneck::KvCache => "the KV cache",
            Bottleneck::Compute => "compute",
            Bottleneck::Client => "the load generator, not the server",
        });
        let limits: Vec<&str> = cause
            .into_iter()
            .chain([winner.note.as_str()])
            .filter(|part| !part.is_empty())
            .collect();
        facts.extend((!limits.is_empty()).then(|| ("Limited by", limits.join("; "))));
        facts.extend(
            super::classes::sentences(self, winner)
                .into_iter()
                .map(|sentence| ("Class", sentence)),
        );
        facts.extend(winner.conversations().map(|count| {
            (
                "Conversations",
                format!(
                    "about {} are live at that rate",
                    text::figure(text::significant(count, 2))
                ),
            )
        }));
        let asked = self.workload.spec.asked_hit_pct();
        if let Some(hits) = winner
            .metric("cache_hit_pct")
            .filter(|hits| asked > 0.0 || *hits >= 1.0)
        {
            let asked = if asked > 0.0 {
                format!(", {}% asked for", text::figure(asked))
            } else {
                String::new()
            };
            facts.push((
                "Cache hits",
                format!("{}% measured{asked}", text::figure(hits)),
            ));
        }
        let tied: Vec<&str> = self.rows[1..]
            .iter()
            .filter(|row| row.tied == Some(true))
            .map(|row| row.candidate.id.as_str())
            .collect();
        match tied.len() {
            0 => {}
            1..=3 => facts.push(("Tied with", tied.join(", "))),
            count => facts.push((
                "Tied with",
                format!("{} and {} more", tied[..2].join(", "), count - 2),
            )),
        }
        facts.extend(self.sizing.iter().flat_map(Sizing::facts));
        facts.extend(self.advice.iter().map(|advice| ("Next", advice.clone())));
        facts
    }
}
