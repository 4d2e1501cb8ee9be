//! One sweep against the truth, and a table of many.

use std::time::Instant;

use servetune::stats::sample::quantile;
use servetune::store::Run;

use crate::support::cases::{Case, server_s, starts, winner};
use crate::support::{median, percent, setting};
use crate::truth;

/// The default is that of a sweep without a winner, which misses every target.
#[derive(Clone, Default)]
pub struct Score {
    /// The winner's rate over that candidate's true capacity.
    ratio: f64,
    covered: bool,
    half_width: f64,
    near_best: bool,
    /// The recommended rate over the true capacity.
    recommended: Option<f64>,
    pub server_s: f64,
    pub starts: f64,
    pub computing_s: f64,
}

impl Score {
    pub fn of(case: &Case, seed: u64, strategy: &str) -> Score {
        let began = Instant::now();
        let (run, _dir) = case.run(seed, &[&format!("search.strategy={strategy}")]);
        let mut score = Score {
            // This includes running the simulated GPU, so it overstates our own share.
            computing_s: began.elapsed().as_secs_f64(),
            server_s: server_s(&run),
            starts: starts(&run) as f64,
            ..Score::default()
        };
        if let Some((index, estimate)) = winner(&run) {
            let (low, high) = (
                estimate.low.unwrap_or(0.0),
                estimate.high.unwrap_or(f64::INFINITY),
            );
            let actual = truth::capacity(case, index);
            score.ratio = estimate.rate / actual;
            score.covered = (low..=high).contains(&actual);
            score.half_width = (high - low) / (2.0 * estimate.rate);
            score.near_best = truth::is_near_best(case, index);
            score.recommended = run.states[index].confirmed(0).map(|rate| rate / actual);
        }
        if setting("VERBOSE", 0) > 0 {
            eprint!("{}", score.account(case, &run));
        }
        score
    }

    fn account(&self, case: &Case, run: &Run) -> String {
        let mut text = format!(
            "{}: {:+.1}% ±{:.1}%, covered {}, near best {}, recommended {:.2}, {:.0} s, {} starts; {}; {}\n",
            case.name,
            100.0 * (self.ratio - 1.0),
            100.0 * self.half_width,
            self.covered,
            self.near_best,
            self.recommended.unwrap_or(0.0),
            self.server_s,
            self.starts,
            case.workload,
            case.slo
        );
        for (candidate, state) in run.sweep().candidates.iter().zip(&run.states) {
            let Some(finding) = state.finding(0) else {
                continue;
            };
            let trials: Vec<String> = state
                .trials
                .iter()
                .skip(1)
                .map(|trial| {
                    let judgement = &trial.judgement;
                    format!(
                        "{:.2}:{}:{:.2}",
                        judgement.arrival_rate,
                        judgement.judged,
                        judgement.budget_share.unwrap_or(0.0)
                    )
                })
                .collect();
            let estimate = finding.estimate.clone().unwrap_or_default();
            text += &format!(
                "  {:20} {} {:6} {:.2} ({:.2} to {:.2}) {:.0} s | {} | {}\n",
                candidate.id,
                if state.had_dedicated_server {
                    "own   "
                } else {
                    "shared"
                },
                finding.status.name(),
                estimate.rate,
                estimate.low.unwrap_or(0.0),
                estimate.high.unwrap_or(0.0),
                state.server_s,
                trials.join(" "),
                finding.notes.join("; ")
            );
            if let Some(fit) = &finding.fit
                && setting("VERBOSE", 0) > 1
            {
                text += &format!(
                    "      drift {}, {} stalls, {:.2?}, {:?}, {:.2e}\n",
                    fit.wander,
                    fit.background.stalls.lengths_s.len(),
                    fit.ratios,
                    fit.limits,
                    fit.cost.ungraphed
                );
            }
        }
        text
    }
}

/// Shares of runs are percentages.
pub struct Tally {
    pub median_error: f64,
    p90_error: f64,
    worst_error: f64,
    covered: f64,
    half_width: f64,
    near_best: f64,
    safe: f64,
    recommended: f64,
    pub starts: f64,
    most_starts: f64,
}

impl Tally {
    pub fn of(scores: &[Score]) -> Tally {
        let mut errors: Vec<f32> = scores
            .iter()
            .map(|score| (score.ratio - 1.0).abs() as f32)
            .collect();
        let [median_error, p90_error, worst_error] =
            [0.5, 0.9, 1.0].map(|share| quantile(&mut errors, share).unwrap());
        let share = |test: fn(&Score) -> bool| percent(scores.iter().map(test));
        Tally {
            median_error,
            p90_error,
            worst_error,
            covered: share(|score| score.covered),
            half_width: median(scores.iter().map(|score| score.half_width)),
            near_best: share(|score| score.near_best),
            safe: share(|score| score.recommended.is_some_and(|share| share <= 1.0)),
            recommended: median(scores.iter().map(|score| score.recommended.unwrap_or(0.0))),
            starts: median(scores.iter().map(|score| score.starts)),
            most_starts: scores.iter().map(|score| score.starts).fold(0.0, f64::max),
        }
    }

    /// The names of the targets that it misses.
    pub fn misses(&self, allowed_error: f64) -> Vec<&'static str> {
        let targets = [
            ("median error", self.median_error <= allowed_error),
            ("worst error", self.worst_error <= 0.15),
            ("interval holds", self.covered >= 85.0),
            (
                "half-width",
                self.half_width <= (1.5 * self.p90_error).max(0.04),
            ),
            ("97% of best", self.near_best >= 90.0),
            ("safe", self.safe >= 95.0),
            ("recommended / truth", self.recommended >= 0.85),
        ];
        targets
            .into_iter()
            .filter(|(_, met)| !met)
            .map(|(name, _)| name)
            .collect()
    }

    pub fn print_header() {
        println!(
            "| | Error: median | p90 | worst | Interval holds | Half-width | 97% of best | Safe \
                  | Recommended / truth | Starts: median, most | Server time |"
        );
        println!("|---|---|---|---|---|---|---|---|---|---|---|");
    }

    pub fn print(&self, name: &str, time: &str) {
        println!(
            "| {name} | {:.1}% | {:.1}% | {:.1}% | {:.0}% | {:.1}% | {:.0}% | {:.0}% | {:.2} | {}, {} | {time} |",
            100.0 * self.median_error,
            100.0 * self.p90_error,
            100.0 * self.worst_error,
            self.covered,
            100.0 * self.half_width,
            self.near_best,
            self.safe,
            self.recommended,
            self.starts,
            self.most_starts
        );
    }
}
