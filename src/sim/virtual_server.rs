//! The scheduler as a `Server` on tokio's paused clock, so that the search that ships can be run thousands of times.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::domain::Batch;
use crate::domain::{
    Candidate, EngineLimits, Fault, GpuUse, Measurement, Outcome, Record, Server, ServerCounts,
    ServerInfo, Silence, TrialPlan, Variant, Watch, mix,
};
use crate::performance::scheduler::Scheduler;
use crate::workload::{Caller, Schedule, Workload};

/// What a test or benchmark believes about a machine.
pub trait Hardware {
    /// The seconds that a start takes, and the limits that the server then has.
    fn start(&mut self, candidate: &Candidate) -> Result<(f64, EngineLimits), Fault>;

    /// The time of the next step, noise and stalls included.
    fn step_s(&mut self, batch: &Batch) -> f64;

    /// The tokens that a decoding sequence gains in this step.
    fn accepted_tokens(&mut self) -> u32 {
        1
    }

    /// The tokens that the model produces for a request that arrives while `open` others are unanswered. `None` turns
    /// it away.
    fn answer(&mut self, asked: u32, _open: usize) -> Option<u32> {
        Some(asked)
    }

    /// Whether the server tells its limits and metrics, as one behind a gateway does not.
    fn is_transparent(&self) -> bool {
        true
    }
}

/// One trial on an empty server, computed without any waiting.
pub struct VirtualEngine<'a, H> {
    hardware: &'a mut H,
    limits: EngineLimits,
    scheduler: Scheduler<(usize, f64)>,
    measurement: Measurement,
    priming_s: f64,
    /// By record, the callers that await an answer.
    waiting: FxHashMap<usize, Caller>,
    /// Those in a pause, by the bits of the time at which it ends and by their numbers.
    pausing: BTreeMap<(u64, u64), Caller>,
}

impl<'a, H: Hardware> VirtualEngine<'a, H> {
    /// Also returns the seconds that priming took.
    pub fn run(
        hardware: &'a mut H,
        limits: EngineLimits,
        workload: &Workload,
        plan: &TrialPlan,
        watch: Watch<'_>,
    ) -> (Measurement, f64) {
        let mut engine = VirtualEngine {
            hardware,
            limits,
            scheduler: Scheduler::new(limits, true),
            measurement: Measurement::of_classes(workload.spec.mix.len()),
            priming_s: 0.0,
            waiting: FxHashMap::default(),
            pausing: BTreeMap::new(),
        };
        let schedule = workload.schedule(plan, limits.cached_tokens());
        for primer in &schedule.primers {
            engine.scheduler.add(
                (0, 0.0),
                (primer.drawn().shape.input, 1),
                engine.hashes(primer, 0),
                0,
            );
        }
        while !engine.scheduler.is_idle() {
            let batch = engine.scheduler.schedule();
            engine.priming_s += engine.hardware.step_s(&batch);
            engine.scheduler.complete(|| 1, |_, _| ());
        }
        engine.scheduler.reset_counters();
        engine.load(schedule, plan, watch);
        (engine.measurement, engine.priming_s)
    }

    /// A block of a conversation is named after the turn that first had it.
    fn hashes(&self, caller: &Caller, output: u32) -> Vec<u64> {
        let (shape, size) = (caller.drawn().shape, self.limits.block_size);
        let shared = (0..shape.shared / size).map(|block| mix(shape.group.into(), block.into()));
        let mut hashes: Vec<u64> = shared.collect();
        if shape.conversation != 0 {
            let (mut turn, first) = (caller.turn, hashes.len());
            for block in (shape.shared / size..(shape.input + output) / size).rev() {
                while turn > 0 && block < caller.turns[turn].shape.history / size {
                    turn -= 1;
                }
                hashes.push(mix(mix(!caller.number, turn as u64), block.into()));
            }
            hashes[first..].reverse();
        }
        hashes
    }

    fn pause(&mut self, caller: Caller, until_s: f64) {
        self.pausing
            .insert((until_s.to_bits(), caller.number), caller);
    }

    fn pass_turn(&mut self, mut caller: Caller, now_s: f64) {
        if let Some(pause_s) = caller.hear(None) {
            self.pause(caller, now_s + pause_s);
        }
    }

