//! What is said of the fleet that a rate holds for, and of the replicas behind a router.

use serde_json::{Value, json};

use crate::conclude::{Ranking, Row};
use crate::config::Target;
use crate::domain::text::{self, figure};
use crate::domain::{ReplicaCounts, Routing};

/// In the confirmation, or else in the trial that stands for the row.
fn counts<'a>(
    row: &Row<'a>,
) -> impl Iterator<Item = (&'a String, &'a ReplicaCounts)> + Clone + use<'a> {
    let urls = match &row.run.sweep().target {
        Target::Url(endpoint) => &endpoint.backends[..],
        _ => &[],
    };
    let trial = row.confirmation(row.workload).or(row.trial);
    urls.iter()
        .zip(trial.into_iter().flat_map(|trial| &trial.counts.replicas))
}

fn percent(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| text::significant(100.0 * part / whole, 3))
}

/// For `result.json`. Null unless the run was against a router's backends.
pub fn json(row: &Row) -> Value {
    let all = counts(row);
    let sum = |of: fn(&ReplicaCounts) -> f64| all.clone().map(|(_, own)| of(own)).sum::<f64>();
    let (requests, count) = (sum(|it| it.requests), all.clone().count());
    let most = all.clone().map(|(_, own)| own.requests).fold(0.0, f64::max);
    let replica = |(url, own): (&String, &ReplicaCounts)| json!({"url": url, "requests": own.requests, "share_pct": percent(own.requests, requests), "cache_hit_pct": percent(own.cache_hits, own.cache_queries), "errors": own.errors});
    let whole = json!({
        "cache_hit_pct": percent(sum(|it| it.cache_hits), sum(|it| it.cache_queries)),
        "busiest_over_mean": text::significant(most * count as f64 / requests, 3),
        "replicas": all.clone().map(replica).collect::<Vec<_>>(),
    });
    if count == 0 { Value::Null } else { whole }
}

impl Ranking<'_> {
    /// What a rate is the rate of.
    pub fn unit(&self, row: &Row) -> String {
        match row.run.sweep().replicas() {
            1 => "per replica".to_owned(),
            count => format!("for the fleet of {count} replicas"),
        }
    }

    pub fn about_fleet(&self, winner: &Row) -> Vec<(&'static str, String)> {
        let (sweep, fleet) = (winner.run.sweep(), json(winner));
        if let Some(replicas) = fleet["replicas"].as_array() {
            let each = replicas.iter().map(|it| {
                let hits = it["cache_hit_pct"]
                    .as_f64()
                    .map_or(String::new(), |hits| format!(", with {hits}% cache hits"));
                let errors = it["errors"]
                    .as_f64()
                    .filter(|count| *count > 0.0)
                    .map_or(String::new(), |count| format!(" and {count} errors"));
                (
                    "Replica",
                    format!(
                        "{} took {}% of the requests{hits}{errors}",
                        text::word(&it["url"]),
                        it["share_pct"].as_f64().unwrap_or(0.0)
                    ),
                )
            });
            let balance = format!(
                "the busiest replica took {} times an even share",
                fleet["busiest_over_mean"]
            );
            return [("Balance", balance)].into_iter().chain(each).collect();
        }
        let share = self
            .workload
            .fleet
            .zip(winner.recommended.or(winner.rate()));
        let fact = match share.and_then(|(fleet, rate)| Some((fleet, fleet.share_at(rate)?))) {
            Some((fleet, _)) if fleet.routing == Routing::Random => format!("one replica of a fleet that carries {} req/s, with each request sent to any replica", figure(fleet.rate)),
            Some((fleet, _)) => format!("one replica of a fleet that carries {} req/s, with each conversation and prefix kept on one replica", figure(fleet.rate)),
            None if sweep.capacity.as_ref().is_some_and(|it| it.target_rate.is_some()) => return Vec::new(),
            None => "one replica that sees all of its traffic; `capacity.target-rate` measures it as part of a fleet".to_owned(),
        };
        vec![("The rate is for", fact)]
    }
}
