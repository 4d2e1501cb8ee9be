//! Who calls in one trial, and what has to be in the cache before it.

use super::caller::{Caller, Drawn};
use super::fitted::Workload;
use crate::domain::{FleetShare, Load, Purpose, Traffic, TrialPlan, mix};
use crate::performance::{LONG_PAUSE_S, Resumed, retention_s, under_way};

/// The fewest and the most requests from which the conversations under way are drawn.
const PAST_REQUESTS: (usize, usize) = (20_000, 200_000);

pub struct Schedule {
    /// Each sends one request, before the trial.
    pub primers: Vec<Caller>,
    /// In order of time.
    pub callers: Box<dyn Iterator<Item = Caller> + Send>,
    /// No more requests than this are sent.
    pub most: usize,
    /// The numbers that callers have taken beyond one for each request.
    pub spent_numbers: u64,
}

impl Workload {
    pub fn schedule(&self, plan: &TrialPlan, kv_tokens: Option<u64>) -> Schedule {
        let is_measured = !matches!(plan.purpose, Purpose::WarmUp | Purpose::Alone);
        let has_pauses = is_measured
            && match plan.load {
                Load::Rate(rate) => rate.is_finite(),
                Load::Users(_) => true,
                Load::Saturate(_) => false,
            };
        let prefixes = self.primers(kv_tokens, plan.fleet).into_iter().zip(0..);
        let mut primers: Vec<Caller> = prefixes
            .map(|(drawn, number)| numbered(Caller::new(vec![drawn]), number))
            .collect();
        let (mut ongoing, mut kept_s) = (Vec::new(), None);
        if has_pauses && self.has_conversations() {
            let under_way;
            (under_way, kept_s) = self.ongoing(plan, kv_tokens);
            for ((caller, is_cached), number) in under_way.into_iter().zip(primers.len() as u64..) {
                let mut caller = numbered(caller, number);
                let earlier = &caller.turns[..caller.turn];
                let last_visit = earlier.iter().rposition(|it| !it.is_elsewhere).unwrap_or(0);
                let previous = earlier[last_visit].shape;
                // The answer before it is made up, so the cache holds no more than the prompt that it answered.
                let shape = &mut caller.turns[caller.turn].shape;
                shape.history = if is_cached {
                    shape.history.min(previous.input)
                } else {
                    0
                };
                if is_cached {
                    let mut primer = caller.clone();
                    primer.turn = last_visit;
                    primer.turns.truncate(last_visit + 1);
                    primer.turns[primer.turn].shape.output =
                        self.class_of(caller.drawn()).short_output(1);
                    primers.push(primer);
                }
                ongoing.push(caller);
            }
        }
        let spent_numbers = (primers.len() + ongoing.len()) as u64;
        let mut new = self
            .new_callers(plan, has_pauses)
            .zip(spent_numbers..)
            .map(move |(mut caller, number)| {
                kept_s.inspect(|kept_s| shorten_pauses(&mut caller.turns, *kept_s, number));
                numbered(caller, number)
            })
            .peekable();
        let mut ongoing = ongoing.into_iter().peekable();
        let merged = std::iter::from_fn(move || {
            let next_new = new.peek().map_or(f64::INFINITY, |caller| caller.unit_time);
            ongoing
                .next_if(|caller| caller.unit_time <= next_new)
                .or_else(|| new.next())
        });
        Schedule {
            primers,
            callers: Box::new(merged),
            most: plan.send_exactly.unwrap_or(usize::MAX),
            spent_numbers,
        }
    }

    /// A warm-up's answers are kept short: it is the prompts and the batch sizes that warm a server.
    fn new_callers(
        &self,
        plan: &TrialPlan,
        has_pauses: bool,
    ) -> impl Iterator<Item = Caller> + Send + use<> {
        let ramp = plan
            .load
            .rate()
            .map_or(0, |rate| (rate * plan.ramp_s) as usize);
        let is_brief = plan.purpose == Purpose::WarmUp && matches!(plan.load, Load::Users(_));
        let longest: Vec<u32> = self
            .classes()
            .iter()
            .map(|class| {
                if is_brief {
                    class.short_output(8)
                } else {
                    u32::MAX
                }
            })
            .collect();
        let pinned = plan
            .send_exactly
            .unwrap_or(plan.min_requests.saturating_add(ramp));
        let draws = self
            .draws(plan.seed, pinned, in_fleet(plan))
            .take(plan.send_exactly.unwrap_or(usize::MAX));
        draws.map(move |mut turns| {
            for Drawn { shape, .. } in &mut turns {
                shape.output = shape.output.min(longest[usize::from(shape.class)]);
                shape.pause_s *= f32::from(has_pauses);
            }
            Caller::new(turns)
        })
    }

