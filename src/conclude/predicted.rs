//! Which GPUs and layouts to choose, by prediction alone.

use indexmap::IndexMap;
use rayon::iter::Either;
use rayon::prelude::*;

use super::frontier::{self, Frontier, Line, Point, cost_per_million};
use super::requirement::Requirement;
use crate::config::Sweep;
use crate::domain::{Candidate, Load, Loads};
use crate::model::{Architecture, Constants, Device, Speed};
use crate::performance::{Forecast, Precision, Served};
use crate::predict::{Interval, Prediction};
use crate::rate::Demand;
use crate::stats::sample::mean;

/// Of the layouts that `sweep: auto` finds for each of several GPUs.
const LAYOUTS_KEPT: usize = 3;
/// Public benchmarks send this many requests for each user.
const BENCHMARK_ROUNDS: usize = 10;

pub struct Setup<'a> {
    pub device: Device,
    pub candidate: Candidate,
    pub model: &'a Architecture,
}

pub struct Choice<'a> {
    pub setup: &'a Setup<'a>,
    /// The capacity of one replica.
    pub rate: Interval,
    /// The half-width of the 90% interval of its steps' time, as a logarithm.
    pub error: f64,
    /// For each listed load. Nothing is steady beyond what it can carry at all.
    pub loads: Vec<(Load, Option<Served>)>,
    /// Whether it is the first, or may turn out to be no worse.
    pub is_close: bool,
    pub price: Option<f64>,
    needed: Option<(Requirement, f64)>,
    /// In a mean request.
    tokens: f64,
    trade_off: Vec<Point>,
}

/// Of one workload.
pub struct Predicted<'a> {
    pub name: &'a str,
    /// The best first.
    pub choices: Vec<Choice<'a>>,
    pub left_out: Vec<(&'a Setup<'a>, String)>,
}

impl Setup<'_> {
    pub fn speed(&self) -> Speed<'_> {
        Speed {
            model: self.model,
            device: &self.device,
            candidate: &self.candidate,
            constants: Constants::of(self.candidate.engine),
        }
    }

    pub fn gpus(&self) -> f64 {
        self.candidate.gpus().into()
    }
}

fn listed(loads: &Loads, prediction: &Prediction) -> Vec<Load> {
    let seats = prediction
        .fit
        .limits
        .max_seqs
        .saturating_mul(prediction.copies as u32);
    match loads {
        Loads::AnyRate | Loads::AnyUsers => Vec::new(),
        Loads::Rates { rates, saturate } => rates
            .iter()
            .copied()
            .map(Load::Rate)
            .chain(saturate.then_some(Load::Saturate(seats)))
            .collect(),
        Loads::Users(users) => users.iter().copied().map(Load::Users).collect(),
    }
}

/// The medians are those of the steady state. A closed loop's means are those of a benchmark, whose users all begin at once.
pub fn served(prediction: &Prediction, demand: &Demand, load: Load) -> Option<Served> {
    let (fit, copies) = (&prediction.fit, prediction.copies);
    if let Some(rate) = load.rate().map(|rate| rate / copies) {
        let demand = demand.at(rate, 0.0);
        let forecast = Forecast::new(&demand.slo, &demand.traffic, fit, Precision::Rough);
        return (rate < forecast.ceiling(fit)).then(|| forecast.at_rate(fit, rate).times(copies));
    }
    let all = f64::from(load.in_flight()?);
    let users = (all / copies).ceil() as usize;
    let count = BENCHMARK_ROUNDS * users;
    let precision = if count <= Precision::Coarse as usize {
        Precision::Coarse
    } else {
        Precision::Fine
    };
    let forecast = Forecast::new(&demand.slo, &demand.traffic, fit, precision);
    let Served {
        mean_ttft,
        mean_tpot,
        ..
    } = forecast.with_users(fit, users, count);
    Some(
        Served {
            mean_ttft,
            mean_tpot,
            ..forecast.with_users(fit, users, count.max(1000))
        }
        .times(all / users as f64),
    )
}

