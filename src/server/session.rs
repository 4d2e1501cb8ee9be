//! Measuring a server that is up: draining, resetting, priming, and running one trial.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use reqwest::Method;
use tokio::time::{Instant, sleep};

use super::control::Control;
use crate::domain::{Fault, FaultKind, Load, Measurement, ServerCounts, TrialPlan, Watch, mix};
use crate::load::Failure;
use crate::load::{self, Breakdown, LoadRun, Pace};
use crate::workload::{Bodies, Caller, Keys, Workload};
use futures_util::future::try_join_all;

/// Each reading of `/metrics` costs vLLM's API server a few milliseconds.
const SAMPLE_EVERY: Duration = Duration::from_secs(1);

/// Enough to keep a server's prefill busy, and few enough for a gateway that limits open requests.
const PRIMERS_AT_ONCE: usize = 16;

pub struct Session {
    pub control: Control,
    /// The name that requests use.
    pub model: String,
    pub stall_timeout_s: f64,
    pub may_reset: bool,
    pub warnings: Vec<String>,
    /// The size of the server's KV cache, where it is known.
    pub kv_tokens: Option<u64>,
    /// Random, so that no prompt repeats one of an earlier run that is still in a running server's cache.
    next_serial: u64,
    /// What others had running on the server before we came.
    foreign_load: Option<f64>,
    reset_checked: bool,
    /// Whether the last trial left requests to be cancelled.
    cancelled: bool,
}

fn brief(workload: &Workload) -> Caller {
    let mut drawn = workload.sample();
    drawn.shape.output = workload.short_output(1);
    Caller::new(vec![drawn])
}

impl Session {
    pub fn new(control: Control, model: String, stall_timeout_s: f64, may_reset: bool) -> Session {
        let next_serial = rand::random::<u64>() >> 8;
        Session {
            control,
            model,
            stall_timeout_s,
            may_reset,
            warnings: Vec::new(),
            kv_tokens: None,
            next_serial,
            foreign_load: None,
            reset_checked: false,
            cancelled: false,
        }
    }

    pub(super) fn warn(&mut self, text: String) {
        self.warnings.push(text);
    }

    /// Call after a load run, so that no later prompt repeats one of its `sent`.
    pub fn skip_serials(&mut self, sent: usize) {
        // The load thread may have sent a few more than it reported.
        self.take_serials(sent as u64 + 50_000);
    }

    fn take_serials(&mut self, count: u64) -> u64 {
        self.next_serial += count;
        self.next_serial - count
    }

    /// Keys that no earlier request had, with room for so many callers.
    fn fresh_keys(&mut self, callers: u64) -> Keys {
        let first_serial = self.take_serials(callers.max(1));
        Keys {
            trial: mix(first_serial, 0),
            first_serial,
        }
    }

    /// One request outside a trial, with fresh tokens. Returns the server's prompt count.
    pub(super) async fn ask(
        &mut self,
        bodies: &Bodies,
        caller: &Caller,
    ) -> Result<Option<u32>, Unanswered> {
        let keys = self.fresh_keys(1);
        self.send(
            &self.control,
            bodies,
            caller,
            keys,
            &Cell::new(Instant::now()),
        )
        .await
    }

    /// `last_token` is shared by requests that wait for each other.
    async fn send(
        &self,
        to: &Control,
        bodies: &Bodies,
        caller: &Caller,
        keys: Keys,
        last_token: &Cell<Instant>,
    ) -> Result<Option<u32>, Unanswered> {
        let (url, body) = (
            to.connection.generation_url(bodies.api),
            bodies.body(caller, keys),
        );
        let stalled = async {
            while last_token.get().elapsed().as_secs_f64() < self.stall_timeout_s {
                sleep(Duration::from_millis(100)).await;
            }
        };
        // Tokens beyond the longest answer are no sign of progress.
        let (longest, mut chunks) = (2 * u64::from(bodies.workload.longest().1) + 100, 0);
        let endless = Cell::new(false);
        let on_token = || {
            chunks += 1;
            endless.set(chunks > longest);
            if !endless.get() {
                last_token.set(Instant::now());
            }
        };
        tokio::select! {
            outcome = load::send_once(&to.client, (&url, bodies.api), body, on_token) => outcome.map_err(Unanswered::Failed),
            () = stalled => Err(if endless.get() { Unanswered::Endless } else { Unanswered::Stalled }),
        }
    }

