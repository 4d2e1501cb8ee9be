//! A finished run, judged again under another budget, as a run folder of its own.

use anyhow::Result;

use super::rejudged::Rejudged;
use crate::domain::{Entry, Purpose, Slo};
use crate::rate::Demand;
use crate::store::{FORMAT_VERSION, Folder, Header, Run, RunEvent};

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
        format_version: FORMAT_VERSION,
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
            ..run.demand(index)?
        });
    }
    let (derived, mut journal) = Run::create(out.clone(), header, run.created_at)?;
    for (index, demand) in demands.iter().enumerate() {
        derived.keep_traffic(index, &demand.traffic)?;
    }
    let quick = Folder {
        durable: false,
        ..out.clone()
    };
    for (index, candidate) in run
        .sweep()
        .candidates
        .iter()
        .enumerate()
        .filter(|(index, _)| run.states[*index].entries > 0)
    {
        let mut judged = Rejudged::of(
            run,
            index,
            (&demands, &run.sweep().search),
            Purpose::Confirm,
        )?;
        let conclusions = judged
            .workloads
            .into_iter()
            .flat_map(|workload| workload.events);
        judged.entries.extend(conclusions.map(|event| Entry {
            at: run.updated_at,
            event,
        }));
        quick.take_over(&candidate.id, (&run.folder, &candidate.id), &judged.entries)?;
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
