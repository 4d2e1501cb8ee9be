//! An engine's scheduler at a cost per request, not per token, so that 100,000 requests take milliseconds.
//!
//! It can be that quick because few requests are ever part-way through their prompts. Every other
//! one advances by one step's tokens in every step, and a run of such steps has a closed form.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::arrivals::Arrivals;
use super::conversations::resumed;
use super::histories::Histories;
use super::request::Request;
use super::step::{Step, Work};
use crate::domain::{Fit, Histogram, Scheduling, Silence};

#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub ttft: f32,
    pub e2el: f32,
}

#[derive(Default)]
pub struct Replay {
    pub timings: Vec<Timing>,
    pub arrivals_s: Vec<f64>,
    /// Prompt tokens that did not have to be computed.
    pub hit_tokens: f64,
    pub longest_step_s: f64,
    pub gaps: Histogram,
    /// The work done up to each time.
    pub timeline: Vec<(f64, Work)>,
}

/// What a replay keeps beyond the timings.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Nothing,
    Gaps,
    Timeline,
}

impl Keep {
    pub fn gaps_if(wanted: bool) -> Keep {
        if wanted { Keep::Gaps } else { Keep::Nothing }
    }
}

impl Replay {
    pub fn work_until(&self, time_s: f64) -> Work {
        let after = self.timeline.partition_point(|(at, _)| *at <= time_s);
        match (
            self.timeline.get(after.wrapping_sub(1)),
            self.timeline.get(after),
        ) {
            (Some(from), Some(to)) => from.1.lerp(&to.1, (time_s - from.0) / (to.0 - from.0)),
            (last, _) => last.map_or(Work::zeros(), |(_, work)| *work),
        }
    }
}

/// A request that is waiting for, or part-way through, a prefill.
#[derive(Clone, Copy)]
struct Prefill {
    id: usize,
    /// Steps that had emitted tokens before it was preempted.
    emitted: u32,
    computed: f64,
}

/// The prefill work of one step.
#[derive(Default)]
struct Granted {
    tokens: f64,
    attention_pairs: f64,
    /// The most tokens that one prompt got.
    largest: f64,
}

struct Engine<'a> {
    fit: &'a Fit,
    requests: &'a [Request],
    arrivals: Arrivals<'a>,
    /// Without it, every request finds its history.
    histories: Option<Histories>,
    now: f64,
    step: u64,
    /// The oldest first. There are several only where one prompt may not take a step's whole budget.
    prefilling: Vec<Prefill>,
    /// The last is the front of the queue.
    preempted: Vec<Prefill>,
    /// The step at which each decoding request ends; 0 for any other.
    last_step: Vec<u64>,
    endings: BinaryHeap<Reverse<(u64, u32)>>,
    /// In order of admission. Finished requests are removed lazily.
    admitted: Vec<u32>,
    decoding: u32,
    /// Those that the last step finished. A step that was planned while it ran counts them against the cap.
    leaving: u32,
    /// Sums over the decoding requests.
    context: f64,
    growth: f64,
    /// What their context will be when they end.
    final_context: f64,
    /// By prefix group: how many are decoding, and their cached tokens.
    groups: Vec<(f64, f64)>,
    /// Tokens of context that take no room, because another request holds them too.
    shared: f64,
    kv_tokens: f64,
    replay: Replay,
}

/// Runs `requests`, whose times are multiplied by `time_scale`, with the engine frozen during `stalls`.
pub fn simulate(
    fit: &Fit,
    requests: &[Request],
    time_scale: f64,
    stalls: &[Silence],
    keep: Keep,
) -> Replay {
    let arrivals = Arrivals::listed(requests, time_scale, fit.limits.by_priority);
    replay(fit, requests, (arrivals, None), stalls, keep)
}

