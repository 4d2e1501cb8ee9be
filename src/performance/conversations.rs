//! The conversations that a steady load has under way, so that neither a trial nor a forecast needs time to fill up.

use super::request::Request;
use crate::domain::Traffic;

/// No trial waits out a longer pause, and a cache of unknown size is not trusted to keep a history through one.
pub const LONG_PAUSE_S: f64 = 60.0;

/// The next turn of a conversation that began before time 0.
#[derive(Clone, Copy, Debug)]
pub struct Resumed {
    pub index: usize,
    pub due_s: f64,
    /// Whether a server under this load would keep its history until then.
    pub is_cached: bool,
}

/// Those that are under way while `traffic` arrives at `rate`, in order of time.
pub fn under_way(
    traffic: &Traffic,
    rate: f64,
    latency_s: f64,
    kv_tokens: Option<u64>,
) -> Vec<Resumed> {
    resumed(&requests_of(traffic), rate, latency_s, kv_tokens)
}

/// How long an unused context lasts in the cache.
pub fn retention_s(traffic: &Traffic, rate: f64, latency_s: f64, kv_tokens: Option<u64>) -> f64 {
    filling_time_s(&requests_of(traffic), rate, latency_s, kv_tokens)
}

fn requests_of(traffic: &Traffic) -> Vec<Request> {
    (0..traffic.shapes.len())
        .map(|index| Request::of(traffic, index))
        .collect()
}

/// Time is bent into a circle: a conversation that would outlast the requests' span goes on at its beginning.
pub(super) fn resumed(
    requests: &[Request],
    rate: f64,
    latency_s: f64,
    kv_tokens: Option<u64>,
) -> Vec<Resumed> {
    let span_s = requests.len() as f64 / rate;
    let kept_s = filling_time_s(requests, rate, latency_s, kv_tokens);
    let (mut at_s, mut resumed) = (0.0, Vec::new());
    for (index, request) in requests.iter().enumerate() {
        let Some(pause_s) = request.pause_s.filter(|_| index > 0).map(f64::from) else {
            at_s = request.at / rate % span_s;
            continue;
        };
        at_s += latency_s + pause_s;
        if at_s >= span_s {
            at_s %= span_s;
            resumed.push(Resumed {
                index,
                due_s: at_s,
                is_cached: pause_s <= kept_s,
            });
        }
    }
    resumed.sort_by(|a, b| a.due_s.total_cmp(&b.due_s));
    resumed
}

/// The idle time at which running and lingering contexts just fill the cache (Che's approximation).
fn filling_time_s(requests: &[Request], rate: f64, latency_s: f64, kv_tokens: Option<u64>) -> f64 {
    const SAMPLE: usize = 2000;
    let Some(kv_tokens) = kv_tokens else {
        return LONG_PAUSE_S;
    };
    let pairs = || requests.windows(2).take(SAMPLE);
    let filled = |kept_s: f64| {
        let held = pairs().map(|pair| {
            let idle_s = pair[1]
                .pause_s
                .map_or(kept_s, |pause_s| kept_s.min(pause_s.into()));
            pair[0].own_tokens() * (latency_s + idle_s)
        });
        rate * held.sum::<f64>() / pairs().len() as f64
    };
    let (mut short, mut long) = (1e-3f64, 1e5);
    while long > 1.02 * short {
        let middle = (short * long).sqrt();
        *(if filled(middle) < kv_tokens as f64 {
            &mut short
        } else {
            &mut long
        }) = middle;
    }
    short
}