    fn send(&mut self, caller: Caller, at: f64) {
        let (shape, index) = (caller.drawn().shape, self.measurement.records.len());
        let mut record = Record::open(at, shape);
        match self
            .hardware
            .answer(shape.output, self.measurement.in_flight())
        {
            Some(output) => {
                let hashes = self.hashes(&caller, output);
                self.scheduler.add(
                    (index, at),
                    (shape.input, output),
                    hashes,
                    shape.priority.into(),
                );
                self.waiting.insert(index, caller);
            }
            None => {
                record.outcome = Outcome::Failed;
                self.measurement.failed += 1;
                self.measurement
                    .first_error
                    .get_or_insert_with(|| "HTTP 429: too many requests".to_owned());
                self.pass_turn(caller, at);
            }
        }
        self.measurement.records.push(record);
    }

    /// Sends what is due by `now`, and returns when the next request is.
    fn send_due(
        &mut self,
        callers: &mut Peekable<impl Iterator<Item = Caller>>,
        most: usize,
        plan: &TrialPlan,
        now: f64,
    ) -> f64 {
        // A user who was turned away comes back a step later.
        let (failed, users) = (self.measurement.failed, plan.load.in_flight());
        while self.measurement.records.len() < most {
            let busy = self.waiting.len() + self.pausing.len() + self.measurement.failed - failed;
            let newcomer_s = callers.peek().and_then(|caller| match users {
                Some(users) => (busy < users as usize).then_some(now),
                None => plan.load.rate().map(|rate| caller.unit_time / rate),
            });
            let turn_s = self
                .pausing
                .first_key_value()
                .map(|((bits, _), _)| f64::from_bits(*bits));
            let due_s = newcomer_s
                .into_iter()
                .chain(turn_s)
                .fold(f64::INFINITY, f64::min);
            if due_s > now {
                return due_s;
            } else if turn_s == Some(due_s)
                && let Some((_, caller)) = self.pausing.pop_first()
            {
                self.send(caller, due_s);
            } else if let Some(caller) = callers.next() {
                match caller.delay_s {
                    0.0 => self.send(caller, due_s),
                    delay_s => self.pause(caller, due_s + delay_s),
                }
            }
        }
        f64::INFINITY
    }

    fn load(&mut self, schedule: Schedule, plan: &TrialPlan, watch: Watch<'_>) {
        let (mut callers, mut answered) = (schedule.callers.peekable(), Vec::new());
        let (mut now, mut peak_running, mut peak_waiting, mut peak_kv) = (0.0, 0, 0, 0.0f64);
        let (mut chunks, mut tokens) = (0u64, 0u64);
        loop {
            let next_s = self.send_due(&mut callers, schedule.most, plan, now);
            if self.scheduler.is_idle() && next_s.is_infinite() {
                break;
            } else if self.scheduler.is_idle() {
                now = next_s;
                continue;
            }
            let batch = self.scheduler.schedule();
            (peak_running, peak_waiting) = (
                peak_running.max(self.scheduler.running()),
                peak_waiting.max(self.scheduler.waiting()),
            );
            peak_kv = peak_kv.max(self.scheduler.kv_usage());
            let step_s = self.hardware.step_s(&batch);
            if batch.decodes > 0 {
                Silence {
                    start_s: now,
                    length_s: step_s as f32,
                }
                .keep_if_long(&mut self.measurement.silences);
                self.measurement.gaps.add(
                    step_s as f32,
                    if now >= plan.ramp_s {
                        batch.decodes.into()
                    } else {
                        0
                    },
                );
            }
            now += step_s;
            let (hardware, measurement) = (&mut *self.hardware, &mut self.measurement);
            self.scheduler.complete(
                || hardware.accepted_tokens(),
                |sequence, new| {
                    let record = &mut measurement.records[sequence.tag.0];
                    (record.chunks, chunks, tokens) =
                        (record.chunks + 1, chunks + 1, tokens + u64::from(new));
                    let heard_s =
                        std::mem::replace(&mut record.e2el_s, (now - sequence.tag.1) as f32);
                    if let Some(totals) = measurement.classes.get_mut(usize::from(record.class))
                        && record.chunks > 1
                        && now >= plan.ramp_s
                    {
                        totals.gaps.add(record.e2el_s - heard_s, 1);
                    }
                    if record.chunks == 1 {
                        record.ttft_s = record.e2el_s;
                    }
                    if sequence.is_finished() {
                        (record.output_tokens, record.outcome) =
                            (sequence.emitted.min(record.asked_tokens), Outcome::Ok);
                        measurement.completed += 1;
                        answered.push(sequence.tag.0);
                    }
                },
            );
            for index in answered.drain(..) {
                if let Some(caller) = self.waiting.remove(&index) {
                    self.measurement.count_asked(&caller.drawn().shape);
                    self.pass_turn(caller, now);
                }
            }
            self.measurement.elapsed_s = now;
            if watch(&self.measurement) {
                break;
            }
        }
        let counters = self.scheduler.counters();
        if self.hardware.is_transparent() {
            self.measurement.counts = ServerCounts {
                prompt_tokens: Some(counters.prompt_tokens as f64),
                cache_queries: Some(counters.cache_queries as f64),
                cache_hits: Some(counters.cache_hits as f64),
                preemptions: Some(counters.preemptions as f64),
                peak_running: Some(peak_running as f64),
                peak_waiting: Some(peak_waiting as f64),
                peak_kv_usage: Some(peak_kv),
                mean_step_tokens: Some(counters.step_tokens as f64 / counters.steps.max(1) as f64),
                acceptance_length: (tokens > chunks).then(|| tokens as f64 / chunks as f64),
                ..ServerCounts::default()
            };
        }
    }
}

