//! From the recommended rate to replicas, GPUs and cost.

use serde::Serialize;

use super::requirement::Requirement;
use super::row::Row;
use crate::domain::{Burst, Routing};

#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    pub target_rate: Option<f64>,
    pub headroom: f64,
    pub peak_factor: f64,
    pub spare_replicas: u32,
    /// Whether a replica is taken to be one GPU, because nothing says.
    pub gpus_assumed: bool,
    pub routing: Routing,
    /// Whether the replicas were measured in another fleet than this, so that the performance model made up the difference.
    pub is_predicted: bool,
    /// The log's busiest stretch that a new replica would miss, and whether it raised the rate to carry.
    pub burst: Option<Burst>,
    pub burst_decides: bool,
    /// The seconds until a new replica helps.
    pub start_s: Option<f64>,
    /// What the replicas that are not spare carry.
    pub peak_rate: Option<f64>,
    pub replicas: Option<u64>,
    pub replicas_if_sticky: Option<u64>,
    pub gpus: Option<u64>,
    pub cost_per_hour: Option<f64>,
    /// Of the whole fleet at the target rate; without a target, of one replica at the recommended rate.
    pub cost_per_thousand_requests: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
    pub cost_per_million_tokens: Option<f64>,
    pub joules_per_output_token: Option<f64>,
    pub currency: String,
    /// What today's set-up would need, at the most that could be recommended for it, so that savings are not overstated.
    pub baseline_gpus: Option<u64>,
    pub baseline_cost_per_hour: Option<f64>,
}

impl Sizing {
    /// An unconfirmed rate is not one to buy GPUs on, so it gets no sizing.
    pub fn of(winner: &Row, baseline: Option<&Row>) -> Option<Sizing> {
        let (sweep, workload) = (winner.run.sweep(), winner.workload);
        let capacity = sweep.capacity.as_ref();
        let tokens = |name: &str| winner.metric(name).filter(|tokens| *tokens > 0.0);
        let joules_per_output_token = winner
            .metric("mean_power_w")
            .zip(tokens("output_throughput"))
            .map(|(watts, tokens)| watts / tokens);
        if capacity.is_none() && joules_per_output_token.is_none() {
            return None;
        }
        let (rate, capacity) = (
            winner.recommended? * winner.replica_share(),
            capacity.cloned().unwrap_or_default(),
        );
        let (needed, fleet) = (
            Requirement::of(sweep, &winner.run.states, workload),
            sweep.fleet(workload, None),
        );
        let replicas =
            |row: &Row, rate: f64, fleet| Some(needed?.replicas(rate * row.gain_in(fleet)?));
        let (own, replica_gpus) = (
            replicas(winner, rate, fleet),
            winner.gpus() * winner.replica_share(),
        );
        if needed.is_some() && own.is_none() {
            return None;
        }
        let sticky = match sweep.fleet(workload, Some(Routing::Sticky)) {
            _ if sweep.replicas() > 1 => None,
            sticky if sticky == fleet => own,
            sticky => replicas(winner, rate, sticky)
                .zip(own)
                .map(|(sticky, own)| sticky.min(own)),
        };
        let today = baseline.filter(|row| row.rank > Some(1)).and_then(|row| {
            Some(
                row.gpus()
                    * replicas(
                        row,
                        row.interval().map(|(low, _)| low).or(row.rate())?,
                        fleet,
                    )?,
            )
        });
        let without_burst = capacity.peak_rate(&sweep.workloads[workload].spec, None);
        let cost_per_hour = winner
            .price()
            .map(|cost| cost * replica_gpus * own.unwrap_or(1.0));
        let per_request =
            cost_per_hour.map(|cost| cost / 3600.0 / capacity.target_rate.unwrap_or(rate));
        let per_million = |tokens: Option<f64>| Some(1e6 * per_request? / tokens?);
        let output = tokens("mean_output_tokens");
        Some(Sizing {
            target_rate: capacity.target_rate,
            headroom: capacity.headroom,
            peak_factor: capacity.peak_factor.unwrap_or(1.0),
            spare_replicas: capacity.spare_replicas,
            gpus_assumed: winner.known_gpus.is_none(),
            routing: capacity.routing,
            is_predicted: needed.is_some() && fleet != sweep.workloads[workload].fleet,
            burst: needed.and_then(|it| it.burst),
            burst_decides: needed.map(|it| it.rate) > without_burst,
            start_s: needed.map(|it| it.start_s),
            peak_rate: needed.map(|it| it.rate),
            replicas_if_sticky: sticky.map(|replicas| replicas as u64),
            replicas: own.map(|replicas| replicas as u64),
            gpus: own.map(|replicas| (replicas * replica_gpus).round() as u64),
            cost_per_hour,
            cost_per_thousand_requests: per_request.map(|cost| 1e3 * cost),
            cost_per_million_output_tokens: per_million(output),
            cost_per_million_tokens: per_million(
                tokens("mean_input_tokens").map(|input| input + output.unwrap_or(0.0)),
            ),
            joules_per_output_token,
            baseline_gpus: today.map(|gpus| gpus as u64),
            baseline_cost_per_hour: today.zip(winner.price()).map(|(gpus, cost)| gpus * cost),
            currency: capacity.prices.currency().to_owned(),
        })
    }
}