    /// Waits for cancelled requests to leave the server. One that is shared, or whose gauges lag, may never show zero.
    async fn drain(&mut self) {
        let (began, mut least, mut last_fall) = (Instant::now(), f64::INFINITY, Instant::now());
        while let Some(busy) = self.control.gauges().await.and_then(|gauges| gauges.busy()) {
            if busy < least {
                (least, last_fall) = (busy, Instant::now());
            }
            let usual = *self
                .foreign_load
                .get_or_insert(if self.cancelled { 0.0 } else { busy });
            if busy <= 1.5 * usual
                || last_fall.elapsed().as_secs_f64() > self.stall_timeout_s.min(10.0)
                || began.elapsed().as_secs() > 600
            {
                return self.cancelled = false;
            }
            sleep(Duration::from_millis(20).max(began.elapsed() / 10)).await;
        }
    }

    /// With `sample`, a reset that does not say how it went can be checked.
    pub async fn reset(&mut self, sample: Option<&Bodies>) -> Result<(), Fault> {
        self.drain().await;
        // Without gauges, the answer to a request sent now shows that the queue before it is gone.
        if let Some(bodies) = sample
            && std::mem::take(&mut self.cancelled)
        {
            let _ = self.ask(bodies, &brief(&bodies.workload)).await;
        }
        if !self.may_reset {
            return Ok(());
        }
        let trouble = match self.call_reset().await? {
            Ok(Some(true)) => None,
            Ok(Some(false)) => Some("it stayed busy".to_owned()),
            Err(status) => {
                let advice = self.control.engine().contract().reset_advice;
                Some(format!("it answered {status}; {advice}"))
            }
            Ok(None) if std::mem::replace(&mut self.reset_checked, true) => None,
            Ok(None) => self
                .reset_is_ignored(sample)
                .await?
                .then(|| "a prompt was still cached afterwards".to_owned()),
        };
        if let Some(trouble) = trouble {
            self.warn(format!(
                "the prefix cache could not be reset: {trouble}. Prompts never \
                 repeat, so results still hold"
            ));
        }
        Ok(())
    }

    /// The server's word on the reset, if it gives one, or the status with which it refused.
    async fn call_reset(&self) -> Result<Result<Option<bool>, u16>, Fault> {
        let each = try_join_all(
            self.control
                .replicas()
                .iter()
                .map(|replica| self.reset_one(replica)),
        )
        .await?;
        Ok(each
            .into_iter()
            .find(|answer| *answer != Ok(Some(true)))
            .unwrap_or(Ok(Some(true))))
    }

    async fn reset_one(&self, replica: &Control) -> Result<Result<Option<bool>, u16>, Fault> {
        for attempt in 1..=4 {
            match replica
                .call(
                    Method::POST,
                    replica.engine().contract().reset_cache,
                    None,
                    Duration::from_secs_f64(self.stall_timeout_s),
                )
                .await
            {
                Ok(reply) if reply.status >= 300 => return Ok(Err(reply.status)),
                Ok(reply) if reply.json()["success"] != false => {
                    return Ok(Ok(reply.json()["success"].as_bool()));
                }
                Err(error) if error.is_timeout() => {
                    return Err(Fault::new(
                        FaultKind::Hang,
                        "the server hung: it did not answer a cache reset",
                    ));
                }
                Err(error) if attempt > 1 => {
                    return Err(Fault::new(
                        FaultKind::Crash,
                        format!("the server stopped answering: {}", load::describe(&error)),
                    ));
                }
                _ => sleep(Duration::from_millis(50 * attempt)).await,
            }
        }
        Ok(Ok(Some(false)))
    }

    /// Older releases answer an empty 200 whatever happened, so a prompt is sent on both sides of a reset.
    async fn reset_is_ignored(&mut self, sample: Option<&Bodies>) -> Result<bool, Fault> {
        let Some(bodies) = sample else {
            return Ok(false);
        };
        let (canary, keys) = (brief(&bodies.workload), self.fresh_keys(1));
        let mut hits = Vec::new();
        for _ in 0..2 {
            if self
                .control
                .gauges()
                .await
                .and_then(|gauges| gauges.cache_hits)
                .is_none()
            {
                return Ok(false);
            }
            let _ = self
                .send(
                    &self.control.replicas()[0],
                    bodies,
                    &canary,
                    keys,
                    &Cell::new(Instant::now()),
                )
                .await;
            let _ = self.call_reset().await?;
            hits.push(
                self.control
                    .gauges()
                    .await
                    .and_then(|gauges| gauges.cache_hits),
            );
        }
        Ok(hits[1] > hits[0])
    }

