//! What is said about the best of each server.

use serde_json::{Value, json};

use super::best;
use crate::conclude::{BestOfServer, Ranking, Row};
use crate::domain::text;

fn release(row: &Row) -> String {
    let version = row.state.info().and_then(|info| info.version.as_deref());
    let version = version.filter(|_| !row.run.sweep().is_simulated());
    format!(
        "{}{}",
        row.candidate.engine,
        version.map_or(String::new(), |it| format!(" {it}"))
    )
}

impl Ranking<'_> {
    fn about_server(&self, it: &BestOfServer, today: &str) -> String {
        let (row, name) = (it.row, format!("{} ({})", it.name, release(it.row)));
        let Some(rate) = row.rank.and(row.rate_per_gpu()) else {
            return format!(
                "{name} has no rate; {} is {} ({})",
                row.candidate.id,
                row.status.name(),
                row.note
            );
        };
        let confirmed = match row.state.confirmed(self.index) {
            Some(rate) => format!("confirmed at {} req/s per replica", text::figure(rate)),
            None => "not confirmed".to_owned(),
        };
        let against = it.change.map(|change| {
            let is_clear = change.low > 0.0 || change.high < 0.0;
            format!(
                "; {change} against {today}{}",
                if is_clear {
                    ""
                } else {
                    ", which is within the noise"
                }
            )
        });
        format!(
            "{name} carries {} req/s per GPU with {}, {confirmed}{}",
            text::figure(rate),
            row.candidate.id,
            against.unwrap_or_default()
        )
    }

    /// Each with its label.
    pub fn about_servers(&self) -> Vec<(&'static str, String)> {
        let all = self.best_of_servers();
        all.iter()
            .map(|it| ("Server", self.about_server(it, all[0].name)))
            .collect()
    }

    pub fn servers_json(&self) -> Vec<Value> {
        let one = |BestOfServer { name, row, change }| {
            let ranked = Some(row).filter(|row| row.rank.is_some());
            json!({
                "name": name,
                "engine": row.candidate.engine,
                "version": row.state.info().map(|info| &info.version),
                "best": ranked.map(|row| &row.candidate.id),
                "max_rate": ranked.and_then(Row::rate),
                "rate_per_gpu": ranked.and_then(Row::rate_per_gpu),
                "recommended_rate": ranked.and_then(|row| row.state.confirmed(self.index)),
                "change": change,
                "command": ranked.and_then(|row| best::command(row.run.sweep(), row)),
            })
        };
        self.best_of_servers().into_iter().map(one).collect()
    }
}
