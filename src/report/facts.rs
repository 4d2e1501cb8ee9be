//! What is said about a workload's winner, in the terminal, in Markdown and on the page.

use super::subject::Report;
use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::conclude::Sizing;
use crate::conclude::Step;
use crate::conclude::{Untried, tie_rule};
use crate::domain::{Basis, Bottleneck, Estimate, Status, text};
use crate::engine::Knob;
use crate::policy::auto::untried;
use crate::rate::TIE;

/// A label and a sentence.
pub type Fact = (&'static str, String);

impl Ranking<'_> {
    pub fn not_tried(&self) -> &[Untried] {
        self.untried
            .get_or_init(|| self.winner().and_then(untried).unwrap_or_default())
    }

    pub fn about_untried(&self) -> impl Iterator<Item = Fact> {
        self.not_tried().iter().map(|it| {
            (
                "Not tried",
                format!(
                    "{} could add {}% to {}%; {}",
                    it.what, it.gain_pct_low, it.gain_pct_high, it.how
                ),
            )
        })
    }

    fn nothing_gained(&self) -> String {
        let mut others = self.rows.iter().filter(|row| !row.candidate.baseline);
        let comparison = if !self.not_tried().is_empty() {
            " of those that were tried".to_owned()
        } else if others.any(|row| row.state.starts > 0) {
            format!(", and already within {}% of the best found", 100.0 * TIE)
        } else {
            String::new()
        };
        format!("none: the baseline is the winner{comparison}")
    }

    pub fn about_answers(&self, winner: &Row) -> Vec<Fact> {
        if !winner.candidate.is_lossy() {
            return Vec::new();
        }
        let lossless = self.best_lossless().and_then(|row| {
            let (own, best) = (row.rate_per_gpu()?, winner.rate_per_gpu()?);
            let confirmed = match row.state.confirmed(self.index) {
                Some(rate) => format!("confirmed at {} req/s per replica", text::figure(rate)),
                None => "not confirmed, because no server start or no time was left".to_owned(),
            };
            Some(format!(
                "{}, with {} req/s per GPU, {:.0}% of the winner's; {confirmed}",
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
                    "Recommended: {} req/s {}{}, with {id}",
                    text::figure(rate),
                    self.unit(winner),
                    users.unwrap_or_default()
                ),
                None => format!("Best, but not confirmed by a long trial: {id}"),
            }
    }

    /// What someone deciding needs to know.
    pub fn facts(&self) -> Vec<Fact> {
        let Some(winner) = self.winner() else {
            return self.about_no_winner();
        };
        let changes = self
            .steps
            .iter()
            .skip(1)
            .map(|step| ("Change", step.sentence()));
        let mut facts: Vec<Fact> = self
            .capacity_fact()
            .into_iter()
            .chain(self.gain_fact())
            .chain(self.about_servers())
            .chain(changes)
            .collect();
        facts.extend(
            self.about_answers(winner)
                .into_iter()
                .chain(
                    self.lossless_command()
                        .map(|command| ("Lossless command", command)),
                )
                .chain(self.about_load(winner))
                .chain(self.tie_fact()),
        );
        facts.extend(self.sizing().into_iter().flat_map(Sizing::facts));
        facts.extend(self.about_untried());
        facts.extend(self.advice.iter().map(|advice| ("Next", advice.clone())));
        facts
    }

    pub fn about_no_winner(&self) -> Vec<Fact> {
        let Some(near) = &self.near_miss else {
            return Vec::from_iter(
                self.rows
                    .first()
                    .map(|row| ("Cause", format!("{}: {}", row.candidate.id, row.note))),
            );
        };
        vec![
            ("Closest", format!("{}: {}", near.candidate, near.miss)),
            ("It would meet", near.budget.clone()),
            ("To try that", near.command.clone()),
        ]
    }

    pub fn capacity_fact(&self) -> Option<Fact> {
        let winner = self.winner()?;
        let estimate: &Estimate = winner.estimate.as_ref()?;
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
        Some((
            "Capacity",
            format!(
                "{} req/s{interval}{gpus} ({basis})",
                text::figure(estimate.rate)
            ),
        ))
    }

    fn prediction_fact(&self) -> Option<Fact> {
        let (predicted, measured) = (self.predicted()?, self.winner()?.rate()?);
        let [value, low, high] = [predicted.value, predicted.low, predicted.high].map(text::figure);
        let place = if (predicted.low..=predicted.high).contains(&measured) {
            "within"
        } else {
            "outside"
        };
        Some((
            "Predicted",
            format!(
                "{value} req/s, 90% interval {low} to {high}, from the data sheet alone; the capacity is {place} that"
            ),
        ))
    }

    pub fn gain_fact(&self) -> Option<Fact> {
        let (winner, baseline) = (self.winner()?, self.baseline()?);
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
        Some(("Gain over baseline", gain))
    }

    /// What limits the winner, and what its traffic was like.
    pub fn about_load(&self, winner: &Row) -> Vec<Fact> {
        let mut facts = self.about_fleet(winner);
        facts.extend(self.prediction_fact());
        let spells = winner
            .estimate
            .as_ref()
            .and_then(|estimate| estimate.through_spells);
        if let Some(trial) = winner.confirmation(self.index)
            && spells.is_some_and(|rate| rate < (1.0 - TIE) * trial.plan.load.rate().unwrap_or(0.0))
        {
            let load = trial.plan.load;
            facts.push(("Margin", format!("it passed at {load}; the recommendation is lower, so that it also holds if the server runs at half speed for 0.5% of the time")));
        }
        let cause = winner
            .estimate
            .as_ref()
            .and_then(|estimate| estimate.limited_by)
            .map(|limit| match limit {
                Bottleneck::MaxNumSeqs => Knob::MaxSeqs.key(),
                Bottleneck::MaxNumBatchedTokens => Knob::MaxTokens.key(),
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
        facts
    }

    pub fn tie_fact(&self) -> Option<Fact> {
        let tied: Vec<&str> = self.rows[1..]
            .iter()
            .filter(|row| row.tied == Some(true))
            .map(|row| row.candidate.id.as_str())
            .collect();
        let names = match tied.len() {
            0 => return None,
            1..=3 => tied.join(", "),
            count => format!("{} and {} more", tied[..2].join(", "), count - 2),
        };
        let ahead = self.rows[1..]
            .iter()
            .filter_map(|row| Some((row, self.rule_against(row)?)));
        let highest = ahead.max_by(|a, b| {
            a.0.rate_per_gpu()
                .unwrap_or(0.0)
                .total_cmp(&b.0.rate_per_gpu().unwrap_or(0.0))
        });
        let rule = highest.map(|(row, rule)| {
            format!(
                ". The winner comes before {} because {rule}",
                row.candidate.id
            )
        });
        Some(("Tied with", names + &rule.unwrap_or_default()))
    }

    /// For a row whose rate is above the winner's.
    fn rule_against(&self, row: &Row) -> Option<&'static str> {
        let winner = self.winner()?;
        (row.rank > Some(1) && row.rate_per_gpu() > winner.rate_per_gpu()).then(|| {
            if row.fleet_gpus > winner.fleet_gpus {
                return "it needs fewer GPUs for the target rate";
            }
            tie_rule(
                (winner.candidate, winner.state),
                (row.candidate, row.state),
                self.index,
            )
        })
    }

    /// Why a row is not the winner.
    pub fn reason(&self, row: &Row) -> String {
        let behind = row
            .rank
            .filter(|rank| *rank > 1)
            .and_then(|_| Some(1.0 - row.rate_per_gpu()? / self.winner()?.rate_per_gpu()?));
        let standing = behind.map(|behind| match row.tied {
            _ if let Some((own, least)) = row.fleet_gpus.zip(self.rows[0].fleet_gpus)
                && own > least
                && behind < TIE =>
            {
                format!("it needs {own} GPUs for the target rate, and the winner {least}")
            }
            _ if let Some(rule) = self.rule_against(row) => {
                format!("tied with the winner, which comes first because {rule}")
            }
            _ if behind < TIE => "tied with the winner".to_owned(),
            Some(true) => format!(
                "{:.0}% below the winner, which is within the noise",
                100.0 * behind
            ),
            _ => format!("{:.0}% below the winner", 100.0 * behind),
        });
        let parts = standing
            .into_iter()
            .chain(
                row.found_on
                    .map(|_| "measured only on a shared server".to_owned()),
            )
            .chain([row.note.clone()]);
        parts
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// The answer in a paragraph, for someone who buys the GPUs.
    pub fn decision(&self) -> String {
        let budget = if self.workload.slo.limits.is_empty() {
            "with no latency budget".to_owned()
        } else {
            format!("within the latency budget ({})", self.workload.slo)
        };
        let Some(winner) = self.winner() else {
            let closest = self.near_miss.as_ref().map(|near| {
                format!(
                    " The closest set-up misses it by {}%, and would meet {}.",
                    text::significant(near.over_pct, 2),
                    near.budget
                )
            });
            return format!(
                "{}, so there is nothing to deploy yet.{}",
                self.headline(),
                closest.unwrap_or_default()
            );
        };
        let gpus = match winner.known_gpus {
            _ if winner
                .state
                .info()
                .is_some_and(|info| info.device.as_deref() == Some("cpu")) =>
            {
                "a CPU".to_owned()
            }
            Some(gpus) => text::count(gpus as usize, "GPU"),
            None => "this server".to_owned(),
        };
        let Some(rate) = winner.recommended else {
            return format!(
                "The best set-up on {gpus} has not passed a long trial {budget}, so do not size a fleet on it yet."
            );
        };
        let fleet = self.sizing().and_then(|sizing| sizing.decision(&budget));
        let what = if winner.replica_share() < 1.0 {
            "This fleet"
        } else {
            "One replica"
        };
        let has_fleet = fleet.is_some();
        let opening = fleet.unwrap_or_else(|| {
            format!(
                "{what} on {gpus} carries {} requests a second {budget}.",
                text::figure(rate)
            )
        });
        let today = match (self.baseline(), self.gain) {
            (None, _) => {
                "Today's set-up was not measured; add `baseline` to compare with it.".to_owned()
            }
            (Some(baseline), _) if baseline.rank == Some(1) => {
                "That is today's set-up, and nothing that was tried is clearly better.".to_owned()
            }
            (_, Some(gain)) if gain.share <= 0.0 => {
                "Each GPU carries no more than in today's set-up, but fewer are left idle."
                    .to_owned()
            }
            (_, Some(gain)) => format!(
                "Each GPU carries {:.0}% more than in today's set-up.",
                100.0 * gain.share
            ),
            (Some(baseline), None) if baseline.status == Status::OverBudget => {
                "Today's set-up misses that budget at any rate.".to_owned()
            }
            (Some(_), None) => "Today's set-up gave no rate to compare with.".to_owned(),
        };
        format!(
            "{opening} {today}{}",
            if has_fleet {
                ""
            } else {
                " Give `capacity.target-rate` for the GPUs and the cost of a fleet."
            }
        )
    }
}

impl Report<'_> {
    /// The sentence about all workloads together, where there are several.
    pub fn overall_line(&self) -> Option<String> {
        let line = self.overall().map_or(
            "No candidate meets the budget of every workload".to_owned(),
            |(row, share)| {
                let percent = text::figure(100.0 * share);
                let rate = |(ranking, row): (&Ranking, &Row)| match row.recommended {
                    Some(rate) => format!("{} req/s for {}", text::figure(rate), ranking.workload.name),
                    None => format!("none for {}", ranking.workload.name),
                };
                let rates: Vec<String> = self.deployed().into_iter().map(rate).collect();
                let fleet = self.fleet().and_then(|fleet| fleet.decision("of any one of them"));
                format!("Least bad across all workloads: {}, with at least {percent}% of each one's best rate per GPU. Confirmed: {}{}", row.candidate.id, rates.join(", "), fleet.map_or(String::new(), |fleet| format!(". {fleet}")))
            },
        );
        (self.rankings.len() > 1).then_some(line)
    }
}

impl Step {
    pub fn sentence(&self) -> String {
        let outcome = match (self.gain_pct, self.rate_per_gpu) {
            (Some(gain), _) => format!("{gain:+.0}%"),
            (None, Some(rate)) => format!("{} req/s per GPU, from none", text::figure(rate)),
            (None, None) => "still over the budget".to_owned(),
        };
        let why = if self.why.is_empty() {
            String::new()
        } else {
            format!(" ({})", self.why)
        };
        format!("{}: {outcome}{why}", self.change)
    }
}