/// As `simulate` at `rate`, but each turn waits for the answer before it, and finds what is left of its history.
pub fn converse(
    fit: &Fit,
    requests: &[Request],
    rate: f64,
    stalls: &[Silence],
    keep: Keep,
) -> Replay {
    /// Assumed: a step under load takes this many of a lone request's. It only shapes the beginning.
    const LOADED_STEP: f64 = 2.0;
    let steps: f64 = requests
        .iter()
        .map(|request| f64::from(request.steps))
        .sum();
    let latency_s = LOADED_STEP * fit.cost.decode_step * steps / requests.len() as f64;
    let resumed = resumed(requests, rate, latency_s, fit.limits.cached_tokens());
    let mut histories = Histories::new(requests.len());
    for turn in resumed.iter().filter(|turn| turn.is_cached) {
        histories.leave(
            requests[turn.index].history.into(),
            Some(turn.index),
            f64::INFINITY,
        );
    }
    let arrivals = Arrivals::listed(requests, 1.0 / rate, fit.limits.by_priority).in_turn(&resumed);
    replay(fit, requests, (arrivals, Some(histories)), stalls, keep)
}

/// So many users begin together, and each goes on with the next request as soon as it is free.
pub fn closed_loop(fit: &Fit, requests: &[Request], users: usize, keep: Keep) -> Replay {
    let arrivals = Arrivals::listed(requests, 0.0, fit.limits.by_priority).by_users(users);
    let has_turns = requests.iter().any(|request| request.pause_s.is_some());
    let histories = has_turns.then(|| Histories::new(requests.len()));
    replay(fit, requests, (arrivals, histories), &[], keep)
}

fn replay<'a>(
    fit: &'a Fit,
    requests: &'a [Request],
    (arrivals, histories): (Arrivals<'a>, Option<Histories>),
    stalls: &[Silence],
    keep: Keep,
) -> Replay {
    let groups = requests
        .iter()
        .map(|request| request.group as usize + 1)
        .max()
        .unwrap_or(0);
    let mut engine = Engine {
        fit,
        requests,
        arrivals,
        histories,
        now: 0.0,
        step: 0,
        prefilling: Vec::new(),
        preempted: Vec::new(),
        last_step: vec![0; requests.len()],
        endings: BinaryHeap::new(),
        admitted: Vec::new(),
        decoding: 0,
        leaving: 0,
        context: 0.0,
        groups: vec![(0.0, 0.0); groups],
        shared: 0.0,
        growth: 0.0,
        final_context: 0.0,
        kv_tokens: fit
            .limits
            .kv_tokens
            .map_or(f64::INFINITY, |tokens| tokens as f64),
        replay: Replay {
            timings: vec![Timing::default(); requests.len()],
            ..Replay::default()
        },
    };
    engine.run(stalls, keep);
    Replay {
        arrivals_s: engine.arrivals.times_s,
        ..engine.replay
    }
}

