//! A fleet's size, cost and operating levels, in words.

use super::facts::Fact;
use crate::conclude::{Operation, Sizing};
use crate::config::units;
use crate::domain::Flags;
use crate::domain::Routing;
use crate::domain::text::{count, duration, figure, significant};
use crate::engine::Knob;

const HOURS_IN_A_MONTH: f64 = 730.0;

pub fn money(amount: f64, currency: &str) -> String {
    let digits = if (1.0..1000.0).contains(&amount) {
        format!("{amount:.2}")
    } else {
        figure(amount)
    };
    match units::CURRENCY_SIGNS
        .iter()
        .find(|(code, _)| *code == currency)
    {
        Some((_, sign)) => format!("{sign}{digits}"),
        None => format!("{digits} {}", currency),
    }
}

impl Sizing {
    fn money(&self, amount: f64) -> String {
        money(amount, &self.currency)
    }

    fn fleet(&self) -> Option<String> {
        Some(format!(
            "{} on {}{}",
            count(self.replicas? as usize, "replica"),
            count(self.gpus? as usize, "GPU"),
            if self.routing == Routing::Sticky {
                " behind a cache-aware router"
            } else {
                ""
            }
        ))
    }

    fn load(&self) -> Option<String> {
        let peak = (self.peak_factor > 1.0)
            .then(|| format!(", peaks of {} times that", figure(self.peak_factor)));
        let spare = (self.spare_replicas > 0)
            .then(|| format!(", {}", count(self.spare_replicas as usize, "spare replica")));
        let burst = self.burst_decides.then(|| ", the log's bursts".to_owned());
        let more: String = burst.or(peak).into_iter().chain(spare).collect();
        let joint = if more.is_empty() { "with" } else { "and" };
        Some(format!(
            "{} req/s{more} {joint} {}% headroom",
            figure(self.target_rate?),
            figure(100.0 * self.headroom)
        ))
    }

    /// What a cache-aware router would save, if anything.
    fn if_sticky(&self) -> Option<String> {
        let fewer = self
            .replicas_if_sticky
            .filter(|sticky| Some(*sticky) < self.replicas)?;
        Some(format!(
            "{}, or {fewer} behind a cache-aware router",
            count(self.replicas? as usize, "replica")
        ))
    }

    fn about_burst(&self) -> Option<String> {
        let (burst, start_s) = (self.burst?, self.start_s?);
        let outcome = if self.burst_decides {
            format!(
                "so the fleet is sized for {} req/s",
                figure(self.peak_rate?)
            )
        } else {
            "and peak-factor or the replayed arrivals cover it already".to_owned()
        };
        Some(format!(
            "the log's busiest {}, {} after its first request, had {} times its sustained rate. A new replica needs about {}, {outcome}",
            duration(burst.length_s),
            duration(burst.at_s),
            figure(significant(burst.over_sustained, 2)),
            duration(start_s)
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
            "To carry {} {budget}, run {}{}{}.{}{}",
            self.load()?,
            self.fleet()?,
            cost.unwrap_or_default(),
            self.assumption(),
            self.if_sticky()
                .map_or(String::new(), |both| format!(" That is {both}.")),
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
                "Routing",
                self.if_sticky().map(|both| {
                    format!(
                        "{both}. The second is predicted; `capacity.routing: sticky` measures it"
                    )
                }),
            ),
            ("Burst", self.about_burst()),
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

impl Operation {
    pub fn facts(&self) -> Vec<Fact> {
        let contract = self.engine.engine().contract();
        let limit = self
            .engine
            .engine()
            .spelled(&Flags::from([(Knob::QueueLimit.to_string(), 1.into())]));
        let flag = limit.into_keys().collect::<String>();
        let facts = [
            ("Scale at", Some(format!("{} requests running or waiting for each replica. It had {} at the recommended rate. The target is lower by the headroom, by any burst, and by the 10% that Kubernetes tolerates", self.scaling_target, self.mean_requests))),
            ("Queue alert", self.waiting_alert.map(|level| format!("{} above {level} for five minutes; the confirmation never had more", contract.load_gauges[1]))),
            ("KV alert", self.kv_usage_alert.map(|level| format!("{} above {level} for five minutes; the confirmation never had more", contract.kv_gauge))),
            ("Shed load", self.max_num_queued_reqs.map(|most| format!("add --{flag} {most} to turn requests away under overload; that flag was not measured"))),
        ];
        facts
            .into_iter()
            .filter_map(|(label, fact)| Some((label, fact?)))
            .collect()
    }
}
