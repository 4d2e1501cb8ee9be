//! One run against another, in words.

use indexmap::IndexSet;

use super::prose::{figure, plain_table};
use crate::conclude::gate::{Comparison, EqualLoad};
use crate::domain::{Status, text};

impl Comparison {
    /// What became slower, the latencies at equal load, and the set-up.
    pub fn reasons(&self) -> Vec<String> {
        let causes = self
            .causes
            .iter()
            .map(|cause| format!("Cause: {}", cause.text));
        let loads = self.at_equal_load.iter().map(|(name, it)| {
            if self.verdicts.len() > 1 {
                format!("{name}: {it}")
            } else {
                it.to_string()
            }
        });
        let listed =
            |names: &IndexSet<String>, joint| names.iter().cloned().collect::<Vec<_>>().join(joint);
        let set_up = if self.set_up_differences.is_empty() {
            format!(
                "The set-up is the same in what both runs tell: {}",
                listed(&self.compared, ", ")
            )
        } else {
            format!(
                "The set-up differs: {}",
                listed(&self.set_up_differences, "; ")
            )
        };
        causes.chain(loads).chain([set_up]).collect()
    }
}

impl std::fmt::Display for Comparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let side = |rate: Option<f64>, status: Option<Status>| {
            if rate.is_some() {
                figure(rate)
            } else {
                status.map_or("absent", Status::name).to_owned()
            }
        };
        let started = self
            .candidates
            .iter()
            .filter(|it| [it.old_status, it.new_status] != [Some(Status::Skipped); 2]);
        let rows = started.map(|it| {
            vec![
                text::excerpt(&it.workload, 40),
                format!(
                    "{}{}",
                    it.candidate,
                    if it.old_winner { " (old winner)" } else { "" }
                ),
                side(it.old_max_rate, it.old_status),
                side(it.new_max_rate, it.new_status),
                it.change
                    .map(|change| change.to_string())
                    .unwrap_or_default(),
            ]
        });
        writeln!(
            f,
            "{}\n",
            plain_table(
                &[
                    "workload",
                    "candidate",
                    "old req/s",
                    "new req/s",
                    "change (90% interval)"
                ],
                rows
            )
        )?;
        writeln!(f, "{}", self.reasons().join("\n"))?;
        let verdicts: Vec<String> = self
            .verdicts
            .iter()
            .map(|verdict| text::excerpt(verdict, 600))
            .collect();
        write!(
            f,
            "{}{}",
            if self.simulated {
                "SIMULATED: not measured on a GPU\n"
            } else {
                ""
            },
            verdicts.join("\n")
        )
    }
}

impl std::fmt::Display for EqualLoad {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let both = |ms: [f64; 2]| ms.map(|ms| text::duration(ms / 1e3)).join(" -> ");
        write!(
            f,
            "At {} req/s, by the fitted models: median TTFT {}",
            text::figure(self.rate),
            both(self.ttft_ms)
        )?;
        self.tpot_ms
            .map_or(Ok(()), |ms| write!(f, ", TPOT {}", both(ms)))
    }
}
