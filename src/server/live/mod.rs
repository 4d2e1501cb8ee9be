//! The `Server` that users get: a process that we start, or a URL that someone else serves.

mod launch;
mod quality;

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::control::Control;
use super::gpus::Monitor;
use super::pool::Lease;
use super::process::Process;
use super::session::Session;
use super::tokenizer::{ModelTokenizer, ModelTokenizers};
use crate::config::{Sweep, Target};
use crate::domain::{
    Candidate, Cause, Fault, FaultKind, GpuUse, Measurement, Purpose, Server, ServerInfo, Stop,
    TrialPlan, Variant, Watch,
};
use crate::engine::Knob;
use crate::engine::{DEFAULT, Engine, Plugin};
use crate::load::count_warnings;
use crate::store::read_log;
use crate::workload::{Bodies, Workload};

/// What all the servers of one run share.
pub struct Site {
    pub sweep: Sweep,
    pub workloads: Vec<Workload>,
    pub model_tokenizers: ModelTokenizers,
    pub stop: Stop,
    /// Shows a line of progress.
    pub note: Box<dyn Fn(&str)>,
}

pub struct LiveServer {
    site: Rc<Site>,
    lease: Lease,
    /// The one whose log and routes the present server has.
    engine: &'static dyn Engine,
    log: PathBuf,
    /// Where the present process's part of the log begins.
    log_start: u64,
    download_s: f64,
    process: Option<Process>,
    plugin: Option<Box<dyn Plugin>>,
    /// Of the process: its address, and the first of its names.
    url: String,
    served_name: String,
    session: Option<Session>,
    info: ServerInfo,
    model_tokenizers: Vec<Rc<ModelTokenizer>>,
    bodies: HashMap<usize, Arc<[Bodies]>>,
    monitor: Monitor,
    warnings: Vec<String>,
}

fn set_up(error: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::SetUp, format!("{error:#}"))
}

/// Runs `work` unless the process ends first.
async fn while_alive<T>(
    process: &mut Option<Process>,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let Some(process) = process else {
        return work.await;
    };
    tokio::select! {
        outcome = work => outcome,
        ending = process.ended() => Err(Fault::new(FaultKind::Crash, ending.description)),
    }
}

impl LiveServer {
    pub fn new(site: Rc<Site>, lease: Lease, log: PathBuf) -> LiveServer {
        LiveServer {
            site,
            lease,
            engine: DEFAULT,
            log,
            log_start: 0,
            download_s: 0.0,
            process: None,
            plugin: None,
            url: String::new(),
            served_name: String::new(),
            session: None,
            info: ServerInfo::default(),
            model_tokenizers: Vec::new(),
            bodies: HashMap::new(),
            monitor: Monitor::default(),
            warnings: Vec::new(),
        }
    }

    /// Looks behind a fault, or behind failed requests, for a server that has died.
    async fn autopsy(&mut self, fault: Option<Fault>) -> Option<Fault> {
        let hung = fault
            .as_ref()
            .is_some_and(|fault| fault.kind == FaultKind::Hang);
        let (Some(process), Some(session)) = (&mut self.process, &self.session) else {
            return fault;
        };
        // vLLM takes a moment to notice that its engine is gone.
        tokio::time::sleep(Duration::from_millis(if hung { 0 } else { 100 })).await;
        let dead = !hung
            && (fault
                .as_ref()
                .is_some_and(|fault| fault.kind == FaultKind::Crash)
                || !session.control.is_alive().await);
        if !dead {
            return fault;
        }
        let ending = tokio::time::timeout(Duration::from_secs(2), process.ended()).await;
        let how = ending.map_or("its engine died".to_owned(), |ending| ending.description);
        let mut fault = self.engine.phrases().explain(
            &read_log(&self.log, self.log_start),
            &format!("the server crashed ({how})"),
            FaultKind::Crash,
        );
        if fault.kind != FaultKind::OutOfMemory {
            fault.kind = FaultKind::Crash;
        }
        Some(fault)
    }

