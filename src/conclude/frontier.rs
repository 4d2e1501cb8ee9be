//! The trade-off between each user's speed and what a token costs.

use super::ranking::Ranking;
use super::row::Row;
use crate::domain::{Fit, Loads, Slo, Traffic, Trial};
use crate::performance::{Forecast, Precision, Served};

/// More users add too little to be worth a point.
const LEAST_GAIN: f64 = 1.03;
/// As many of a run's candidates as a chart can show.
const MOST_MEASURED: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub users: Option<u32>,
    /// Output tokens a second.
    pub per_user: f64,
    pub per_gpu: f64,
    /// For a million tokens, in and out.
    pub cost: Option<f64>,
    /// Whether no other set-up gives as much speed for less.
    pub is_best: bool,
}

/// One set-up, from its slowest point to its fastest.
pub struct Line {
    pub gpu: Option<String>,
    pub candidate: String,
    pub points: Vec<Point>,
}

pub struct Frontier {
    pub lines: Vec<Line>,
    /// Whether the lines are compared by cost, and not by tokens for each GPU.
    pub is_priced: bool,
}

pub fn cost_per_million(cost_per_hour: f64, tokens_per_s: f64) -> f64 {
    1e6 * cost_per_hour / 3600.0 / tokens_per_s
}

impl Point {
    pub fn of_trial(trial: &Trial, gpus: f64, price: Option<f64>) -> Option<Point> {
        let metric = |name: &str| trial.metrics.get(name).copied().filter(|it| *it > 0.0);
        Some(Point {
            users: trial.plan.load.in_flight(),
            per_user: 1e3 / metric("median_tpot_ms")?,
            per_gpu: metric("output_throughput")? / gpus,
            cost: price
                .zip(metric("total_token_throughput"))
                .map(|(price, tokens)| cost_per_million(gpus * price, tokens)),
            is_best: false,
        })
    }
}

/// By the performance model, for ever more users.
pub fn modelled(fit: &Fit, traffic: &Traffic, gpus: f64, price: Option<f64>) -> Vec<Point> {
    let no_budget = Slo::default();
    let (forecast, mut points) = (
        Forecast::new(&no_budget, traffic, fit, Precision::Coarse),
        Vec::<Point>::new(),
    );
    for users in (0..12).map(|power| 1 << power) {
        let Served {
            median_tpot,
            output_tokens,
            all_tokens,
            ..
        } = forecast.with_users(fit, users, (6 * users).max(200));
        let is_more = points
            .last()
            .is_none_or(|last| output_tokens / gpus > LEAST_GAIN * last.per_gpu);
        let Some(tpot_s) = median_tpot.filter(|_| is_more) else {
            break;
        };
        points.push(Point {
            users: Some(users as u32),
            per_user: 1.0 / tpot_s,
            per_gpu: output_tokens / gpus,
            cost: price.map(|price| cost_per_million(gpus * price, all_tokens)),
            is_best: false,
        });
    }
    points
}

impl Frontier {
    /// Where any line has a price, those without one are left out.
    pub fn of(mut lines: Vec<Line>) -> Frontier {
        let has_price = |line: &Line| line.points.iter().any(|it| it.cost.is_some());
        let is_priced = lines.iter().any(has_price);
        lines.retain(|line| !line.points.is_empty() && has_price(line) == is_priced);
        let worth = |point: &Point| point.cost.map_or(point.per_gpu, f64::recip);
        for line in &mut lines {
            line.points
                .sort_by(|a, b| a.per_user.total_cmp(&b.per_user));
        }
        // What a line is worth at this speed or above it.
        let reach = |line: &Line, speed: f64| {
            let between = line
                .points
                .windows(2)
                .filter(|it| it[0].per_user < speed && speed < it[1].per_user)
                .map(|it| {
                    let part = (speed - it[0].per_user) / (it[1].per_user - it[0].per_user);
                    worth(&it[0]).powf(1.0 - part) * worth(&it[1]).powf(part)
                });
            let faster = line.points.iter().filter(|it| it.per_user >= speed);
            faster.map(worth).chain(between).fold(0.0, f64::max)
        };
        for own in 0..lines.len() {
            for place in 0..lines[own].points.len() {
                let point = lines[own].points[place];
                lines[own].points[place].is_best = lines
                    .iter()
                    .all(|line| reach(line, point.per_user) <= worth(&point));
            }
        }
        Frontier { lines, is_priced }
    }

    /// Listed loads stand as they were measured. A search's trials lie close together, so its fitted model stands for them.
    pub fn measured(ranking: &Ranking) -> Frontier {
        let run = ranking.rows[0].run;
        let is_searched = matches!(run.sweep().search.loads, Loads::AnyRate | Loads::AnyUsers);
        let rate = ranking.winner().and_then(Row::rate).filter(|_| is_searched);
        let demand = rate.and_then(|rate| Some(run.demand(ranking.index).ok()?.at(rate, 0.0)));
        let line = |row: &Row| {
            let fit = row
                .state
                .finding(row.workload)
                .and_then(|it| it.fit.as_ref());
            let trials = row.telling_trials(row.workload);
            Line {
                gpu: row.state.info().and_then(|info| info.gpu_model.clone()),
                candidate: row.candidate.id.clone(),
                points: match fit.zip(demand.as_ref()) {
                    Some((fit, demand)) => modelled(fit, &demand.traffic, row.gpus(), row.price()),
                    None => trials
                        .filter_map(|it| Point::of_trial(it, row.gpus(), row.price()))
                        .collect(),
                },
            }
        };
        Frontier::of(ranking.rows.iter().take(MOST_MEASURED).map(line).collect())
    }
}
