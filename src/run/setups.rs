//! A sweep's candidates on GPUs that are not at hand.

use anyhow::{Context, Result, anyhow, bail};

use super::prepare::{Prepared, prepare};
use crate::conclude::predicted::Setup;
use crate::config::{Hardware, Sweep, Target};
use crate::domain::{Candidate, Metric};
use crate::engine::Knob;
use crate::model::{Architecture, Device, Memory, Room};
use crate::policy::auto::all_setups;
use crate::server::model_files;
use crate::space::Auto;

/// Under a limit on ITL, vLLM's own tokens in a step are nearly always too many.
const SMALL_STEPS: [u64; 3] = [256, 512, 1024];

/// Of the network it uses only the models' configs, so a dataset's text is counted by a tokenizer only if that is here already.
pub async fn prepare_to_predict(mut sweep: Sweep) -> Result<Prepared> {
    if let Target::Url(_) = sweep.target {
        bail!(
            "a server by URL has no flags to predict from; remove `server.url`, and add `sweep: auto`"
        );
    }
    let words = sweep.candidates[0]
        .engine()
        .contract()
        .program
        .map(str::to_owned)
        .into();
    sweep.target = Target::Command {
        words,
        stop_words: None,
    };
    for candidate in &sweep.models() {
        let (model, config) = (
            &candidate.model,
            model_files(&sweep, candidate, true).config().await,
        );
        let config =
            config.with_context(|| format!("a prediction needs the config.json of {model}"))?;
        config
            .architecture
            .map_err(|reason| anyhow!("{model} cannot be predicted: {reason}"))?;
    }
    prepare(sweep, false).await
}

impl Prepared {
    fn architecture_of(&self, model: &str) -> Option<&Architecture> {
        self.configs.get(model)?.architecture.as_ref().ok()
    }

    /// With no more context than the traffic needs, where the model's own would not fit.
    fn shortened(&self, mut candidate: Candidate, device: &Device) -> Candidate {
        let memory = self
            .architecture_of(&candidate.model)
            .and_then(|model| Memory::of(model, device, &candidate).ok());
        let longest = self
            .workloads
            .iter()
            .flatten()
            .map(|it| u64::from(it.longest().0) + u64::from(it.longest().1));
        let needed = longest.max().unwrap_or(1).next_multiple_of(1024);
        let is_shorter = self
            .architecture_of(&candidate.model)
            .and_then(|it| it.context)
            > Some(needed);
        if is_shorter
            && !candidate.has(Knob::MaxLen)
            && memory.is_some_and(|it| it.room != Room::Enough)
        {
            candidate.set(Knob::MaxLen, needed);
        }
        candidate
    }

    /// `sweep` has one server.
    fn chosen_by(&self, sweep: &Sweep, hardware: &Hardware) -> Vec<Candidate> {
        let (Some(auto), baseline) = (&sweep.auto, &sweep.candidates[0]) else {
            return sweep.candidates.clone();
        };
        let auto = Auto {
            gpus: hardware.count,
            device: Some(hardware.device()),
            model: self.architecture_of(&baseline.model).cloned(),
            checkpoints: auto
                .checkpoints
                .keys()
                .map(|name| (name.clone(), self.architecture_of(name).cloned()))
                .collect(),
            ..auto.clone()
        };
        let mut all = all_setups(&auto, baseline);
        if self
            .sweep
            .workloads
            .iter()
            .any(|it| it.slo.bounds(Metric::Itl))
            && !auto.fixes(Knob::MaxTokens)
        {
            let smaller = |(mut it, tokens): (Candidate, u64)| {
                it.set(Knob::MaxTokens, tokens);
                it.id = format!("{}_{}-{tokens}", it.id, Knob::MaxTokens.label());
                it
            };
            all.extend(
                all.clone()
                    .into_iter()
                    .flat_map(|it| SMALL_STEPS.map(|tokens| (it.clone(), tokens)))
                    .map(smaller),
            );
        }
        // What does not fit is judged again once its context has been shortened.
        for candidate in &mut all {
            candidate.invalid = candidate.refusal();
        }
        all
    }

    pub fn setups(&self, machines: &[Hardware]) -> Vec<Setup<'_>> {
        let (mut setups, servers) = (Vec::new(), self.sweep.by_server());
        for hardware in machines {
            let candidates = servers.iter().flat_map(|it| self.chosen_by(it, hardware));
            setups.extend(candidates.filter_map(|candidate| {
                let (model, device) = (self.architecture_of(&candidate.model)?, hardware.device());
                Some(Setup {
                    model,
                    candidate: self.shortened(candidate, &device),
                    device,
                })
            }));
        }
        setups
    }
}