    async fn examined<T>(&mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        match outcome {
            Err(fault) => Err(self.autopsy(Some(fault.clone())).await.unwrap_or(fault)),
            ok => ok,
        }
    }
}

fn not_started() -> Fault {
    set_up("the server has not been started and probed")
}

fn unwritable(error: std::io::Error) -> Fault {
    set_up(format!("cannot write the plugin's files: {error}")).because(Cause::Plugin)
}

impl Server for LiveServer {
    async fn start(&mut self, candidate: &Candidate) -> Result<ServerInfo, Fault> {
        let site = Rc::clone(&self.site);
        let sweep = &site.sweep;
        self.engine = sweep.interface_of(candidate);
        let reach = async {
            let Target::Url(endpoint) = &sweep.target else {
                return self.start_process(candidate).await;
            };
            let control = Control::of(endpoint, &sweep.secrets)
                .map_err(set_up)?
                .expecting(candidate.engine);
            control.check_backends(sweep.startup_timeout_s).await?;
            let model = control.choose_model(
                &candidate.model,
                &control.wait_for_models(sweep.startup_timeout_s).await?,
            )?;
            Ok((control, model))
        };
        let load_model_tokenizers = async {
            let mut model_tokenizers = Vec::new();
            for workload in &site.workloads {
                model_tokenizers.push(
                    site.model_tokenizers
                        .get(sweep, candidate, &workload.spec, true)
                        .await,
                );
            }
            Ok(model_tokenizers)
        };
        let ((control, model), model_tokenizers) = tokio::try_join!(reach, load_model_tokenizers)?;
        self.model_tokenizers = model_tokenizers;
        self.info = self.describe(&control, candidate, model.context).await?;
        self.warnings
            .extend(self.lease.neighbours.iter().map(|neighbour| {
                format!("measured on a shared GPU, so the rates may be too low: {neighbour}")
            }));
        let may_reset = !matches!(&sweep.target, Target::Url(endpoint) if !endpoint.reset_cache);
        let mut session = Session::new(control, model.id, sweep.stall_timeout_s, may_reset);
        session.kv_tokens = self
            .info
            .kv_tokens
            .map(|own| own.max(self.info.offloaded_tokens));
        self.session = Some(session);
        self.monitor.sample(&self.lease.gpus);
        Ok(self.info.clone())
    }

    async fn start_shared(&mut self, launch: &Candidate) -> Result<ServerInfo, Fault> {
        let (plugin, loading) = launch
            .engine()
            .install_plugin(&self.log.with_extension("plugin"), launch)
            .map_err(unwritable)?;
        self.plugin = Some(plugin);
        match self.start(&loading).await {
            Err(fault)
                if self
                    .plugin
                    .as_ref()
                    .is_some_and(|it| it.is_blamed(&fault.message)) =>
            {
                Err(fault.because(Cause::Plugin))
            }
            outcome => outcome,
        }
    }

    async fn set_limits(&mut self, variant: Variant) -> Result<(), Fault> {
        self.plugin
            .as_mut()
            .ok_or_else(not_started)?
            .request(variant)
            .map_err(unwritable)?;
        self.reset().await?;
        let answered = self
            .plugin
            .as_ref()
            .ok_or_else(not_started)?
            .check_answers();
        answered.map_err(
            |reason| match (self.engine.phrases().stated_limit)(&reason) {
                Some(limit) => Fault::new(
                    FaultKind::Refused,
                    format!("{reason}; raise {}", Knob::MaxTokens),
                )
                .because(limit),
                None => set_up(reason).because(Cause::Plugin),
            },
        )
    }

