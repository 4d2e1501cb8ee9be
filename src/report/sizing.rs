//! From the recommended rate to replicas, GPUs and cost.

use serde::Serialize;

use super::row::Row;
use crate::config::Capacity;
use crate::domain::text::{count, figure};

#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    target_rate: Option<f64>,
    headroom: f64,
    pub replicas: Option<u64>,
    pub gpus: Option<u64>,
    cost_per_hour: Option<f64>,
    /// Of the whole fleet at the target rate; without a target, of one replica at the recommended rate.
    cost_per_thousand_requests: Option<f64>,
    cost_per_million_output_tokens: Option<f64>,
    cost_per_million_tokens: Option<f64>,
    joules_per_output_token: Option<f64>,
}

impl Sizing {
    /// An unconfirmed rate is not one to buy GPUs on, so it gets no sizing.
    pub fn of(winner: &Row, capacity: Option<&Capacity>) -> Option<Sizing> {
        let joules_per_output_token = winner
            .metric("mean_power_w")
            .zip(
                winner
                    .metric("output_throughput")
                    .filter(|tokens| *tokens > 0.0),
            )
            .map(|(watts, tokens)| watts / tokens);
        if capacity.is_none() && joules_per_output_token.is_none() {
            return None;
        }
        let rate = winner.recommended?;
        let Capacity {
            target_rate,
            headroom,
            gpu_hour_cost,
        } = capacity.cloned().unwrap_or_default();
        // The nudge keeps a quotient that is whole on paper from being rounded up.
        let replicas =
            target_rate.map(|target| (target * (1.0 + headroom) / rate - 1e-9).ceil().max(1.0));
        let cost_per_hour =
            gpu_hour_cost.map(|cost| cost * winner.gpus() * replicas.unwrap_or(1.0));
        let per_request = cost_per_hour.map(|cost| cost / 3600.0 / target_rate.unwrap_or(rate));
        let per_million =
            |tokens: Option<f64>| Some(1e6 * per_request? / tokens.filter(|tokens| *tokens > 0.0)?);
        let (input, output) = (
            winner.metric("mean_input_tokens"),
            winner.metric("mean_output_tokens"),
        );
        Some(Sizing {
            target_rate,
            headroom,
            replicas: replicas.map(|replicas| replicas as u64),
            gpus: replicas.map(|replicas| (replicas * winner.gpus()) as u64),
            cost_per_hour,
            cost_per_thousand_requests: per_request.map(|cost| 1e3 * cost),
            cost_per_million_output_tokens: per_million(output),
            cost_per_million_tokens: per_million(
                input.zip(output).map(|(input, output)| input + output),
            ),
            joules_per_output_token,
        })
    }

    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let fleet = || {
            let (replicas, gpus) = (
                count(self.replicas? as usize, "replica"),
                count(self.gpus? as usize, "GPU"),
            );
            let (target, headroom) = (figure(self.target_rate?), figure(100.0 * self.headroom));
            Some((
                "Sizing",
                format!("{replicas} on {gpus} for {target} req/s with {headroom}% headroom"),
            ))
        };
        let costs = [
            (self.cost_per_hour, "an hour"),
            (self.cost_per_thousand_requests, "per thousand requests"),
            (
                self.cost_per_million_output_tokens,
                "per million output tokens",
            ),
            (
                self.cost_per_million_tokens,
                "per million tokens in and out",
            ),
        ];
        let costs: Vec<String> = costs
            .iter()
            .filter_map(|(cost, unit)| Some(format!("{} {unit}", figure((*cost)?))))
            .collect();
        let energy = self
            .joules_per_output_token
            .map(|joules| ("Energy", format!("{} J per output token", figure(joules))));
        [
            fleet(),
            (!costs.is_empty()).then(|| ("Cost", costs.join(", "))),
            energy,
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
