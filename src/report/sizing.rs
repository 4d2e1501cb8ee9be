//! From the recommended rate to replicas, GPUs and cost.

use serde::Serialize;

use super::facts::Fact;
use super::row::Row;
use crate::config::Capacity;
use crate::domain::text::{count, figure};

const HOURS_IN_A_MONTH: f64 = 730.0;

#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    target_rate: Option<f64>,
    headroom: f64,
    peak_factor: f64,
    spare_replicas: u32,
    /// Whether a replica is taken to be one GPU, because nothing says.
    gpus_assumed: bool,
    pub replicas: Option<u64>,
    pub gpus: Option<u64>,
    cost_per_hour: Option<f64>,
    /// Of the whole fleet at the target rate; without a target, of one replica at the recommended rate.
    cost_per_thousand_requests: Option<f64>,
    cost_per_million_output_tokens: Option<f64>,
    cost_per_million_tokens: Option<f64>,
    joules_per_output_token: Option<f64>,
    currency: String,
    /// What today's set-up would need, at the most that could be recommended for it, so that savings are not overstated.
    baseline_gpus: Option<u64>,
    baseline_cost_per_hour: Option<f64>,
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

    fn money(&self, amount: f64) -> String {
        let digits = if (1.0..1000.0).contains(&amount) {
            format!("{amount:.2}")
        } else {
            figure(amount)
        };
        match Capacity::SIGNS
            .iter()
            .find(|(code, _)| *code == self.currency)
        {
            Some((_, sign)) => format!("{sign}{digits}"),
            None => format!("{digits} {}", self.currency),
        }
    }

    fn fleet(&self) -> Option<String> {
        Some(format!(
            "{} on {}",
            count(self.replicas? as usize, "replica"),
            count(self.gpus? as usize, "GPU")
        ))
    }

    fn load(&self) -> Option<String> {
        let peak = (self.peak_factor > 1.0)
            .then(|| format!(", peaks of {} times that", figure(self.peak_factor)));
        let spare = (self.spare_replicas > 0)
            .then(|| format!(", {}", count(self.spare_replicas as usize, "spare replica")));
        let more: String = peak.into_iter().chain(spare).collect();
        let joint = if more.is_empty() { "with" } else { "and" };
        Some(format!(
            "{} req/s{more} {joint} {}% headroom",
            figure(self.target_rate?),
            figure(100.0 * self.headroom)
        ))
    }

    fn assumption(&self) -> &str {
        if self.gpus_assumed {
            " (assuming one GPU a replica; set server.gpus-per-replica)"
        } else {
            ""
        }
    }

    fn today(&self) -> Option<String> {
        let gpus = format!("about {}", count(self.baseline_gpus? as usize, "GPU"));
        Some(match self.baseline_cost_per_hour.zip(self.cost_per_hour) {
            Some((today, own)) if today > own => format!(
                "{gpus} at {} an hour, so the change saves {} a month",
                self.money(today),
                self.money(HOURS_IN_A_MONTH * (today - own))
            ),
            Some((today, _)) => format!(
                "{gpus} at {} an hour, so at this rate the change saves nothing",
                self.money(today)
            ),
            None => gpus,
        })
    }

    pub fn decision(&self, budget: &str) -> Option<String> {
        let cost = self.cost_per_hour.map(|cost| {
            format!(
                ", at {} an hour or {} a month",
                self.money(cost),
                self.money(HOURS_IN_A_MONTH * cost)
            )
        });
        let today = self
            .today()
            .map(|today| format!(" Today's set-up would need {today}."));
        Some(format!(
            "To carry {} {budget}, run {}{}{}.{}",
            self.load()?,
            self.fleet()?,
            cost.unwrap_or_default(),
            self.assumption(),
            today.unwrap_or_default()
        ))
    }

    pub fn facts(&self) -> Vec<Fact> {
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
        let costs = costs
            .iter()
            .filter_map(|(cost, unit)| Some(format!("{} {unit}", self.money((*cost)?))));
        let facts = [
            (
                "Sizing",
                self.fleet().zip(self.load()).map(|(fleet, load)| {
                    format!(
                        "{fleet} for {load}{}",
                        self.cost_per_hour.map_or(self.assumption(), |_| "")
                    )
                }),
            ),
            (
                "Cost",
                costs
                    .reduce(|a, b| format!("{a}, {b}"))
                    .map(|costs| costs + self.assumption()),
            ),
            ("Today's set-up", self.today()),
            (
                "Energy",
                self.joules_per_output_token
                    .map(|joules| format!("{} J per output token", figure(joules))),
            ),
        ];
        facts
            .into_iter()
            .filter_map(|(label, fact)| Some((label, fact?)))
            .collect()
    }
}