    /// Puts the shared prefixes and the histories in the cache, and returns the run that uses them.
    pub async fn primed_run(
        &mut self,
        workload: &Workload,
        bodies: &Arc<[Bodies]>,
        plan: &TrialPlan,
        pace: Pace,
    ) -> Result<LoadRun, Fault> {
        let schedule = workload.schedule(plan, self.kv_tokens);
        let (keys, last_token) = (
            self.fresh_keys(schedule.spent_numbers),
            Cell::new(Instant::now()),
        );
        // In a fleet that has run for a while, a prefix has been to every replica that gets requests for it.
        let replicas = self
            .control
            .replicas()
            .iter()
            .filter(|_| self.control.replicas().len() > 1);
        let prefixes = schedule
            .primers
            .iter()
            .filter(|it| it.drawn().shape.conversation == 0);
        let direct = prefixes.flat_map(|primer| replicas.clone().map(move |to| (to, primer)));
        let routed = schedule
            .primers
            .iter()
            .map(|primer| (&self.control, primer));
        let mut answers = stream::iter(direct.chain(routed))
            .map(|(to, primer)| {
                self.send(
                    to,
                    &bodies[usize::from(primer.drawn().shape.class)],
                    primer,
                    keys,
                    &last_token,
                )
            })
            .buffered(PRIMERS_AT_ONCE);
        while let Some(answer) = answers.next().await {
            // A primer that fails is not the place to give up: the trial will show why.
            if let Err(Unanswered::Stalled) = answer {
                return Err(self.stalled());
            }
        }
        Ok(LoadRun {
            connection: self.control.connection.clone(),
            bodies: Arc::clone(bodies),
            callers: schedule.callers,
            most: schedule.most,
            pace,
            keys,
            ramp_s: plan.ramp_s,
            stall_timeout_s: self.stall_timeout_s,
            keep_details: false,
        })
    }

    /// `on_sample` is called about once a second while the load runs.
    pub async fn run(
        &mut self,
        workload: &Workload,
        bodies: &Arc<[Bodies]>,
        plan: &TrialPlan,
        watch: Watch<'_>,
        mut on_sample: impl FnMut(),
    ) -> Result<Measurement, Fault> {
        let own_fault = |message: String| Fault::new(FaultKind::SetUp, message);
        load::raise_file_limit(plan.load.in_flight().unwrap_or(0) as usize)
            .map_err(|error| own_fault(error.to_string()))?;
        let pace = match plan.load {
            Load::Rate(rate) => Pace::Open { rate, cap: None },
            Load::Users(users) | Load::Saturate(users) => Pace::Closed(users as usize),
        };
        let run = self.primed_run(workload, bodies, plan, pace).await?;
        let (before, mut counts) = (self.control.gauges().await, ServerCounts::default());
        let sampling = async {
            let mut pause = SAMPLE_EVERY / 4;
            loop {
                sleep(pause).await;
                pause = SAMPLE_EVERY.min(pause * 3 / 2);
                on_sample();
                if before.is_some() {
                    self.control
                        .gauges()
                        .await
                        .inspect(|gauges| gauges.note_peaks(&mut counts));
                }
            }
        };
        let (mut measurement, _, breakdown) = tokio::select! {
            ended = run.run(watch) => ended,
            never = sampling => never,
        };
        self.skip_serials(measurement.records.len());
        self.cancelled = measurement.completed + measurement.failed < measurement.records.len();
        match breakdown {
            Some(Breakdown::Stalled(_)) => return Err(self.stalled()),
            // An overload that uses up our open files first is an overload all the same, but not one to blame on the server.
            Some(Breakdown::Client(_)) if measurement.completed > 0 => {
                measurement.client_pause_s = measurement.elapsed_s.max(1.0)
            }
            Some(Breakdown::Client(message)) => return Err(own_fault(message)),
            None => {}
        }
        match self.control.gauges().await.zip(before) {
            Some((after, before)) => after.note_gains(&before, &mut counts),
            // A router goes on without a replica, and the rate would be that of fewer.
            None => self.control.check_backends(0.0).await?,
        }
        measurement.counts = counts;
        if measurement.retried() > 0 {
            let all = self
                .control
                .replicas()
                .iter()
                .zip(&measurement.counts.replicas);
            let erring: Vec<String> = all
                .filter(|(_, own)| own.errors > 0.0)
                .map(|(it, _)| it.connection.url(""))
                .collect();
            self.warn(format!(
                "the router hid errors of {} by retrying them; they count against error-rate",
                erring.join(" and ")
            ));
        }
        Ok(measurement)
    }
}

/// Why a request outside a trial got no answer.
pub(super) enum Unanswered {
    Failed(Failure),
    Stalled,
    /// Its stream went on far beyond the tokens asked for.
    Endless,
}
