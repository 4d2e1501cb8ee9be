//! A whole fleet on a virtual clock: every replica with its own scheduler and cache, behind a router. It uses nothing of
//! the way in which servetune measures a fleet on one server.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use servetune::domain::{Candidate, Outcome, Record, Routing, Shape, Slo, mix, uniform};
use servetune::performance::scheduler::Scheduler;
use servetune::sim::Hardware;

use super::cases::statistic;
use super::gpu::{Gpu, Model};

/// A caller's time of arrival, and its turns.
pub type Call = (f64, Vec<Shape>);

struct Replica {
    gpu: Gpu,
    /// Tagged by record, caller and turn.
    scheduler: Scheduler<[usize; 3]>,
    open: usize,
    is_stepping: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Turn(usize, usize),
    StepEnded(usize),
}

pub struct Fleet {
    pub model: Model,
    pub replicas: usize,
    pub routing: Routing,
    /// A sticky router gives way to the idlest replica while the busiest has this many requests more.
    pub spread: usize,
}

pub struct Served {
    pub records: Vec<Record>,
    pub hit_pct: f64,
}

impl Served {
    /// Over the requests that came at the times which `counts` picks. One that was never answered misses.
    pub fn meets(&self, slo: &Slo, counts: impl Fn(f64) -> bool) -> bool {
        let judged = || self.records.iter().filter(|it| counts(it.scheduled_s));
        judged().count() > 0
            && judged().all(Record::is_ok)
            && slo
                .limits
                .iter()
                .all(|limit| statistic(judged(), limit.metric, limit.statistic) <= limit.max_s())
    }
}

impl Fleet {
    /// As vllm-router's cache-aware policy: to where its conversation or its prefix went last, or else to the idlest.
    fn sticky(&self, replicas: &[Replica], home: Option<&usize>) -> usize {
        let idlest = (0..replicas.len())
            .min_by_key(|it| replicas[*it].open)
            .unwrap();
        let (least, most) = (
            replicas[idlest].open,
            replicas.iter().map(|it| it.open).max().unwrap(),
        );
        let is_uneven = most - least > self.spread && most as f64 > 1.1 * least as f64;
        home.copied().filter(|_| !is_uneven).unwrap_or(idlest)
    }

    /// Later turns are sent until the last caller has come. Hits count from `warm_s`.
    pub fn serve(&self, candidate: &Candidate, calls: &[Call], warm_s: f64) -> Served {
        let (mut replicas, mut block) = (Vec::new(), 0);
        for seed in 0..self.replicas {
            let mut gpu = Gpu::new(self.model, seed as u64);
            let limits = gpu.start(candidate).unwrap().1;
            replicas.push(Replica {
                gpu,
                scheduler: Scheduler::new(limits, true),
                open: 0,
                is_stepping: false,
            });
            block = limits.block_size;
        }
        let first =
            |(caller, call): (usize, &Call)| Reverse((call.0.to_bits(), Event::Turn(caller, 0)));
        let mut events: BinaryHeap<_> = calls.iter().enumerate().map(first).collect();
        let (mut records, mut homes, end_s) = (
            Vec::<Record>::new(),
            HashMap::new(),
            calls[calls.len() - 1].0,
        );
        let mut is_warm = false;
        while let Some(Reverse((bits, event))) = events.pop() {
            let now = f64::from_bits(bits);
            if !is_warm && now > warm_s {
                is_warm = true;
                replicas
                    .iter_mut()
                    .for_each(|it| it.scheduler.reset_counters());
            }
            let place = match event {
                Event::Turn(..) if now > end_s => continue,
                Event::Turn(caller, turn) => {
                    let shape = calls[caller].1[turn];
                    let key = if shape.conversation == 0 {
                        (shape.shared > 0).then_some(!(shape.group as usize))
                    } else {
                        Some(caller)
                    };
                    let place = match self.routing {
                        Routing::Random => {
                            (uniform(77, records.len()) * self.replicas as f64) as usize
                        }
                        Routing::Sticky => {
                            self.sticky(&replicas, key.and_then(|key| homes.get(&key)))
                        }
                    };
                    homes.extend(key.map(|key| (key, place)));
                    let owner = |at: u32| {
                        if at < shape.shared / block {
                            !u64::from(shape.group)
                        } else {
                            caller as u64
                        }
                    };
                    let hashes = (0..(shape.input + shape.output) / block)
                        .map(|at| mix(owner(at), at.into()));
                    replicas[place].scheduler.add(
                        [records.len(), caller, turn],
                        (shape.input, shape.output),
                        hashes.collect(),
                        0,
                    );
                    records.push(Record::open(now, shape));
                    replicas[place].open += 1;
                    // A queue this long will never clear.
                    if replicas[place].open > 1500 {
                        break;
                    }
                    place
                }
                Event::StepEnded(place) => {
                    let replica = &mut replicas[place];
                    replica.is_stepping = false;
                    replica.scheduler.complete(
                        || 1,
                        |sequence, _| {
                            let ([index, caller, turn], ended) =
                                (sequence.tag, sequence.is_finished());
                            let record = &mut records[index];
                            (record.chunks, record.e2el_s) =
                                (record.chunks + 1, (now - record.scheduled_s) as f32);
                            if record.chunks == 1 {
                                record.ttft_s = record.e2el_s;
                            }
                            if ended {
                                (record.outcome, replica.open) = (Outcome::Ok, replica.open - 1);
                                let next = calls[caller]
                                    .1
                                    .get(turn + 1)
                                    .map(|it| now + f64::from(it.pause_s));
                                events.extend(next.map(|at| {
                                    Reverse((at.to_bits(), Event::Turn(caller, turn + 1)))
                                }));
                            }
                        },
                    );
                    place
                }
            };
            let replica = &mut replicas[place];
            if !replica.is_stepping && !replica.scheduler.is_idle() {
                let step_s = replica.gpu.step_s(&replica.scheduler.schedule());
                events.push(Reverse(((now + step_s).to_bits(), Event::StepEnded(place))));
                replica.is_stepping = true;
            }
        }
        let counters = || replicas.iter().map(|it| it.scheduler.counters());
        let (hits, queries): (u64, u64) = (
            counters().map(|it| it.cache_hits).sum(),
            counters().map(|it| it.cache_queries).sum(),
        );
        Served {
            records,
            hit_pct: 100.0 * hits as f64 / queries as f64,
        }
    }
}

/// A workload's callers for this many seconds at a rate.
pub fn calls(workload: &servetune::workload::Workload, rate: f64, seconds: f64) -> Vec<Call> {
    let each = workload.draws(99, (rate * seconds) as usize, None);
    let timed = each.map(|turns| {
        (
            turns[0].unit_time / rate,
            turns.iter().map(|it| it.shape).collect(),
        )
    });
    timed.take_while(|call: &Call| call.0 < seconds).collect()
}