impl Engine<'_> {
    fn run(&mut self, mut stalls: &[Silence], keep: Keep) {
        let cost = self.fit.cost;
        let limits = self.fit.limits;
        let mut previous_step_s = 0.0;
        let mut prefilled = Vec::new();
        // How long the decoding requests have waited for steps of prefill alone.
        let mut held_s = 0.0;
        loop {
            if self.decoding == 0 && self.prefilling.is_empty() && self.preempted.is_empty() {
                let Some(arrival) = self.arrivals.next_s() else {
                    return;
                };
                if arrival >= self.now - previous_step_s {
                    (self.now, previous_step_s) = (self.now.max(arrival), 0.0);
                    self.leaving = 0;
                }
                (self.context, self.final_context) = (0.0, 0.0);
                (self.shared, self.growth) = (0.0, 0.0);
                self.admitted.clear();
            }
            let mut stalled_s = 0.0;
            while let Some((stall, rest)) = stalls
                .split_first()
                .filter(|(stall, _)| stall.start_s <= self.now)
            {
                let was_idle = previous_step_s == 0.0;
                let left = if was_idle {
                    stall.start_s + f64::from(stall.length_s) - self.now
                } else {
                    stall.length_s.into()
                };
                stalled_s += left.max(0.0);
                stalls = rest;
            }
            self.now += stalled_s;

            // If they leave no seat, there is nothing to plan until they have gone.
            if !self.fit.pipelined || self.leaving >= limits.max_seqs {
                self.leaving = 0;
            }
            let planned_at = if self.fit.pipelined {
                self.now - previous_step_s
            } else {
                self.now
            };
            let may_admit = !self.make_room();
            let granted = self.schedule_prefills(planned_at, may_admit, &mut prefilled);
            let decodes = granted.tokens == 0.0 || !limits.scheduling.prefills_alone;
            let (step, step_s) = self.timed_step(&granted, decodes);
            let (steps, elapsed) = if granted.tokens > 0.0 {
                (1, step_s)
            } else {
                let arrival = self
                    .arrivals
                    .next_s()
                    .filter(|arrival| *arrival > planned_at || self.leaving > 0);
                let until = arrival
                    .into_iter()
                    .chain(stalls.first().map(|stall| stall.start_s))
                    .reduce(f64::min);
                self.decode_run(step_s, until)
            };
            previous_step_s = elapsed / steps as f64;
            self.replay.longest_step_s = self.replay.longest_step_s.max(previous_step_s);
            let gap_s = std::mem::take(&mut held_s) + previous_step_s + stalled_s;
            if !decodes && self.decoding > 0 {
                held_s = gap_s;
            } else if keep == Keep::Gaps && self.decoding > 0 {
                self.replay.gaps.add(gap_s as f32, self.decoding.into());
                self.replay.gaps.add(
                    previous_step_s as f32,
                    u64::from(self.decoding) * (steps - 1),
                );
            }
            if keep == Keep::Timeline {
                let before = self
                    .replay
                    .timeline
                    .last()
                    .map_or(Work::zeros(), |(_, work)| *work);
                self.replay.timeline.extend([
                    (self.now, before),
                    (self.now + elapsed, before + step.work(&cost) * steps as f64),
                ]);
            }
            self.now += elapsed;
            if decodes {
                self.step += steps;
                self.context += self.growth * steps as f64;
            }
            self.leaving = 0;
            self.finish_due();
            for prefill in prefilled.drain(..) {
                self.begin_decoding(prefill);
            }
        }
    }

    fn timed_step(&self, granted: &Granted, decodes: bool) -> (Step, f64) {
        let prompts = granted.tokens.max(1.0) / granted.largest.max(1.0);
        let ranks = self.fit.measured_ranks();
        let step = Step {
            prefill_tokens: granted.tokens,
            attention_pairs: granted.attention_pairs,
            imbalance: (ranks / prompts).max(1.0),
            decodes: if decodes { self.decoding.into() } else { 0.0 },
            context_tokens: if decodes { self.context } else { 0.0 },
            largest_graph: ranks * self.fit.limits.largest_graph() as f64,
        };
        (step, step.seconds_on(self.fit, (prompts + 0.5) as usize))
    }

    /// Tokens of KV cache left. On average half of a sequence's last block is empty.
    fn free_tokens(&self) -> f64 {
        let partial: f64 = self
            .prefilling
            .iter()
            .map(|it| it.computed - self.borrowed(it.id))
            .sum();
        let slack = f64::from(self.decoding) * f64::from(self.fit.limits.block_size) / 2.0;
        self.kv_tokens - (self.context - self.shared + slack + partial)
    }

    /// What the host's memory adds to the room for histories.
    fn beyond_gpu(&self) -> f64 {
        (self.fit.limits.offloaded_tokens as f64 - self.kv_tokens).max(0.0)
    }

    /// A request's cached tokens, if a running request holds them already.
    fn borrowed(&self, id: usize) -> f64 {
        let request = &self.requests[id];
        f64::from(request.cached) * self.groups[request.group as usize].0.min(1.0)
    }

    /// `change` is 1 for a request that joins, and -1 for one that leaves.
    fn count_in_group(&mut self, id: usize, change: f64) {
        let request = &self.requests[id];
        let all_but_one = |(count, tokens): (f64, f64)| tokens - tokens / count.max(1.0);
        let group = &mut self.groups[request.group as usize];
        self.shared -= all_but_one(*group);
        *group = (
            group.0 + change,
            group.1 + change * f64::from(request.cached),
        );
        self.shared += all_but_one(*group);
    }

    fn known_tokens(&self, id: usize, emitted: u32) -> f64 {
        let request = &self.requests[id];
        f64::from(request.input) + f64::from(emitted) * request.tokens_per_step()
    }

    /// Preempts the newest requests until the rest can grow. Returns whether it had to.
    fn make_room(&mut self) -> bool {
        let before = self.preempted.len();
        while self.free_tokens() < self.growth && self.decoding as usize + self.prefilling.len() > 1
        {
            let victim = self.prefilling.pop().unwrap_or_else(|| self.evict_newest());
            // The blocks freed earlier are handed out first.
            if let Some(older) = self.preempted.last_mut() {
                older.computed = self.requests[older.id].cached.into();
            }
            self.preempted.push(victim);
        }
        // A preempted request finds again those of its blocks that nobody has needed since.
        let free = self.free_tokens().max(0.0);
        if let Some(front) = self.preempted.last_mut() {
            front.computed = front
                .computed
                .min(f64::from(self.requests[front.id].cached) + free);
        }
        self.preempted.len() > before
    }

    fn evict_newest(&mut self) -> Prefill {
        let id =
            std::iter::from_fn(|| self.admitted.pop()).find(|id| self.last_step[*id as usize] > 0);
        let id = id.expect("a decoding request was admitted") as usize;
        let emitted = self.requests[id].steps - (self.last_step[id] - self.step) as u32;
        self.stop_decoding(id, emitted);
        Prefill {
            id,
            emitted,
            computed: self.known_tokens(id, emitted) - 1.0,
        }
    }

    /// The most of a step's `budget` that one prompt gets. vLLM lifts the threshold for a request that is alone.
    fn largest_chunk(&self, budget: f64) -> f64 {
        let limits = &self.fit.limits;
        let is_alone = self.decoding == 0 && self.prefilling.len() <= 1;
        let threshold = limits.long_prefill.filter(|it| *it > 0 && !is_alone);
        (budget / f64::from(limits.ranks.max(1)))
            .ceil()
            .min(threshold.map_or(f64::INFINITY, f64::from))
    }

    /// Spends the step's token budget, first on the prompts that are part-way through.
    fn schedule_prefills(
        &mut self,
        planned_at: f64,
        may_admit: bool,
        prefilled: &mut Vec<Prefill>,
    ) -> Granted {
        let limits = self.fit.limits;
        let in_step = if limits.scheduling.prefills_alone {
            0
        } else {
            self.decoding
        };
        let decode_tokens = in_step.saturating_mul(1 + limits.drafts);
        let mut budget = f64::from(limits.max_tokens.saturating_sub(decode_tokens));
        let (chunk, mut free) = (self.largest_chunk(budget), self.free_tokens() - self.growth);
        let (mut granted, mut place) = (Granted::default(), 0);
        while budget >= 1.0 {
            if place == self.prefilling.len() {
                let running = self.decoding + (prefilled.len() + place) as u32;
                if !may_admit || running + self.leaving >= limits.max_seqs {
                    break;
                }
                let front = self.preempted.last().copied();
                let Some(mut next) = front.or_else(|| self.arrived(planned_at)) else {
                    break;
                };
                let cached = self.borrowed(next.id);
                let reserved = self.reserved_tokens(next, prefilled);
                if self.known_tokens(next.id, next.emitted) - cached + reserved > free
                    && running > 0
                {
                    break;
                }
                if self.preempted.pop().is_none() {
                    next.computed = self.admit(next.id, free);
                }
                free -= next.computed - cached;
                self.prefilling.push(next);
            }
            let prefill = self.prefilling[place];
            let left = (self.known_tokens(prefill.id, prefill.emitted) - prefill.computed).max(1.0);
            let grant = left.min(budget).min(chunk);
            granted.tokens += grant;
            granted.attention_pairs += grant * (prefill.computed + grant / 2.0);
            granted.largest = granted.largest.max(grant);
            (budget, free) = (budget - grant, free - grant);
            self.prefilling[place].computed += grant;
            if grant < left {
                place += 1;
            } else {
                prefilled.push(self.prefilling.remove(place));
            }
        }
        granted
    }

    /// The room that must stay free for answers if `new` is admitted. `prefilled` have been admitted in this step.
    fn reserved_tokens(&self, new: Prefill, prefilled: &[Prefill]) -> f64 {
        let Some(share) = self.fit.limits.scheduling.reserved_share else {
            return 0.0;
        };
        let most = f64::from(Scheduling::MOST_RESERVED);
        let answer = |it: &Prefill| {
            (self.final_tokens(it.id) - self.known_tokens(it.id, it.emitted)).min(most)
        };
        let left = (self.final_context - self.context).min(most * f64::from(self.decoding));
        f64::from(share) * left + prefilled.iter().chain([&new]).map(answer).sum::<f64>()
    }

    fn final_tokens(&self, id: usize) -> f64 {
        f64::from(self.requests[id].input) + f64::from(self.requests[id].output)
    }

    fn arrived(&mut self, by: f64) -> Option<Prefill> {
        let id = self.arrivals.front(by)?;
        Some(Prefill {
            id,
            emitted: 0,
            computed: self.requests[id].cached.into(),
        })
    }

    /// Takes a new request out of the queue. Returns the tokens that it finds in the cache.
    fn admit(&mut self, id: usize, free: f64) -> f64 {
        let Request {
            cached, history, ..
        } = self.requests[id];
        self.arrivals.admit_front();
        let room = free + self.beyond_gpu();
        let recalled = self.histories.as_mut().map_or(history.into(), |histories| {
            histories.recall(id, history, room)
        });
        self.replay.hit_tokens += f64::from(cached) + recalled;
        f64::from(cached) + recalled
    }

    /// How many decode-only steps pass before anything else happens, and how long they take.
    fn decode_run(&self, first_step_s: f64, until: Option<f64>) -> (u64, f64) {
        let increase = self.fit.cost.per_context_token * self.growth;
        let mut steps = self.endings.peek().map_or(1.0, |Reverse((step, _))| {
            step.saturating_sub(self.step) as f64
        });
        if self.decoding > 1 {
            steps = steps.min((self.free_tokens() / self.growth).floor());
        }
        if let Some(until) = until {
            let span = (until - self.now).max(0.0);
            let linear = first_step_s - increase / 2.0;
            steps = steps.min(
                (2.0 * span / (linear + (linear * linear + 2.0 * increase * span).sqrt())).ceil(),
            );
        }
        let steps = steps.max(1.0);
        (
            steps as u64,
            steps * first_step_s + increase * steps * (steps - 1.0) / 2.0,
        )
    }

    fn latency(&self, id: usize) -> f32 {
        (self.now - self.arrivals.times_s[id] + self.fit.cost.front_end) as f32
    }

    fn begin_decoding(&mut self, Prefill { id, emitted, .. }: Prefill) {
        let request = self.requests[id];
        if emitted == 0 {
            self.replay.timings[id].ttft = self.latency(id);
        }
        if emitted + 1 >= request.steps {
            return self.finish(id);
        }
        self.last_step[id] = self.step + u64::from(request.steps - emitted - 1);
        self.endings.push(Reverse((self.last_step[id], id as u32)));
        self.admitted.push(id as u32);
        self.decoding += 1;
        self.context += self.known_tokens(id, emitted + 1);
        self.final_context += self.final_tokens(id);
        self.count_in_group(id, 1.0);
        self.growth += request.tokens_per_step();
    }

    fn stop_decoding(&mut self, id: usize, emitted: u32) {
        self.last_step[id] = 0;
        self.decoding -= 1;
        self.context -= self.known_tokens(id, emitted);
        self.final_context -= self.final_tokens(id);
        self.count_in_group(id, -1.0);
        self.growth -= self.requests[id].tokens_per_step();
    }

    fn finish(&mut self, id: usize) {
        self.replay.timings[id].e2el = self.latency(id);
        self.leaving += 1;
        let room = self.free_tokens() + self.beyond_gpu();
        let next_turn = self
            .arrivals
            .answered(id, self.now + self.fit.cost.front_end);
        if let Some(histories) = &mut self.histories {
            histories.leave(self.requests[id].own_tokens(), next_turn, room);
        }
    }

    fn finish_due(&mut self) {
        while let Some(&Reverse((step, id))) = self
            .endings
            .peek()
            .filter(|Reverse((step, _))| *step <= self.step)
        {
            self.endings.pop();
            let id = id as usize;
            if self.last_step[id] == step {
                self.stop_decoding(id, self.requests[id].steps);
                self.finish(id);
            }
        }
    }
}
