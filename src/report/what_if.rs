//! A finished run, judged again under another budget, as a run folder of its own.

use anyhow::Result;

use crate::domain::{Entry, Event, Slo, Task};
use crate::rate::{Context, Demand, reconsider};
use crate::share::without_graph_gain;
use crate::space::background;
use crate::stats::summarize;
use crate::store::{CandidateJournal, Folder, Header, Run, RunEvent};

/// `budgets` has one for each workload.
pub fn what_if(run: &Run, budgets: Vec<Slo>, out: Folder) -> Result<Run> {
    let searched: Vec<String> = run
        .sweep()
        .workloads
        .iter()
        .map(|workload| workload.slo.to_string())
        .collect();
    let derived_from = run
        .header
        .derived_from
        .clone()
        .or(Some(searched.join("; ")));
    let mut header = Header {
        derived_from,
        marks_latest: false,
        reference: None,
        ..run.header.clone()
    };
    header
        .sweep
        .workloads
        .iter_mut()
        .zip(&budgets)
        .for_each(|(workload, slo)| workload.slo = slo.clone());
    let mut demands = Vec::new();
    for (index, slo) in budgets.into_iter().enumerate() {
        demands.push(Demand {
            slo,
            traffic: run.traffic(index)?.into(),
        });
    }
    let (derived, mut journal) = Run::create(out.clone(), header, run.created_at)?;
    for (index, demand) in demands.iter().enumerate() {
        derived.keep_traffic(index, &demand.traffic)?;
    }
    for (index, candidate) in run
        .sweep()
        .candidates
        .iter()
        .enumerate()
        .filter(|(index, _)| run.states[*index].entries > 0)
    {
        let (id, mut copy) = (
            &candidate.id,
            CandidateJournal::open(
                &Folder {
                    durable: false,
                    ..out.clone()
                },
                &candidate.id,
            )?,
        );

        let is_screened = run.states[index].found_on(0).is_some();
        let mut is_past_screening = false;
        for mut entry in run.folder.tail(id).read()? {
            // An own start that came to no finding would set the screening's trials aside.
            is_past_screening |=
                is_screened && matches!(entry.event, Event::Starting { launch: None, .. });
            match &mut entry.event {
                Event::Scored { .. } | Event::SetAside { .. } | Event::Reinstated => {}
                _ if is_past_screening => continue,
                Event::Found { .. } | Event::Corrected { .. } | Event::Confirmed { .. } => continue,
                Event::Trial { trial } => {
                    let measurement = run.folder.load_run(id, trial)?.measurement;
                    **trial = summarize(
                        trial.number,
                        trial.plan,
                        &measurement,
                        &demands[trial.plan.workload].slo,
                    );
                    out.copy_measurement(&run.folder, id, trial.number)?;
                }
                _ => {}
            }
            copy.append(entry)?;
        }
        for (workload, demand) in demands.iter().enumerate() {
            let Some(earlier) = run.states[index].finding(workload) else {
                continue;
            };

            let context = Context {
                settings: run.sweep().search.clone(),
                demand: demand.clone(),
                task: Task {
                    workload,
                    prior: earlier.fit.clone(),
                    background: background(&run.sweep().candidates, &run.states, index, workload),
                    ..Task::default()
                },
                limits: copy.state.info().and_then(|info| info.limits()),
                startup_s: 0.0,
                time_left_s: 0.0,
            };
            let own = run.folder.load_runs(id, &copy.state, workload)?;
            let (mut finding, confirmed) = reconsider(&context, &own, earlier);
            let screening = run.states[index]
                .found_on(workload)
                .and(run.states[index].screening(workload));
            if let Some(screening) = screening {
                finding = without_graph_gain(finding, &context, candidate, screening.launch);
            }
            let events = [
                Some(Event::Found {
                    workload,
                    finding: Box::new(finding),
                }),
                screening.map(|screening| Event::Corrected {
                    workload,
                    factor: screening.correction,
                }),
                confirmed.map(|rate| Event::Confirmed { workload, rate }),
            ];
            events.into_iter().flatten().try_for_each(|event| {
                copy.append(Entry {
                    at: run.updated_at,
                    event,
                })
            })?;
        }
    }
    let warnings = run
        .warnings
        .iter()
        .map(|text| RunEvent::Warning { text: text.clone() });
    for event in warnings.chain(run.ending.clone().map(|ending| RunEvent::Ended { ending })) {
        journal.append(&Entry {
            at: run.created_at + run.wall_s,
            event,
        })?;
    }
    Run::read(out)
}
