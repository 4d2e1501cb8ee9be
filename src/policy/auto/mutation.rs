//! Makes a candidate from another and some changes.

use serde_json::Value;

use super::moves::MOVES;
use super::parallelism::Change;
use crate::domain::text;
use crate::domain::{Candidate, Origin, Variant};
use crate::engine::Knob;
use crate::model::Room;
use crate::space::Auto;
use crate::space::StatedLimits;
use crate::space::stated_limits::cure;

/// A readable name that follows from the changes alone, so that a later run gives the same one.
fn name(candidate: &Candidate, auto: &Auto) -> String {
    let moved = MOVES
        .iter()
        .map(|it| it.flag)
        .filter(|flag| !Knob::LIMITS.contains(flag));
    let labels = moved.chain(Knob::LIMITS).chain([Knob::PipelineParallel]);
    let part = |flag: Knob| {
        let label = flag.label();
        Some(
            match candidate
                .swept
                .get(flag.key())
                .filter(|_| !auto.fixes(flag))?
            {
                Value::Null if Knob::PARALLELISM.contains(&flag) => format!("{label}-1"),
                Value::Null | Value::Bool(_) => label.to_owned(),
                Value::Object(config) => {
                    let method = config.get("method").map_or("draft".to_owned(), text::word);
                    format!("{label}-{method}-{}", candidate.drafts().unwrap_or(1))
                }
                // Checkpoints of several owners may have one name.
                Value::String(name) if flag == Knob::Model => {
                    format!("checkpoint-{}", auto.checkpoints.get_index_of(name)? + 1)
                }
                value => format!("{label}-{}", text::word(value)),
            },
        )
    };
    let parts: Vec<String> = labels.filter_map(part).collect();
    if parts.is_empty() {
        "server-args".to_owned()
    } else {
        parts.join("_")
    }
}

/// An earlier run's winner, as the same changes to this run's baseline. `None` if this run could not make them.
pub fn inherit(auto: &Auto, baseline: &Candidate, winner: &Candidate) -> Option<Candidate> {
    let allowed = MOVES
        .iter()
        .filter(|it| it.needs.is_none_or(|needed| auto.allow.contains(&needed)));
    let known: Vec<Knob> = allowed
        .map(|it| it.flag)
        .chain(Knob::LIMITS)
        .chain([Knob::PipelineParallel])
        .collect();
    if winner.swept.contains_key(Knob::Model.key()) && !auto.checkpoints.contains_key(&winner.model)
    {
        return None;
    }
    let change =
        |(name, value): (&String, &Value)| Some((Knob::among(known.clone(), name)?, value.clone()));
    let changes: Option<Vec<Change>> = winner
        .swept
        .iter()
        .filter(|(name, _)| !auto.fixes(name))
        .map(change)
        .collect();
    let mutator = Mutator {
        auto,
        baseline,
        defaults: winner
            .origin
            .as_ref()
            .map(|origin| origin.defaults)
            .unwrap_or_default(),
        stated: StatedLimits::default(),
    };
    Some(mutator.child(baseline, &changes?, "it won an earlier run"))
}

pub struct Mutator<'a> {
    pub auto: &'a Auto,
    pub baseline: &'a Candidate,
    /// The limits that vLLM takes unasked.
    pub defaults: Variant,
    pub stated: StatedLimits<'a>,
}

impl Mutator<'_> {
    /// A value that vLLM would take anyway is written as the baseline has it, so that it is no change.
    fn plainly(&self, flag: Knob, value: &Value) -> Value {
        let usual = match flag {
            Knob::MaxSeqs => self.defaults.seqs,
            Knob::MaxTokens => self.defaults.tokens,
            _ => Knob::PARALLELISM.contains(&flag).then_some(1),
        };
        let is_unsaid = !self.baseline.has(flag) && usual.is_some() && value.as_u64() == usual;
        if is_unsaid {
            Value::Null
        } else {
            value.clone()
        }
    }

    /// A limit without which it would be refused: one that vLLM has stated, or a cap at the states that a hybrid has room for.
    fn needed_limit(&self, child: &Candidate) -> Option<(Knob, u64)> {
        let by_memory = || {
            let most = self
                .auto
                .memory(child)?
                .most_states(self.auto.model_of(child)?, child)?;
            let cap = child
                .limits_or(self.auto.device.as_ref()?.default_limits(child))
                .0;
            (8..cap)
                .contains(&most)
                .then_some((Knob::MaxSeqs, most / 8 * 8))
        };
        self.stated
            .refusal(child)
            .as_ref()
            .and_then(cure)
            .or_else(by_memory)
    }

    pub fn child(&self, parent: &Candidate, changes: &[Change], why: &str) -> Candidate {
        let origin = Origin {
            parent: parent.id.clone(),
            why: why.to_owned(),
            defaults: self.defaults,
        };
        let mut child = Candidate {
            baseline: false,
            origin: Some(origin),
            ..parent.clone()
        };
        for (flag, value) in changes {
            child.set(flag, self.plainly(*flag, value));
        }
        // Each rank takes that much of the host's memory.
        if let Some(gib) = self
            .auto
            .cpu_cache_gib
            .filter(|_| child.has(Knob::KvOffload))
        {
            child.set(Knob::KvOffload, (gib as u64 / child.ranks()).max(1));
        }
        child.flags.extend(self.auto.fixed.clone());
        if let Some((flag, value)) = self
            .needed_limit(&child)
            .filter(|(flag, _)| !self.auto.fixes(flag))
        {
            child.set(flag, value);
        }
        child.swept = child.changes_from(self.baseline);
        child.diff = child.diff_from(self.baseline);
        child.id = child.with_server_in(&name(&child, self.auto));
        child.invalid = child
            .refusal()
            .or(self.stated.refusal(&child).map(|fault| fault.message))
            .or(match self.auto.memory(&child).map(|memory| memory.room) {
                Some(Room::Lacking(reason)) => Some(reason),
                _ => None,
            });
        child
    }
}
