//! What a reader must know before trusting a run's numbers.

use indexmap::IndexMap;

use super::ranking::Ranking;
use super::summary::Summary;
use crate::domain::Candidate;
use crate::domain::{Ending, Status, text};

impl Summary<'_> {
    pub fn warnings(&self) -> Vec<String> {
        let run = self.run;
        let mut warnings: Vec<String> = Vec::new();
        warnings.extend(match &run.ending {
            Some(Ending::Complete) => None,
            Some(Ending::TimeLimit) => Some(
                "the time limit came first, so the ranking covers only what was measured"
                    .to_owned(),
            ),
            Some(Ending::Abandoned(reason) | Ending::Refused(reason)) => {
                Some(format!("the run stopped early: {reason}"))
            }
            Some(Ending::Signal(_)) | None => Some(
                "the run is not finished, so the ranking covers only what was measured".to_owned(),
            ),
        });
        warnings.extend(run.header.derived_from.iter().map(|budget| {
            format!("a what-if: the trials were run for {budget}, and none was run for this budget")
        }));
        if run.header.extends.is_some() && run.starts() == 0 && run.ending == Some(Ending::Complete)
        {
            warnings.push("nothing was missing, so no server was started, and vLLM and the machine were not checked".to_owned());
        }
        if let Some(models) = self
            .seen(|info| &info.gpu_model)
            .filter(|models| models.contains(", "))
        {
            warnings.push(format!(
                "candidates ran on different GPU models ({models}), so their ranks cannot be \
             compared; see the column gpu_model, and constrain the nodes"
            ));
        }
        let deployed = self
            .rankings
            .iter()
            .filter_map(Ranking::winner)
            .chain(self.overall().map(|(row, _)| row));
        for row in deployed.filter(|row| row.found_on.is_some() || row.awaits_score) {
            let lack = if row.found_on.is_some() {
                "was measured only on a shared server"
            } else {
                "has no quality score"
            };
            let cure = if run.header.derived_from.is_some() {
                "a run with this budget"
            } else {
                "`servetune resume`"
            };
            warnings.push(format!(
                "{} {lack}, so it has no best.yaml; {cure} starts a dedicated server for it",
                row.candidate.id
            ));
        }
        for ranking in &self.rankings {
            let place = if self.rankings.len() > 1 {
                format!("{}: ", ranking.workload.name)
            } else {
                String::new()
            };
            warnings.extend(
                about_ranking(ranking)
                    .into_iter()
                    .map(|warning| format!("{place}{warning}")),
            );
        }
        warnings.extend(run.warnings.iter().cloned());
        // Most candidates repeat each other's warnings, with other figures.
        let mut by_gist = IndexMap::new();
        for warning in run.states.iter().flat_map(|state| &state.warnings) {
            by_gist.entry(text::gist(warning)).or_insert(warning);
        }
        warnings.extend(by_gist.into_values().cloned());
        warnings
            .into_iter()
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect()
    }
}

fn about_ranking(ranking: &Ranking) -> Vec<String> {
    let Some(winner) = ranking.winner() else {
        return Vec::new();
    };
    let mut warnings = Vec::new();
    let sweep = winner.run.sweep();
    if winner.recommended.is_some() && sweep.fleet(ranking.index, None) != ranking.workload.fleet {
        warnings.push(match ranking.sizing() {
Some(_) => "the replicas were measured in another fleet than the one that is sized, so the count is a prediction; a new run with this target and routing measures it",
None => "the replicas were measured in another fleet than the one asked for, and no model of the server could be fitted; run again with this target and routing",
}.to_owned());
    }
    let differs = |key: &&str| {
        let own = winner.candidate.swept_value(key);
        !own.is_null()
            && own != "auto"
            && ranking
                .rows
                .iter()
                .any(|row| row.candidate.swept_value(key) != own)
    };
    let changed: Vec<&str> = Candidate::CHANGES_ANSWERS
        .into_iter()
        .filter(differs)
        .collect();
    if !changed.is_empty() && winner.state.scored.flatten().is_none() {
        warnings.push(format!(
            "the winner's {} may change the model's answers, and accuracy was not measured",
            changed.join(" and ")
        ));
    }
    let failed = ranking
        .rows
        .iter()
        .filter(|row| row.status == Status::Failed)
        .count();
    warnings.extend((failed > 0).then(|| {
        format!(
            "{} failed, and might have won",
            text::count(failed, "candidate")
        )
    }));
    if let Some(share) = winner
        .state
        .gpu_use
        .as_ref()
        .and_then(|seen| seen.throttled_share)
        .filter(|share| *share > 0.05)
    {
        warnings.push(format!(
            "the winner's GPU was throttled for {}% of one server's time",
            text::figure(100.0 * share)
        ));
    }
    warnings
}