impl<'a> Choice<'a> {
    /// Without its interval and its loads, which take longer.
    fn rough(
        sweep: &Sweep,
        (workload, demand): (usize, &Demand),
        setup: &'a Setup<'a>,
        rate: f64,
    ) -> Choice<'a> {
        let capacity = sweep.capacity.as_ref();
        let lengths = demand
            .traffic
            .shapes
            .iter()
            .map(|it| f64::from(it.input) + f64::from(it.output));
        Choice {
            setup,
            rate: Interval {
                value: rate,
                low: rate,
                high: rate,
            },
            error: setup.speed().error(),
            loads: Vec::new(),
            is_close: false,
            price: capacity.and_then(|it| it.prices.of(&setup.device.name)),
            needed: Requirement::of(sweep, &[], workload)
                .zip(capacity.and_then(|it| it.target_rate)),
            tokens: mean(lengths).unwrap_or(1.0),
            trade_off: Vec::new(),
        }
    }

    /// These are for a replica that carries `rate`, so that they can be asked for each end of the interval.
    pub fn replicas(&self, rate: f64) -> Option<f64> {
        Some(self.needed.filter(|_| rate > 0.0)?.0.replicas(rate))
    }

    pub fn cost_per_hour(&self, rate: f64) -> Option<f64> {
        Some(self.price? * self.setup.gpus() * self.replicas(rate)?)
    }

    /// Of the whole fleet at the target rate; without a target, of one replica at that rate.
    pub fn cost_per_million_tokens(&self, rate: f64) -> Option<f64> {
        let (cost, carried) = match self.needed {
            Some((_, target)) => (self.cost_per_hour(rate)?, target),
            None => (self.price.filter(|_| rate > 0.0)? * self.setup.gpus(), rate),
        };
        Some(cost_per_million(cost, carried * self.tokens))
    }

    /// In money if it has a price, and else in GPUs: for the fleet, and then for each request.
    fn outlay(&self, rate: f64) -> [f64; 2] {
        let each = self.price.unwrap_or(1.0) * self.setup.gpus();
        [
            each * self.replicas(rate).unwrap_or(1.0 / rate),
            each / rate,
        ]
    }

    fn order(&self, other: &Choice) -> std::cmp::Ordering {
        let key = |it: &Choice| {
            (
                it.rate.value == 0.0,
                it.price.is_none(),
                it.outlay(it.rate.value).map(f64::to_bits),
                it.setup.candidate.diff,
            )
        };
        key(self).cmp(&key(other))
    }
}

impl<'a> Predicted<'a> {
    pub fn of(
        sweep: &'a Sweep,
        workload: usize,
        demand: &Demand,
        setups: &'a [Setup<'a>],
    ) -> Predicted<'a> {
        // A fleet's share is drawn anew for every rate, and no forecast of a rate reads further than this.
        let (whole, demand) = (demand, &demand.beginning(Precision::Coarse as usize));
        let rough = |setup: &'a Setup<'a>| {
            let prediction = match &setup.candidate.invalid {
                Some(reason) => Err(reason.clone()),
                None => Prediction::of(setup.speed(), &demand.traffic),
            };
            match prediction {
                Ok(it) => Ok((
                    Choice::rough(sweep, (workload, demand), setup, it.rate(demand)),
                    it,
                )),
                Err(reason) => Err((setup, reason)),
            }
        };
        let (left_out, mut kept): (Vec<_>, Vec<(Choice, Prediction)>) =
            setups.par_iter().map(rough).partition_map(Either::from);
        kept.sort_by(|a, b| a.0.order(&b.0));
        if sweep.auto.is_some() && setups.iter().any(|it| it.device != setups[0].device) {
            let mut counts = IndexMap::<&str, usize>::new();
            kept.retain(|(choice, _)| {
                *counts
                    .entry(&choice.setup.device.name)
                    .and_modify(|count| *count += 1)
                    .or_default()
                    < LAYOUTS_KEPT
            });
        }
        let finish = |(choice, it): (Choice<'a>, Prediction)| {
            let loads = listed(&sweep.search.loads, &it).into_iter();
            let own = demand.at(choice.rate.value.max(1e-3), 0.0);
            let mut trade_off = frontier::modelled(
                &it.fit,
                &own.traffic,
                choice.setup.gpus() / it.copies,
                choice.price,
            );
            for point in &mut trade_off {
                point.users = point.users.map(|users| users * it.copies as u32);
            }
            Choice {
                rate: it.interval(demand, choice.rate.value),
                loads: loads.map(|load| (load, served(&it, whole, load))).collect(),
                trade_off,
                ..choice
            }
        };
        let mut choices: Vec<Choice> = kept.into_par_iter().map(finish).collect();
        if let Some((is_priced, least)) = choices
            .first()
            .map(|it| (it.price.is_some(), it.outlay(it.rate.value)[0]))
        {
            for choice in &mut choices {
                let hoped = choice.rate.high;
                choice.is_close = hoped > 0.0
                    && choice.price.is_some() == is_priced
                    && choice.outlay(hoped)[0] <= least;
            }
        }
        Predicted {
            name: &sweep.workloads[workload].name,
            choices,
            left_out,
        }
    }

    pub fn best(&self) -> Option<&Choice<'a>> {
        self.choices.first().filter(|it| it.rate.value > 0.0)
    }

    pub fn frontier(&self) -> Frontier {
        let line = |choice: &Choice| Line {
            gpu: Some(choice.setup.device.name.clone()),
            candidate: choice.setup.candidate.id.clone(),
            points: choice.trade_off.clone(),
        };
        Frontier::of(self.choices.iter().map(line).collect())
    }
}
