//! `summary.json` files, which `vllm bench sweep plot` draws.

use serde_json::Value;

use super::tables::request_rate;
use crate::domain::{Purpose, Trial};
use crate::report::cells::Cells;
use crate::report::cells::swept_cells;
use crate::store::Run;

/// One file for each candidate that has figures.
pub fn files(run: &Run) -> Vec<(String, Option<String>)> {
    let (sweep, keys) = (run.sweep(), run.sweep().swept_keys());
    let mut files = Vec::new();
    for (candidate, state) in sweep.candidates.iter().zip(&run.states) {
        let result = |(run_number, trial): (usize, &Trial)| {
            let own = [
                ("candidate", candidate.id.as_str().into()),
                (
                    "workload",
                    sweep
                        .workloads
                        .get(trial.plan.workload)
                        .map(|workload| workload.name.as_str())
                        .into(),
                ),
                ("model_id", candidate.model.as_str().into()),
                ("run_number", run_number.into()),
                (
                    "request_rate",
                    Some(request_rate(trial))
                        .filter(|rate| !rate.is_null())
                        .unwrap_or("inf".into()),
                ),
                ("max_concurrency", trial.plan.load.in_flight().into()),
                (
                    "num_prompts",
                    (trial.completed + trial.failed + trial.cancelled).into(),
                ),
                ("duration", trial.duration_s.into()),
                ("completed", trial.completed.into()),
                ("failed", trial.failed.into()),
            ];
            let metrics = trial
                .metrics
                .iter()
                .map(|(name, value)| (name.clone(), Value::from(*value)));
            own.map(|(name, value)| (name.to_owned(), value))
                .into_iter()
                .chain(swept_cells(&keys, candidate))
                .chain(metrics)
                .collect()
        };
        let loaded = state.trials[state.superseded..]
            .iter()
            .filter(|trial| trial.plan.purpose != Purpose::Alone && trial.completed > 0);
        let results: Vec<Cells> = loaded.enumerate().map(result).collect();
        let text = (!results.is_empty()).then(|| format!("{:#}\n", serde_json::json!(results)));
        files.push((format!("candidates/{}/summary.json", candidate.id), text));
    }
    files
}
