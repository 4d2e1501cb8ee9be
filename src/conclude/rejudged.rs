//! One candidate's journal under a budget that it was not measured for.

use anyhow::Result;

use super::requirement::standings;
use crate::domain::{Basis, CandidateState, Entry, Estimate, Event, Purpose, Task, TrialPlan};
use crate::rate::{CandidateSearch, Context, Demand, Settings, reconsider};
use crate::share::without_graph_gain;
use crate::space::background;
use crate::stats::summarize;
use crate::store::Run;

pub struct Conclusion {
    pub workload: usize,
    pub estimate: Option<Estimate>,
    /// Whether there is no performance model to stand in for the trials that a search would still run.
    pub lacks_trials: bool,
    pub events: Vec<Event>,
}

pub struct Rejudged {
    /// Without any conclusion.
    pub entries: Vec<Entry<Event>>,
    pub workloads: Vec<Conclusion>,
}

/// For judging a candidate's trials once more. `state` gives its limits.
pub fn context_of(
    run: &Run,
    (index, workload): (usize, usize),
    state: &CandidateState,
    demand: Demand,
    settings: &Settings,
) -> Context {
    Context {
        settings: settings.clone(),
        demand,
        task: Task {
            workload,
            prior: run.states[index]
                .finding(workload)
                .and_then(|finding| finding.fit.clone()),
            background: background(&run.sweep().candidates, &run.states, index, workload),
            ..Task::default()
        },
        limits: state.info().and_then(|info| info.limits()),
        startup_s: 0.0,
        time_left_s: 0.0,
    }
}

impl Rejudged {
    /// Its confirmations count as trials of the purpose `confirmations`.
    pub fn of(
        run: &Run,
        index: usize,
        (demands, settings): (&[Demand], &Settings),
        confirmations: Purpose,
    ) -> Result<Rejudged> {
        let (candidate, old) = (&run.sweep().candidates[index], &run.states[index]);
        let (mut entries, mut state) = (Vec::new(), CandidateState::default());
        let mut is_past_screening = false;
        for mut entry in run.folder.tail(&candidate.id).read()? {
            // A dedicated server that came to no finding would set the screening's trials aside.
            is_past_screening |= old.found_on(0).is_some()
                && matches!(entry.event, Event::Starting { launch: None, .. });
            match &mut entry.event {
                Event::Outdated => is_past_screening = false,
                Event::Scored { .. }
                | Event::SetAside { .. }
                | Event::Reinstated
                | Event::Carried { .. } => {}
                _ if is_past_screening => continue,
                Event::Found { .. } | Event::Corrected { .. } | Event::Confirmed { .. } => continue,
                Event::Trial { trial } => {
                    let measurement = run.folder.load_run(&candidate.id, trial)?.measurement;
                    let purpose = if trial.plan.purpose == Purpose::Confirm {
                        confirmations
                    } else {
                        trial.plan.purpose
                    };
                    **trial = summarize(
                        trial.number,
                        TrialPlan {
                            purpose,
                            ..trial.plan
                        },
                        &measurement,
                        &demands[trial.plan.workload].slo,
                    );
                }
                _ => {}
            }
            state.apply(entry.clone());
            entries.push(entry);
        }
        let mut workloads = Vec::new();
        for (workload, demand) in demands.iter().enumerate() {
            let Some(earlier) = old.finding(workload) else {
                continue;
            };
            let context = context_of(run, (index, workload), &state, demand.clone(), settings);
            let own = run.folder.load_runs(&candidate.id, &state, workload)?;
            let (mut finding, confirmed) = reconsider(&context, &own, earlier);
            let screening = old.found_on(workload).and(old.screening(workload));
            if let Some(screening) = screening {
                finding = without_graph_gain(finding, &context, candidate, screening.launch);
            }
            let estimate = finding
                .ranked()
                .map(|estimate| estimate.scaled(screening.map_or(1.0, |it| it.correction)));
            let lacks_trials = estimate
                .as_ref()
                .is_none_or(|estimate| estimate.basis != Basis::Calibrated)
                && CandidateSearch::new(
                    Context {
                        time_left_s: f64::MAX,
                        ..context
                    },
                    own,
                    None,
                )
                .lacks_trials();
            let events = [
                Some(Event::Found {
                    workload,
                    finding: Box::new(finding),
                }),
                screening.map(|screening| Event::Corrected {
                    workload,
                    factor: screening.correction,
                }),
                confirmed.map(|rate| Event::Confirmed {
                    workload,
                    rate,
                    had_won: standings(run, workload).first() == Some(&index),
                }),
            ];
            workloads.push(Conclusion {
                workload,
                estimate,
                lacks_trials,
                events: events.into_iter().flatten().collect(),
            });
        }
        Ok(Rejudged { entries, workloads })
    }
}
