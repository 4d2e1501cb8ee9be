//! `result.json`.

use serde_json::{Value, json};

use super::classes;
use super::subject::Report;
use crate::conclude::{Operation, Ranking, Row};
use crate::domain::EngineName;
use crate::domain::text::date;

impl Report<'_> {
    /// The content of `result.json`.
    pub fn json(&self) -> Value {
        let (run, header) = (self.run, &self.run.header);
        let workload = |ranking: &Ranking| {
            json!({
                "name": ranking.workload.name,
                "traffic": ranking.workload.spec.to_string(),
                "budget": ranking.workload.slo.to_string(),
                "winner": ranking.winner().map(|row| &row.candidate.id),
                "recommended_rate": ranking.winner().and_then(|row| row.recommended),
                "max_rate": ranking.winner().and_then(Row::rate),
                "predicted_rate": ranking.predicted(),
                "gain_over_baseline": ranking.gain,
                "servers": ranking.servers_json(),
                "changes": ranking.steps,
                "best_lossless": ranking.best_lossless().map(|row| &row.candidate.id),
                "best_lossless_rate": ranking.best_lossless().and_then(|row| row.state.confirmed(ranking.index)),
                "best_lossless_command": ranking.lossless_command(),
                "sizing": ranking.sizing(),
                "backends": ranking.winner().map(super::replicas::json),
                "not_tried": ranking.not_tried(),
                "advice": ranking.advice,
                "closest": ranking.near_miss,
            })
        };
        json!({
            "format_version": header.format_version,
            "name": run.sweep().name,
            "folder": run.folder.path.to_string_lossy(),
            "date": date(run.created_at),
            "simulated": self.is_simulated(),
            "ending": run.ending,
            "derived_from": header.derived_from,
            "versions": {"servetune": header.servetune_version, "vllm": self.versions(EngineName::Vllm), "sglang": self.versions(EngineName::Sglang)},
            "hardware": {"gpu_model": self.seen(|info| &info.gpu_model), "driver": self.seen(|info| &info.driver), "nodes": self.seen(|info| &info.host)},
            "best": self.overall().map(|(row, share)| json!({"candidate": row.candidate.id, "worst_share_of_best": share, "command": self.command(), "recommended_rates": self.deployed().iter().map(|(ranking, row)| (&ranking.workload.name, json!(row.recommended))).collect::<Value>()})),
            "workloads": self.rankings.iter().map(workload).collect::<Vec<_>>(),
            "results": self.rows(),
            "classes": classes::rows(self),
            "comparison": self.comparison,
            "operation": Operation::of(self),
            "warnings": self.warnings(),
            "wall_s": run.wall_s,
            "server_s": run.states.iter().map(|state| state.server_s).sum::<f64>(),
            "sweep": run.sweep(),
        })
    }
}