    /// The conversations that the load would have under way, each with whether its history would be in the cache.
    /// They stand in for those that the trial does not wait for. A closed loop has to wait for its users, and so also
    /// gets the longest pause that a history outlasts.
    fn ongoing(
        &self,
        plan: &TrialPlan,
        kv_tokens: Option<u64>,
    ) -> (Vec<(Caller, bool)>, Option<f64>) {
        let offered = plan.load.rate().map_or(0.0, |rate| rate * plan.max_s) as usize;
        let count = plan
            .max_requests
            .min(offered)
            .clamp(PAST_REQUESTS.0, PAST_REQUESTS.1);
        let (mut past, mut visits) = (Vec::new(), Vec::new());
        for drawn in self
            .draws(mix(plan.seed, 0), count, in_fleet(plan))
            .flatten()
        {
            visits.extend((!drawn.is_elsewhere).then_some(past.len()));
            past.push(drawn);
            if visits.len() == count {
                break;
            }
        }
        let traffic_of = |past: &[Drawn]| {
            let (shapes, unit_times) = visits
                .iter()
                .map(|index| (past[*index].shape, past[*index].unit_time))
                .unzip();
            Traffic { shapes, unit_times }
        };
        let (traffic, users) = (traffic_of(&past), plan.load.in_flight());
        let waits = visits.iter().map(|index| waited_s(&past[*index]));
        let turn_s = plan.latency_s() + waits.sum::<f64>() / count as f64;
        let rate = plan
            .load
            .rate()
            .unwrap_or(f64::from(users.unwrap_or(1)) / turn_s.max(1e-3));
        let kept_s = users.map(|_| retention_s(&traffic, rate, plan.latency_s(), kv_tokens));
        kept_s.inspect(|kept_s| shorten_pauses(&mut past, *kept_s, 0));
        let resumed = under_way(&traffic_of(&past), rate, plan.latency_s(), kv_tokens);
        let resumed = resumed
            .into_iter()
            .take_while(|resumed| resumed.due_s <= plan.max_s)
            .take(users.map_or(usize::MAX, |users| users as usize));
        let caller = |(resumed, place): (Resumed, u64)| {
            let index = visits[resumed.index];
            let is_own = |drawn: &&Drawn| drawn.shape.follows(&past[index].shape);
            let first = index - past[..index].iter().rev().take_while(is_own).count();
            let end = index + past[index..].iter().take_while(is_own).count();
            // Words of its own, because a short dataset has each conversation under way many times.
            let turns = past[first..end].iter().map(|drawn| Drawn {
                pass: 0,
                salt: mix(drawn.salt, !place),
                ..*drawn
            });
            let mut caller = Caller::new(turns.collect());
            caller.turn = index - first;
            (caller.unit_time, caller.delay_s) = if users.is_some() {
                (0.0, resumed.due_s)
            } else {
                (resumed.due_s * rate, 0.0)
            };
            let is_cached = resumed.is_cached && caller.drawn().shape.history > 0;
            (caller, is_cached)
        };
        (resumed.zip(0..).map(caller).collect(), kept_s)
    }
}

fn in_fleet(plan: &TrialPlan) -> Option<(FleetShare, f64)> {
    plan.fleet.map(|own| (own, plan.latency_s()))
}

/// In a closed loop, a user who is with another replica gives way to another user at once.
fn waited_s(drawn: &Drawn) -> f64 {
    f64::from(drawn.shape.pause_s - drawn.elsewhere_s).clamp(0.0, LONG_PAUSE_S)
}

/// A long pause is not waited out. If the cache would have lost the history by its end, other words take its place.
fn shorten_pauses(turns: &mut [Drawn], kept_s: f64, caller: u64) {
    for turn in 1..turns.len() {
        let (previous, own) = (turns[turn - 1], &mut turns[turn]);
        if own.shape.follows(&previous.shape) {
            let (pause_s, waited_s) = (f64::from(own.shape.pause_s), waited_s(own));
            (own.shape.pause_s, own.salt) = (waited_s as f32, previous.salt);
            if pause_s > kept_s.max(waited_s) && !own.is_elsewhere {
                (own.salt, own.shape.history) = (mix(caller, turn as u64), 0);
            }
        }
    }
}

fn numbered(mut caller: Caller, number: u64) -> Caller {
    caller.number = number;
    for drawn in caller
        .turns
        .iter_mut()
        .filter(|drawn| drawn.shape.conversation != 0)
    {
        drawn.shape.conversation = number as u32 + 1;
    }
    caller
}
