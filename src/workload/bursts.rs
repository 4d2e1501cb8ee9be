//! The busiest stretches of a timed log that are over before a new replica could help.

use std::collections::BTreeMap;

use super::fitted::Workload;
use crate::domain::Burst;

/// The times within which a new replica may come, of which the run's own is known only once a server has started.
const HORIZONS_S: [f64; 6] = [60.0, 120.0, 240.0, 480.0, 960.0, 1920.0];
/// Chosen: a queue takes up what is shorter.
const SHORTEST_S: f64 = 10.0;
/// A rate is sustained if it holds in so many of so many successive horizons. An autoscaler follows such a rate.
const SUSTAINED: (usize, usize) = (10, 15);

/// The most requests in any stretch of this length, and when the stretch begins. `times` are in order.
fn busiest(times: &[f64], length_s: f64) -> (f64, f64) {
    let (mut most, mut end) = ((0, 0.0), 0);
    for (first, at_s) in times.iter().enumerate() {
        while times.get(end).is_some_and(|time| *time < at_s + length_s) {
            end += 1;
        }
        if end - first > most.0 {
            most = (end - first, *at_s);
        }
    }
    (most.0 as f64, most.1)
}

fn sustained_rate(times: &[f64], horizon_s: f64) -> f64 {
    let mut counts = BTreeMap::<u64, usize>::new();
    for time in times {
        *counts.entry((time / horizon_s) as u64).or_default() += 1;
    }
    let held = |first: &u64| {
        let each = counts
            .range(*first..first + SUSTAINED.1 as u64)
            .map(|(_, count)| *count);
        let mut each: Vec<usize> = each.collect();
        each.sort_unstable_by(|a, b| b.cmp(a));
        each.get(SUSTAINED.0 - 1).copied()
    };
    counts.keys().filter_map(held).max().unwrap_or(0) as f64 / horizon_s
}

/// `times` are in order, from 0.
fn burst(times: &[f64], horizon_s: f64) -> Option<Burst> {
    let span_s = *times.last()?;
    let mean = times.len() as f64 / span_s;
    let level = sustained_rate(times, horizon_s).max(mean);
    // Times that were rounded would look like bursts in any shorter stretch.
    let gaps = times.windows(2).map(|pair| pair[1] - pair[0]);
    let resolution_s = gaps.filter(|gap| *gap > 0.0).reduce(f64::min)?;
    let lengths = (0..)
        .map(|step| SHORTEST_S * 2f64.powf(f64::from(step) / 2.0))
        .map(f64::round);
    let lengths = lengths.take_while(|length_s| *length_s <= horizon_s.min(span_s / 2.0));
    let lengths: Vec<f64> = lengths
        .filter(|length_s| *length_s >= 10.0 * resolution_s)
        .collect();
    // A shorter stretch counts only if it is busier than chance explains: at first anywhere in the log, and then within
    // the longer stretch. The trials have such chance in them already.
    let (mut found, mut usual_rate) = (None, level);
    for length_s in lengths.into_iter().rev() {
        let ((count, at_s), usual) = (busiest(times, length_s), usual_rate * length_s);
        let within_s = found.map_or(span_s, |longer: Burst| longer.length_s);
        let deviations = (2.0 * (within_s / length_s).ln()).sqrt() + 2.0;
        if count > usual + deviations * usual.sqrt() + 2.0 {
            usual_rate = count / length_s;
            found = Some(Burst {
                horizon_s,
                at_s,
                length_s,
                over_sustained: usual_rate / level,
                over_mean: usual_rate / mean,
            });
        }
    }
    found
}

impl Workload {
    /// One for each horizon in which there is any. A class's burst counts by the class's share of the requests.
    pub fn bursts(&self) -> Vec<Burst> {
        let shares = self.spec.mix.iter().map(|class| class.share).chain([1.0]);
        let mut all = Vec::new();
        for (class, share) in self.classes().iter().zip(shares) {
            let Some(log) = class.dataset().filter(|log| log.time_fault.is_none()) else {
                continue;
            };
            let mut times: Vec<f64> = log
                .openers()
                .iter()
                .map(|row| log.rows[*row as usize].at_s)
                .collect();
            times.sort_by(f64::total_cmp);
            let first_s = times.first().copied().unwrap_or(0.0);
            times.iter_mut().for_each(|time| *time -= first_s);
            let found = HORIZONS_S
                .into_iter()
                .filter_map(|horizon_s| burst(&times, horizon_s));
            all.extend(found.map(|burst| Burst {
                over_sustained: 1.0 + share * (burst.over_sustained - 1.0),
                over_mean: 1.0 + share * (burst.over_mean - 1.0),
                ..burst
            }));
        }
        all
    }
}

/// The horizon that covers this time.
pub fn horizon_s(start_s: f64) -> f64 {
    let covering = HORIZONS_S
        .into_iter()
        .find(|horizon_s| *horizon_s >= start_s);
    covering.unwrap_or(HORIZONS_S[HORIZONS_S.len() - 1])
}