    async fn probe(&mut self, index: usize) -> Result<(), Fault> {
        let (site, model_tokenizer) = (
            Rc::clone(&self.site),
            Rc::clone(self.model_tokenizers.get(index).ok_or_else(not_started)?),
        );
        let workload = &site.workloads[index];
        if let Some(misfit) = self
            .info
            .max_model_len
            .and_then(|context| workload.misfit(context))
        {
            return Err(set_up(misfit));
        }
        let prefix = workload
            .primers(None, None)
            .first()
            .map(|primer| primer.prefix);
        if let Some((prefix, block)) = prefix
            .zip(self.info.block_size)
            .filter(|(prefix, block)| prefix < block)
        {
            self.warnings.push(format!(
                "no cache hit is possible: the shared prefix of {prefix} tokens is \
                 shorter than the server's block of {block}"
            ));
        }
        let session = self.session.as_mut().ok_or_else(not_started)?;
        // A server of ours that has listed its models is ready, so a refusal then means that it has died.
        let patience_s = if self.process.is_some() {
            site.sweep.startup_timeout_s.min(30.0)
        } else {
            site.sweep.startup_timeout_s
        };
        let bodies = while_alive(
            &mut self.process,
            session.probe(workload, &model_tokenizer, patience_s),
        )
        .await;
        let bodies = self.examined(bodies).await?;
        self.bodies.insert(index, bodies);
        Ok(())
    }

    async fn reset(&mut self) -> Result<(), Fault> {
        let sample = self.bodies.values().next().map(|bodies| &bodies[0]);
        let outcome = while_alive(
            &mut self.process,
            self.session.as_mut().ok_or_else(not_started)?.reset(sample),
        )
        .await;
        self.examined(outcome).await
    }

    async fn run(&mut self, plan: &TrialPlan, watch: Watch<'_>) -> Result<Measurement, Fault> {
        let site = Rc::clone(&self.site);
        let (workload, bodies) = (
            &site.workloads[plan.workload],
            self.bodies.get(&plan.workload).ok_or_else(not_started)?,
        );
        let trial = self.session.as_mut().ok_or_else(not_started)?.run(
            workload,
            bodies,
            plan,
            watch,
            || self.monitor.sample(&self.lease.gpus),
        );
        let outcome = while_alive(&mut self.process, trial).await;
        let mut measurement = self.examined(outcome).await?;
        if measurement.failed > 0
            && let Some(fault) = self.autopsy(None).await
        {
            return Err(fault);
        }
        measurement.counts.mean_power_w = self.monitor.take_mean_power_w();
        if matches!(plan.purpose, Purpose::Calibrate | Purpose::Decide) {
            self.warnings.extend(count_warnings(
                &measurement,
                workload,
                &self.model_tokenizers[plan.workload].name,
            ));
        }
        Ok(measurement)
    }

    async fn profile(&mut self, on: bool) -> Result<(), Fault> {
        self.session
            .as_ref()
            .ok_or_else(not_started)?
            .control
            .profile(on)
            .await
    }

    async fn score(&mut self) -> Result<Result<f64, String>, Fault> {
        let score = self.run_quality_command().await;
        // A server that died under it is a fault, and says nothing about its answers.
        match self.autopsy(None).await {
            Some(fault) => Err(fault),
            None => Ok(score),
        }
    }

    fn take_warnings(&mut self) -> Vec<String> {
        self.warnings
            .drain(..)
            .chain(
                self.session
                    .iter_mut()
                    .flat_map(|session| session.warnings.drain(..)),
            )
            .collect()
    }

    fn gpu_use(&self) -> Option<GpuUse> {
        self.monitor.summary()
    }

    async fn stop(&mut self) -> Option<GpuUse> {
        self.warnings = self.take_warnings();
        (self.session, self.bodies) = (None, HashMap::new());
        let _until_the_server_is_gone = self.plugin.take();
        let survivors = self.process.take()?.stop(&self.site.stop).await;
        if !survivors.is_empty() {
            self.warnings.push(format!(
                "processes {survivors:?} of the server survived SIGKILL; they may be \
                 stuck in the GPU's driver"
            ));
        }
        // The driver frees memory a little after the process has gone, and a restart in this slot needs it.
        for _ in 0..120 {
            if self.site.stop.signal().is_some() || self.lease.has_memory_back() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        std::mem::take(&mut self.monitor).summary()
    }
}