/// `L` is the slot that it holds for as long as it exists.
pub struct VirtualServer<H, L> {
    _slot: L,
    hardware: H,
    workloads: Vec<Workload>,
    limits: Option<EngineLimits>,
}

/// What a reset and a shutdown are charged.
const RESET_S: f64 = 0.3;
const SHUTDOWN_S: f64 = 3.0;

async fn spend(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

impl<H: Hardware, L> VirtualServer<H, L> {
    pub fn new(hardware: H, workloads: Vec<Workload>, slot: L) -> VirtualServer<H, L> {
        VirtualServer {
            _slot: slot,
            hardware,
            workloads,
            limits: None,
        }
    }
}

impl<H: Hardware, L> Server for VirtualServer<H, L> {
    async fn start(&mut self, candidate: &Candidate) -> Result<ServerInfo, Fault> {
        let (seconds, limits) = self.hardware.start(candidate)?;
        self.limits = Some(limits);
        spend(seconds).await;
        let told = self.hardware.is_transparent().then_some(limits);
        Ok(ServerInfo {
            max_seqs: told.map(|limits| limits.max_seqs),
            max_tokens: told.map(|limits| limits.max_tokens),
            kv_tokens: told.and_then(|limits| limits.kv_tokens),
            offloaded_tokens: limits.offloaded_tokens,
            ranks: limits.ranks,
            long_prefill: limits.long_prefill,
            block_size: told.map(|limits| limits.block_size),
            drafts: told.map_or(0, |limits| limits.drafts),
            unusual_graph: told.and_then(|limits| limits.unusual_graph),
            scheduling: told.map(|limits| limits.scheduling),
            by_priority: told.is_some_and(|limits| limits.by_priority),
            ..ServerInfo::default()
        })
    }

    async fn start_shared(&mut self, launch: &Candidate) -> Result<ServerInfo, Fault> {
        self.start(launch).await
    }

    /// The hardware is not told, so it keeps the launch's graphs, as the limits keep its KV cache.
    async fn set_limits(&mut self, variant: Variant) -> Result<(), Fault> {
        if let Some(limits) = &mut self.limits {
            let of_all = |each: Option<u64>| Some(each? as u32 * limits.ranks.max(1));
            (limits.max_seqs, limits.max_tokens) = (
                of_all(variant.seqs).unwrap_or(limits.max_seqs),
                of_all(variant.tokens).unwrap_or(limits.max_tokens),
            );
            limits.long_prefill = variant.long_prefill.map(|tokens| tokens as u32);
        }
        self.reset().await
    }

    async fn probe(&mut self, workload: usize) -> Result<(), Fault> {
        let plan = TrialPlan::counted(
            workload,
            crate::domain::Purpose::Alone,
            crate::domain::Load::Users(1),
            0,
            1,
        );
        self.run(&plan, &mut |_| false).await.map(drop)
    }

    async fn reset(&mut self) -> Result<(), Fault> {
        spend(RESET_S).await;
        Ok(())
    }

    async fn run(&mut self, plan: &TrialPlan, watch: Watch<'_>) -> Result<Measurement, Fault> {
        let limits = self.limits.ok_or_else(|| {
            Fault::new(
                crate::domain::FaultKind::Crash,
                "the server has not been started",
            )
        })?;
        let (measurement, priming_s) = VirtualEngine::run(
            &mut self.hardware,
            limits,
            &self.workloads[plan.workload],
            plan,
            watch,
        );
        spend(priming_s + measurement.elapsed_s).await;
        Ok(measurement)
    }

    async fn stop(&mut self) -> Option<GpuUse> {
        if self.limits.take().is_some() {
            spend(SHUTDOWN_S).await;
        }
        None
    }
}
