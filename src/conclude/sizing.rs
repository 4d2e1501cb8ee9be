//! From the recommended rate to replicas, GPUs and cost.

use serde::Serialize;

use super::row::Row;
use crate::config::Capacity;

#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    pub target_rate: Option<f64>,
    pub headroom: f64,
    pub peak_factor: f64,
    pub spare_replicas: u32,
    /// Whether a replica is taken to be one GPU, because nothing says.
    pub gpus_assumed: bool,
    pub replicas: Option<u64>,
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

fn replicas(capacity: &Capacity, rate: f64) -> Option<f64> {
    let peak_rate = capacity.target_rate? * capacity.peak_factor.unwrap_or(1.0);
    // The nudge keeps a quotient that is whole on paper from being rounded up.
    Some(
        (peak_rate * (1.0 + capacity.headroom) / rate - 1e-9)
            .ceil()
            .max(1.0)
            + f64::from(capacity.spare_replicas),
    )
}

impl Sizing {
    /// An unconfirmed rate is not one to buy GPUs on, so it gets no sizing.
    pub fn of(winner: &Row, baseline: Option<&Row>, capacity: Option<&Capacity>) -> Option<Sizing> {
        let tokens = |name: &str| winner.metric(name).filter(|tokens| *tokens > 0.0);
        let joules_per_output_token = winner
            .metric("mean_power_w")
            .zip(tokens("output_throughput"))
            .map(|(watts, tokens)| watts / tokens);
        if capacity.is_none() && joules_per_output_token.is_none() {
            return None;
        }
        let (rate, capacity) = (winner.recommended?, capacity.cloned().unwrap_or_default());
        let own = replicas(&capacity, rate);
        let today = baseline.filter(|row| row.rank > Some(1)).and_then(|row| {
            Some(
                row.gpus()
                    * replicas(
                        &capacity,
                        row.interval().map(|(low, _)| low).or(row.rate())?,
                    )?,
            )
        });
        let cost_per_hour = capacity
            .gpu_hour_cost
            .map(|cost| cost * winner.gpus() * own.unwrap_or(1.0));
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
            replicas: own.map(|replicas| replicas as u64),
            gpus: own.map(|replicas| (replicas * winner.gpus()) as u64),
            cost_per_hour,
            cost_per_thousand_requests: per_request.map(|cost| 1e3 * cost),
            cost_per_million_output_tokens: per_million(output),
            cost_per_million_tokens: per_million(
                tokens("mean_input_tokens").map(|input| input + output.unwrap_or(0.0)),
            ),
            joules_per_output_token,
            baseline_gpus: today.map(|gpus| gpus as u64),
            baseline_cost_per_hour: today
                .zip(capacity.gpu_hour_cost)
                .map(|(gpus, cost)| gpus * cost),
            currency: capacity.currency.unwrap_or("USD".to_owned()),
        })
    }
}
