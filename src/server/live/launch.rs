//! Starting a server's process, and learning what it is.

use super::{LiveServer, set_up};
use crate::config::{Endpoint, Target};
use crate::domain::{Candidate, Cause, Fault, FaultKind, ServerInfo, text};
use crate::load::Connection;
use crate::server::command::{self, Placement};
use crate::server::control::{Control, Listed};
use crate::server::guardian::Orders;
use crate::server::process::Process;
use crate::server::{gpus, ports};
use crate::vllm::{flags, log, variables};

impl LiveServer {
    /// Returns the port, and the name that only this server has.
    async fn spawn(&mut self, candidate: &Candidate) -> std::io::Result<(u16, String)> {
        let sweep = &self.site.sweep;
        let (port, id) = (
            ports::free_port()?,
            format!("{}-{:08x}", candidate.id, rand::random::<u32>()),
        );
        let gpus = self
            .lease
            .gpus
            .iter()
            .map(|gpu| gpu.id.as_str())
            .collect::<Vec<_>>()
            .join(",");
        let placement = Placement {
            port: &port.to_string(),
            gpus: &gpus,
            id: &id,
        };
        let expand = |words: Vec<String>| {
            words
                .iter()
                .map(|word| sweep.secrets.expand(word))
                .collect::<Vec<_>>()
        };
        let stop_words = if let Target::Command { stop_words, .. } = &sweep.target {
            stop_words.as_deref()
        } else {
            None
        };
        let orders = Orders {
            words: expand(command::words(
                sweep,
                candidate,
                &placement,
                &std::env::current_exe()?.to_string_lossy(),
            )),
            stop_words: stop_words.map(|words| expand(command::fill(words, &placement))),
            log: std::path::absolute(&self.log)?,
            secrets: sweep.secrets.values(),
        };
        let mut env = Vec::from(
            variables::FOR_MEASURING.map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        env.extend(
            candidate
                .env
                .iter()
                .map(|(name, value)| (name.clone(), sweep.secrets.expand(value)))
                .chain(sweep.secrets.variables()),
        );
        if self.lease.sets_devices {
            env.extend([
                ("CUDA_VISIBLE_DEVICES".to_owned(), gpus.clone()),
                ("CUDA_DEVICE_ORDER".to_owned(), "PCI_BUS_ID".to_owned()),
            ]);
        }
        // A variable swept to null must not be inherited.
        let swept_away = candidate
            .swept
            .iter()
            .filter(|(_, value)| value.is_null())
            .filter_map(|(key, _)| key.strip_prefix("env."));
        let unset: Vec<&str> = swept_away.chain([variables::PORT]).collect();
        self.log_start = self.log.metadata().map_or(0, |file| file.len());
        let dir = if sweep.dir.is_dir() {
            &sweep.dir
        } else {
            std::path::Path::new(".")
        };
        self.process = Some(Process::spawn(&orders, dir, &env, &unset).await?);
        Ok((port, id))
    }

    pub(super) async fn start_process(
        &mut self,
        candidate: &Candidate,
    ) -> Result<(Control, Listed), Fault> {
        let (port, id) = self
            .spawn(candidate)
            .await
            .map_err(|error| set_up(format!("cannot start the server: {error}")))?;
        let sweep = &self.site.sweep;
        let endpoint = Endpoint {
            url: format!("http://127.0.0.1:{port}"),
            api_key_env: Some(variables::API_KEY.to_owned()),
            ..Endpoint::default()
        };
        let control = Connection::new(&endpoint, &sweep.secrets)
            .and_then(Control::new)
            .map_err(set_up)?;
        let Some(process) = &mut self.process else {
            return Err(set_up("the server was not started"));
        };
        let models = tokio::select! {
            models = control.wait_for_models(sweep.startup_timeout_s) => models.map_err(|_| {
                (format!("the server was not ready within {}; raise server.startup-timeout if \
                     it was still loading", text::duration(sweep.startup_timeout_s)), FaultKind::Refused)
            }),
            ending = process.ended() => Err((format!("the server did not start ({})", ending.description), if ending.killed { FaultKind::Crash } else { FaultKind::SetUp })),
        };
        let models = models.map_err(|(what, kind)| {
            let fault = log::explain(&log::read_from(&self.log, self.log_start), &what, kind);
            if process.never_ran {
                fault.because(Cause::Program)
            } else {
                fault
            }
        })?;

        // A server in a container is not below our guardian, and is known by its name alone.
        let (ours, others) = ports::listeners(port, process.root());
        let named = models.iter().find(|model| model.id == id);
        match (named, ours, others) {
            (Some(model), 0, 0..=1) | (Some(model), 1.., 0) => Ok((control, model.clone())),
            (Some(model), 0, _) if candidate.ranks() > 1 => Ok((control, model.clone())),
            (None, 1.., 0) => control
                .choose_model(&candidate.model, &models)
                .map(|model| (control, model)),
            _ => Err(Fault::new(
                FaultKind::PortTaken,
                format!("another server answers on port {port}"),
            )),
        }
    }

    pub(super) async fn describe(
        &self,
        control: &Control,
        candidate: &Candidate,
        context: Option<u32>,
    ) -> ServerInfo {
        let said = control.info().await;
        let ranks = candidate.ranks();
        let flagged = |flag| u32::try_from(candidate.number(flag)?.checked_mul(ranks)?).ok();
        let first_gpu = self.lease.gpus.first();
        ServerInfo {
            max_seqs: said.max_seqs.or(flagged(flags::MAX_SEQS)),
            max_tokens: said.max_tokens.or(flagged(flags::MAX_TOKENS)),
            max_model_len: context,
            kv_tokens: said
                .kv_tokens
                .or_else(|| log::kv_tokens(&log::read_from(&self.log, self.log_start))),
            host: self
                .process
                .as_ref()
                .and(std::env::var("SLURMD_NODENAME").ok()),
            gpus: self.lease.gpus.iter().map(|gpu| gpu.id.clone()).collect(),
            gpu_model: first_gpu.and_then(|gpu| gpu.model.clone()),
            driver: first_gpu
                .and_then(|gpu| gpu.model.as_ref())
                .and_then(|_| gpus::driver_version()),
            ..said
        }
    }
}
