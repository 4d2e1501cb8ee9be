//! Starting a server's process, and learning what it is.

use super::{LiveServer, set_up};
use crate::config::Endpoint;
use crate::domain::{Candidate, Cause, Fault, FaultKind, ServerInfo, text};
use crate::engine::Knob;
use crate::load::Connection;
use crate::server::command::{self, Placement};
use crate::server::control::{Control, Listed};
use crate::server::download::Download;
use crate::server::{gpus, inputs, ports};
use crate::store::read_log;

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
        let port_text = port.to_string();
        let placement = Placement {
            port: &port_text,
            gpus: &gpus,
            id: &id,
        };
        let devices = self.lease.sets_devices.then_some(gpus.as_str());
        self.log_start = self.log.metadata().map_or(0, |file| file.len());
        let own_program = std::env::current_exe()?;
        let mut words =
            command::program(sweep, candidate, &placement, &own_program.to_string_lossy());
        words.extend(command::arguments(sweep, candidate, &placement));
        self.process =
            Some(command::spawn(sweep, candidate, &placement, &words, devices, &self.log).await?);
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
        self.url = format!("http://127.0.0.1:{port}");
        let sweep = &self.site.sweep;
        let endpoint = Endpoint {
            url: self.url.clone(),
            api_key_env: Some(self.engine.contract().key_variable.to_owned()),
            ..Endpoint::default()
        };
        let control = Connection::new(&endpoint, &sweep.secrets)
            .and_then(Control::new)
            .map_err(set_up)?
            .expecting(self.engine.contract().name);
        let Some(process) = &mut self.process else {
            return Err(set_up("the server was not started"));
        };
        let (mut download, note) = (Download::of(sweep, candidate), &self.site.note);
        let tell = |text: &str| note(&format!("{}: {text}", candidate.id));
        let models = tokio::select! {
            Ok(models) = control.wait_for_models(f64::INFINITY) => Ok(models),
            () = download.idle_for(sweep.startup_timeout_s, tell) => Err((
                format!("the server was not ready within {}; raise server.startup-timeout if \
                     it was still loading", text::duration(sweep.startup_timeout_s)),
                FaultKind::Refused,
            )),
            ending = process.ended() => Err((format!("the server did not start ({})", ending.description), if ending.killed { FaultKind::Crash } else { FaultKind::SetUp })),
        };
        self.download_s = download.lasted_s();
        let models = models.map_err(|(what, kind)| {
            let fault =
                self.engine
                    .phrases()
                    .explain(&read_log(&self.log, self.log_start), &what, kind);
            if process.never_ran {
                fault.because(Cause::Program)
            } else if kind == FaultKind::Refused && fault.message == what {
                fault.because(Cause::NotReady)
            } else {
                fault
            }
        })?;

        self.served_name = models
            .first()
            .map_or(&candidate.model, |model| &model.id)
            .clone();
        // A server in a container is not below our supervisor, and is known by its name alone.
        let (ours, others) = ports::listeners(port, process.root());
        let named = models.iter().find(|model| model.id == id);
        match (named, ours, others) {
            (Some(model), 0, 0..=1) | (Some(model), 1.., 0) => Ok((control, model.clone())),
            (Some(model), 0, _)
                if candidate.ranks() > 1 || candidate.number(Knob::ApiServers) > Some(1) =>
            {
                Ok((control, model.clone()))
            }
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
    ) -> Result<ServerInfo, Fault> {
        let (said, config) = control.info().await;
        if let Some((flag, asked, reported)) = control.engine().ignored_knob(&config, candidate)
            && self.process.is_some()
        {
            return Err(set_up(format!(
                "{flag} should be {asked}, but the server reports {reported}; give that value in the sweep file, or \
                 make server.command pass on its arguments, as \"$@\" does"
            )));
        }
        let logged = self.engine.kv_tokens(&read_log(&self.log, self.log_start));
        let ranks = candidate.ranks();
        let flagged = |knob| candidate.over_ranks(candidate.number(knob));
        let first_gpu = self.lease.gpus.first();
        Ok(ServerInfo {
            max_seqs: said.max_seqs.or(flagged(Knob::MaxSeqs)),
            max_tokens: said.max_tokens.or(flagged(Knob::MaxTokens)),
            max_model_len: context,
            kv_tokens: logged
                .map(|tokens| tokens.saturating_mul(ranks))
                .or(said.kv_tokens),
            drafts: said
                .drafts
                .max(candidate.drafts().unwrap_or(0).min(1 << 10)),
            offloaded_tokens: (self.site.sweep.sizes.as_ref())
                .and_then(|sizes| sizes.models.get(&candidate.model))
                .map_or(0, |model| model.offloaded_tokens(candidate)),
            ranks: (ranks as u32).max(said.ranks),
            scheduling: said.scheduling.or(Some(candidate.scheduling())),
            long_prefill: candidate.long_prefill(),
            download_s: self.download_s,
            inherited: inputs::inherited(&self.site.sweep, candidate),
            host: self.lease.node.clone(),
            gpus: self.lease.gpus.iter().map(|gpu| gpu.id.clone()).collect(),
            gpu_model: first_gpu.and_then(|gpu| gpu.model.clone()),
            driver: first_gpu
                .and_then(|gpu| gpu.uuid.as_ref())
                .and_then(|_| gpus::driver_version()),
            ..said
        })
    }
}
