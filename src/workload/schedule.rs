//! Who calls in one trial, and what has to be in the cache before it.

use super::caller::{Caller, Drawn};
use super::fitted::Workload;
use crate::domain::{Load, Purpose, Traffic, TrialPlan, mix};
use crate::twin::{Resumed, under_way};

/// The requests from which the conversations under way are drawn.
const PAST_REQUESTS: usize = 20_000;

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
        let prefixes = self.primers(kv_tokens).into_iter().zip(0..);
        let mut primers: Vec<Caller> = prefixes
            .map(|(drawn, number)| numbered(Caller::new(vec![drawn]), number))
            .collect();
        let mut ongoing = Vec::new();
        if has_pauses && self.has_conversations() {
            for ((caller, is_cached), number) in self
                .ongoing(plan, kv_tokens)
                .into_iter()
                .zip(primers.len() as u64..)
            {
                let mut caller = numbered(caller, number);
                let previous = caller.turns[caller.turn - 1].shape;
                // The answer before it is made up, so the cache holds no more than the prompt that it answered.
                let shape = &mut caller.turns[caller.turn].shape;
                shape.history = if is_cached {
                    shape.history.min(previous.input)
                } else {
                    0
                };
                if is_cached {
                    let mut primer = caller.clone();
                    primer.turn -= 1;
                    primer.turns.truncate(caller.turn);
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
            .map(|(caller, number)| numbered(caller, number))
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

    fn class_of(&self, drawn: &Drawn) -> &Workload {
        &self.classes()[usize::from(drawn.shape.class)]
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
            .draws(plan.seed, pinned)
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
    fn ongoing(&self, plan: &TrialPlan, kv_tokens: Option<u64>) -> Vec<(Caller, bool)> {
        let draws = self.draws(mix(plan.seed, 0), PAST_REQUESTS).flatten();
        let past: Vec<Drawn> = draws.take(PAST_REQUESTS).collect();
        let (shapes, unit_times) = past
            .iter()
            .map(|drawn| (drawn.shape, drawn.unit_time))
            .unzip();
        let traffic = Traffic { shapes, unit_times };
        let users = plan.load.in_flight();
        let rate = plan.load.rate().unwrap_or(
            f64::from(users.unwrap_or(1)) / (plan.latency_s() + traffic.mean_pause_s()).max(1e-3),
        );
        let resumed = under_way(&traffic, rate, plan.latency_s(), kv_tokens);
        let resumed = resumed
            .into_iter()
            .take(users.map_or(usize::MAX, |users| users as usize));
        let caller = |(resumed, place): (Resumed, u64)| {
            let is_own = |drawn: &&Drawn| drawn.shape.follows(&past[resumed.index].shape);
            let first = resumed.index
                - past[..resumed.index]
                    .iter()
                    .rev()
                    .take_while(is_own)
                    .count();
            let end = resumed.index + past[resumed.index..].iter().take_while(is_own).count();
            // A pass of its own, because a short dataset has each conversation under way many times.
            let turns = past[first..end].iter().map(|drawn| Drawn {
                pass: u64::MAX - place,
                ..*drawn
            });
            let mut caller = Caller::new(turns.collect());
            caller.turn = resumed.index - first;
            (caller.unit_time, caller.delay_s) = if users.is_some() {
                (0.0, resumed.due_s)
            } else {
                (resumed.due_s * rate, 0.0)
            };
            (caller, resumed.is_cached)
        };
        resumed.zip(0..).map(caller).collect()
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
