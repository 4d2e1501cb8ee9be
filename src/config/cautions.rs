//! Set-ups that vLLM would refuse, or that would give a misleading number.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::sweep::Sweep;
use crate::domain::{Candidate, Metric};
use crate::engine::Knob;
use crate::engine::Knob::{MaxLen, PrefixCaching, StreamInterval};
use crate::model::ModelConfig;
use crate::workload::Workload;

/// Each warning, with whether it applies.
fn doubts(
    sweep: &Sweep,
    workloads: &[&Workload],
    configs: &HashMap<String, ModelConfig>,
    asks_hits: bool,
) -> Vec<(bool, String)> {
    let any = |test: &dyn Fn(&Candidate) -> bool| {
        sweep
            .candidates
            .iter()
            .any(|it| it.invalid.is_none() && test(it))
    };
    let speculates = any(&|it| it.features().speculates);
    let routes = any(&|candidate| {
        configs
            .get(&candidate.model)
            .is_some_and(|config| config.mixture_of_experts)
    });
    let dummy = any(&|it| it.features().has_dummy_weights);
    let made_up = || workloads.iter().filter(|workload| !workload.has_text());
    let artificial = |prompts: &str| {
        if dummy {
            "dummy weights; load the real weights".to_owned()
        } else {
            prompts.to_owned()
        }
    };
    vec![
        (
            asks_hits && any(&|candidate| !candidate.caches_prefixes()),
            "some candidates have prefix caching off, so they get none of the hits \
             that cache-hit-pct asks for"
                .to_owned(),
        ),
        (
            speculates && (dummy || made_up().next().is_some()),
            format!(
                "speculative decoding accepts drafts at another rate than in production with {}",
                artificial("made-up prompts; give a dataset of your own text")
            ),
        ),
        (
            any(&|it| it.features().drafts_from_prompt) && workloads.iter().flat_map(|it| it.spec.classes()).any(|class| class.ignore_eos),
            "text that is forced past its end repeats itself, so more n-gram drafts are accepted than in production; set `ignore-eos: false`".to_owned(),
        ),
        (
            routes && (dummy || made_up().any(|workload| !workload.wants_prose())),
            format!(
                "a mixture of experts routes unrealistically with {}",
                artificial("random prompts; set `prompts: text`")
            ),
        ),
        (
            any(&Candidate::groups_tokens)
                && sweep
                    .workloads
                    .iter()
                    .any(|workload| workload.slo.bounds(Metric::Itl)),
            format!(
                "with {StreamInterval}, ITL is the gap between groups of tokens; budget \
             TPOT instead"
            ),
        ),
        (
            dummy
                && workloads
                    .iter()
                    .flat_map(|workload| workload.spec.classes())
                    .any(|class| !class.ignore_eos),
            "dummy weights stop at random, so `ignore-eos: false` gives meaningless \
             lengths"
                .to_owned(),
        ),
        (
            any(&|candidate| {
                candidate
                    .flags
                    .get(Knob::MaxLen.key())
                    .is_some_and(|value| value == "auto")
            }),
            format!("`{MaxLen}: auto` lets the context vary between candidates"),
        ),
    ]
}

/// Marks the candidates that cannot run the workloads as invalid, and adds warnings. `configs` is by model.
pub fn check_against_models(
    sweep: &mut Sweep,
    workloads: &[&Workload],
    configs: &HashMap<String, ModelConfig>,
) -> Result<()> {
    for candidate in sweep
        .candidates
        .iter_mut()
        .filter(|candidate| candidate.invalid.is_none())
    {
        candidate.invalid = refusal(candidate, workloads, configs.get(&candidate.model));
    }
    sweep.check_any_valid()?;
    let valid: Vec<&Candidate> = sweep
        .candidates
        .iter()
        .filter(|candidate| candidate.invalid.is_none())
        .collect();
    let asks_hits = workloads
        .iter()
        .flat_map(|workload| workload.classes())
        .any(|class| class.spec.prefix.of(class.longest().0) > 0);
    let may_cache = sweep
        .auto
        .as_ref()
        .is_some_and(|auto| !auto.fixes(Knob::PrefixCaching));
    if asks_hits && !may_cache && valid.iter().all(|candidate| !candidate.caches_prefixes()) {
        bail!(
            "cache-hit-pct asks for prefix hits, but prefix caching is off; remove \
             `no-{PrefixCaching}` or set cache-hit-pct to 0"
        );
    }

    let warnings = doubts(sweep, workloads, configs, asks_hits);
    let warnings: Vec<String> = warnings
        .into_iter()
        .filter(|(applies, text)| *applies && !sweep.warnings.contains(text))
        .map(|(_, text)| text)
        .collect();
    sweep.warnings.extend(warnings);
    Ok(())
}

fn refusal(
    candidate: &Candidate,
    workloads: &[&Workload],
    config: Option<&ModelConfig>,
) -> Option<String> {
    let context = candidate.context(config.and_then(|config| config.context));
    let heads = config.and_then(|config| config.attention_heads);
    let for_layout =
        config.and_then(|config| config.architecture.as_ref().ok()?.refusal(candidate));
    candidate
        .refusal_for_model(heads, context)
        .or(for_layout)
        .or_else(|| {
            workloads
                .iter()
                .find_map(|workload| workload.misfit(context?))
        })
}
