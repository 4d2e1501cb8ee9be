//! What a forecast at one load comes to.

use super::engine::Replay;
use super::request::Request;
use crate::domain::Metric;
use crate::stats::sample::{mean, median};

/// Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Served {
    /// These are of the steady part. Each rate is for a second.
    pub requests: f64,
    pub output_tokens: f64,
    pub all_tokens: f64,
    pub median_ttft: f64,
    pub median_tpot: Option<f64>,
    /// These are of all requests, as a benchmark's client reports them. ITL is there only under a limit on it.
    pub mean_ttft: f64,
    pub mean_tpot: Option<f64>,
    pub median_itl: Option<f64>,
}

impl Served {
    /// The first `ramp` requests to arrive, and the last as many, are not steady.
    pub(super) fn of(requests: &[Request], replay: &Replay, ramp: usize) -> Served {
        let mut order: Vec<usize> = (0..requests.len()).collect();
        order.sort_by(|a, b| replay.arrivals_s[*a].total_cmp(&replay.arrivals_s[*b]));
        let ramp = ramp.min(order.len() / 3);
        let steady = &order[ramp..order.len() - ramp];
        let values = |ids: &[usize], metric: Metric| -> Vec<f64> {
            let value = |id: &usize| {
                let timing = replay.timings[*id];
                metric.of(timing.ttft, timing.e2el, requests[*id].output)
            };
            ids.iter().filter_map(value).map(f64::from).collect()
        };
        let span_s =
            replay.arrivals_s[order[order.len() - ramp.max(1)]] - replay.arrivals_s[steady[0]];
        let rate = |amount: fn(&Request) -> f64| {
            steady.iter().map(|id| amount(&requests[*id])).sum::<f64>() / span_s.max(1e-9)
        };
        Served {
            requests: rate(|_| 1.0),
            output_tokens: rate(|it| it.output.into()),
            all_tokens: rate(|it| f64::from(it.input) + f64::from(it.output)),
            median_ttft: median(values(steady, Metric::Ttft)).unwrap_or(0.0),
            median_tpot: median(values(steady, Metric::Tpot)),
            mean_ttft: mean(values(&order, Metric::Ttft)).unwrap_or(0.0),
            mean_tpot: mean(values(&order, Metric::Tpot)),
            median_itl: replay.gaps.quantile(0.5),
        }
    }

    /// That of so many servers side by side.
    pub fn times(self, count: f64) -> Served {
        Served {
            requests: count * self.requests,
            output_tokens: count * self.output_tokens,
            all_tokens: count * self.all_tokens,
            ..self
        }
    }
}
