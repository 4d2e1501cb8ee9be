//! What a finished run did not try, and what that might have given.

use super::moves::{Kind, MOVES, Move};
use super::mutation::Mutator;
use crate::conclude::{Row, Untried};
use crate::domain::{Candidate, Variant, text};
use crate::engine::Knob;
use crate::predict::{Evidence, Predictor};
use crate::rate::TIE;
use crate::space::{Allowance, Auto};

/// Assumed for a host that may have it to spare.
const USUAL_CPU_CACHE_GIB: f64 = 100.0;

/// What it is, and what the user can do to have it tried.
fn described(
    it: &Move,
    auto: &Auto,
    best: &Candidate,
    winner: &Candidate,
) -> (String, &'static str) {
    let is_barred = it.needs.is_some_and(|needed| !auto.allow.contains(&needed));
    let (what, how) = match it.flag {
        Knob::Speculation
            if best.setting(it.flag)["model"].is_string() && auto.draft_model.is_none() =>
        {
            (
                "a draft model",
                if auto.has_text {
                    "name one in `auto.draft-model`"
                } else {
                    "name one in `auto.draft-model`, and give a dataset of real text"
                },
            )
        }
        Knob::Speculation if !auto.has_text => ("speculation", "give a dataset of real text"),
        Knob::KvOffload if auto.cpu_cache_gib.is_none() => (
            "a KV cache in the host's memory",
            "allow some in `auto.cpu-cache`",
        ),
        Knob::KvType if is_barred => (
            "a KV cache in FP8, which changes answers,",
            "add `kv-fp8` to `auto.allow`",
        ),
        Knob::Quantization if is_barred => (
            "FP8 weights, which change answers,",
            "add `weights-fp8` to `auto.allow`",
        ),
        _ => {
            let change = |(flag, value)| {
                format!(
                    "{flag} {}",
                    Some(value)
                        .filter(|it| *it != serde_json::Value::Null)
                        .map_or("unset".to_owned(), |it| text::word(&it))
                )
            };
            let changes: Vec<String> = best.changes_from(winner).into_iter().map(change).collect();
            return (
                changes.join(" with "),
                "raise `auto.max-starts` or `search.time-limit`, or list it in a sweep",
            );
        }
    };
    (what.to_owned(), how)
}

/// The most promising first. Each is one change to the winner, as far off as the roofline may be.
pub fn untried(winner: &Row) -> Option<Vec<Untried>> {
    let (run, _) = winner.run.of_server(&winner.candidate.server);
    let sweep = run.sweep();
    let auto = sweep
        .auto
        .as_ref()
        .filter(|it| it.model.is_some() && it.device.is_some())?;
    let wishful = Auto {
        allow: vec![Allowance::KvFp8, Allowance::WeightsFp8],
        draft_model: auto.draft_model.clone().or(Some("any".to_owned())),
        cpu_cache_gib: auto
            .cpu_cache_gib
            .or(Some(USUAL_CPU_CACHE_GIB * winner.gpus())),
        has_text: true,
        ..auto.clone()
    };
    let demands = vec![run.demand(winner.workload).ok()?; winner.workload + 1];
    let predictor = Predictor::new(&demands, auto.sizes(&sweep.model));
    let evidence = Evidence {
        predictor: &predictor,
        candidates: &sweep.candidates,
        states: &run.states,
        workload: winner.workload,
    };
    let mutator = Mutator {
        auto: &wishful,
        baseline: &sweep.candidates[0],
        defaults: Variant::default(),
        stated: Default::default(),
    };
    let (own, rate) = (
        winner.candidate,
        evidence
            .predict(winner.candidate)
            .filter(|rate| *rate > 0.0)?,
    );
    // A change was tried if any candidate had it, whatever else that had.
    let is_new = |child: &Candidate| {
        let (changes, mut all) = (
            child.changes_from(own),
            sweep.candidates.iter().zip(&run.states),
        );
        !all.any(|(other, state)| {
            state.entries > 0
                && changes
                    .iter()
                    .all(|(flag, value)| other.setting(flag) == *value)
        })
    };
    let promising = |it: &Move| {
        let children = (it.values)(&wishful, own)
            .into_iter()
            .map(|changes| mutator.child(own, &changes, ""));
        let scored = children
            .filter(|it| it.invalid.is_none() && is_new(it))
            .filter_map(|it| Some((evidence.predict(&it)?, it)));
        let (_, best) = scored
            .filter(|it| it.0 > (1.0 + 2.0 * TIE) * rate)
            .max_by(|a, b| a.0.total_cmp(&b.0))?;
        let gain_pct = |factor: f64| {
            Some(100.0 * (evidence.predict_faster(&best, factor)? / rate - 1.0).max(0.0))
        };
        let (what, how) = described(it, auto, &best, own);
        let error = it.optimism.max(1.1);
        Some(Untried {
            what,
            how,
            gain_pct_low: gain_pct(1.0 / error)?.round(),
            gain_pct_high: gain_pct(error)?.round(),
        })
    };
    let predicted = MOVES.iter().filter(|it| {
        [Kind::Layout, Kind::Predicted].contains(&it.kind)
            && !auto.fixes(it.flag)
            && own.engine().supports(it.flag, None)
    });
    let mut all: Vec<Untried> = predicted.filter_map(promising).collect();
    all.sort_by(|a, b| b.gain_pct_high.total_cmp(&a.gain_pct_high));
    Some(all)
}
