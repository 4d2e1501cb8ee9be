//! Which of a candidate's flags need a start, and what a start with larger limits does to the rest of the server.

use std::collections::BTreeMap;

use super::{flags, largest_graph};
use crate::domain::{Candidate, Launch, ServerInfo, Sharing, Variant};

const FIXING_KV: [&str; 2] = ["kv-cache-memory-bytes", "num-gpu-blocks-override"];

impl Candidate {
    pub fn variant(&self) -> Variant {
        let defaults = self
            .origin
            .as_ref()
            .map(|origin| origin.defaults)
            .unwrap_or_default();
        let tokens = self.number(flags::MAX_TOKENS).or(defaults.tokens);
        let default_seqs = defaults.seqs.map(|seqs| seqs.min(tokens.unwrap_or(seqs)));
        Variant {
            seqs: self.number(flags::MAX_SEQS).or(default_seqs),
            tokens,
            long_prefill: self.number(flags::LONG_PREFILL),
        }
    }

    /// The flag of the user's with which the scheduler is not ours to change.
    pub fn scheduler_flag(&self) -> Option<&'static str> {
        [
            flags::SCHEDULER,
            flags::ACTIVE_SEQS,
            flags::SCHEDULED_TOKENS,
        ]
        .into_iter()
        .find(|flag| self.flags.contains_key(*flag))
    }

    /// The same for all the candidates that one start can serve. A limit that is left to vLLM may be above any that is
    /// given, or below it, so it matters which are known.
    pub fn launch_key(&self) -> impl Ord + use<> {
        let others = self
            .flags
            .iter()
            .filter(|(name, _)| !flags::LIMITS.contains(&name.as_str()));
        let flags: BTreeMap<String, String> = others
            .map(|(name, value)| (name.clone(), value.to_string()))
            .collect();
        let own = self.variant();
        (
            self.model.clone(),
            BTreeMap::from_iter(self.env.clone()),
            flags,
            [own.seqs.is_some(), own.tokens.is_some()],
        )
    }

    pub fn is_variant_of(&self, other: &Candidate) -> bool {
        self.launch_key() == other.launch_key()
    }

    /// What is started to screen this candidate.
    pub fn launched_as(&self, launch: Launch) -> Candidate {
        let (mut launched, own) = (self.clone(), self.variant());
        let mut limits = vec![
            (flags::MAX_SEQS, launch.seqs),
            (flags::MAX_TOKENS, launch.tokens),
        ];
        match launch.sharing {
            Sharing::Start => drop(launched.flags.shift_remove(flags::LONG_PREFILL)),
            Sharing::CompileCache => limits.extend([
                (flags::ACTIVE_SEQS, own.seqs),
                (flags::SCHEDULED_TOKENS, own.tokens),
            ]),
        }
        for (flag, value) in limits {
            launched
                .flags
                .extend(value.map(|value| (flag.to_owned(), value.into())));
        }
        launched
    }

    /// The server that this candidate meets on a launch which describes itself as `info`.
    pub fn served_on(&self, launch: Launch, info: &ServerInfo) -> ServerInfo {
        let in_all = |limit: Option<u64>| u32::try_from(limit?.checked_mul(self.ranks())?).ok();
        let own = self.variant();
        let max_tokens = info
            .max_tokens
            .map(|told| in_all(own.tokens).unwrap_or(told));
        let max_seqs = info
            .max_seqs
            .map(|told| in_all(own.seqs).unwrap_or(told.min(max_tokens.unwrap_or(told))));
        let has_graphs = !info.graphless && !self.is_eager();
        let usual_graph = self.usual_graph(launch, info.drafts);
        ServerInfo {
            max_seqs,
            max_tokens,
            unusual_graph: info
                .unusual_graph
                .or(if has_graphs { usual_graph } else { None }),
            ..info.clone()
        }
    }

    /// The launch's largest graph by vLLM's usual rule.
    pub fn usual_graph(&self, launch: Launch, drafts: u32) -> Option<u32> {
        u32::try_from(largest_graph(
            launch.seqs?.saturating_mul(self.ranks()),
            drafts,
            None,
        ))
        .ok()
    }

    /// Whether its flags state the size of the KV cache.
    pub fn fixes_kv_cache(&self) -> bool {
        FIXING_KV.iter().any(|flag| self.flags.contains_key(*flag))
    }

    pub fn with_only_limits(&self) -> Candidate {
        let mut bare = self.clone();
        bare.flags
            .retain(|name, _| flags::LIMITS.contains(&name.as_str()));
        bare
    }
}
