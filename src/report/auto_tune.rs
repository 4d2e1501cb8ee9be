//! `result.txt`, as vLLM's `auto_tune.sh` writes it.

use crate::conclude::Row;
use crate::domain::{Load, Purpose, Status, Trial, text};
use crate::engine::Knob;
use crate::report::subject::Report;

/// The trial that a line's figures come from, and the rate that stands for it. The winner's is its confirmation.
fn stated<'a>(row: &Row<'a>) -> Option<(String, &'a Trial)> {
    let mut searched = row
        .state
        .trials_of(0)
        .filter(|trial| trial.plan.purpose != Purpose::Confirm && trial.judgement.within_budget());
    if let Some(flat_out) = searched.rfind(|trial| matches!(trial.plan.load, Load::Saturate(_))) {
        return Some(("inf".to_owned(), flat_out));
    }
    Some((text::figure(row.rate()?), row.trial?))
}

/// `resume` and `report` keep the file up to date too.
pub fn is_its_run(run: &crate::store::Run) -> bool {
    run.header
        .command
        .split(' ')
        .skip(1)
        .find(|word| *word != "--json")
        == Some("auto-tune")
}

pub fn result_text(report: &Report) -> String {
    let (run, ranking) = (report.run, &report.rankings[0]);
    let budget = ranking
        .workload
        .slo
        .limits
        .first()
        .map_or(0.0, |limit| limit.max_ms);
    let limit = |row: &Row, flag: &str| row.candidate.number(flag).unwrap_or(0);
    // A released vLLM has no checkout to ask, but a development build names its commit after `+g`.
    let version = report.seen(|info| &info.version).unwrap_or_default();
    let mut lines = vec![format!(
        "hash:{}",
        version
            .split_once("+g")
            .map_or(&*version, |(_, commit)| commit
                .split('.')
                .next()
                .unwrap_or(commit))
    )];
    for row in run
        .sweep()
        .candidates
        .iter()
        .filter_map(|candidate| ranking.row(&candidate.id))
    {
        let pair = format!(
            "max_num_seqs: {}, max_num_batched_tokens: {}",
            limit(row, Knob::MaxSeqs.key()),
            limit(row, Knob::MaxTokens.key())
        );
        lines.push(match stated(row) {
            Some((rate, trial)) if row.status == Status::Ok => {
                let metric = |name: &str| trial.metrics.get(name).copied();
                let (e2el, throughput) = (
                    metric("p99_e2el_ms").unwrap_or(0.0),
                    row.rate().unwrap_or(0.0),
                );
                let good_share = metric("request_goodput")
                    .zip(metric("request_throughput"))
                    .map_or(1.0, |(good, all)| good / all);
                format!(
                    "{pair}, request_rate: {rate}, e2el: {e2el:.2}, throughput: \
                     {throughput:.2}, goodput: {:.2}",
                    good_share * throughput
                )
            }
            _ if row.status == Status::OverBudget => {
                format!("{pair} does not meet latency requirement {budget}")
            }
            _ => format!(
                "{pair} was not measured ({}): {}",
                row.status.name(),
                text::excerpt(&row.note, 300)
            ),
        });
    }
    let (seqs, tokens, throughput) = ranking.winner().map_or((0, 0, "0".to_owned()), |row| {
        (
            limit(row, Knob::MaxSeqs.key()),
            limit(row, Knob::MaxTokens.key()),
            format!("{:.2}", row.rate().unwrap_or(0.0)),
        )
    });
    let profile = run.folder.path.join("profile");
    lines.push(format!(
        "best_max_num_seqs: {seqs}, best_num_batched_tokens: {tokens}, best_throughput: \
         {throughput}, profile saved in: {}",
        profile.display()
    ));
    lines.join("\n") + "\n"
}
