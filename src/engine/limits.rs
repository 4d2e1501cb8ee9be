//! Which of a candidate's flags need a start, and what a start with larger limits does to the rest of the server.

use super::Knob;
use crate::domain::{Candidate, Launch, ServerInfo, Sharing, Variant, largest_graph};

fn is_limit(key: &str) -> bool {
    Knob::among(Knob::LIMITS, key).is_some()
}

impl Candidate {
    pub fn variant(&self) -> Variant {
        let defaults = self
            .origin
            .as_ref()
            .map(|origin| origin.defaults)
            .unwrap_or_default();
        let tokens = self.number(Knob::MaxTokens).or(defaults.tokens);
        let default_seqs = defaults.seqs.map(|seqs| seqs.min(tokens.unwrap_or(seqs)));
        Variant {
            seqs: self.number(Knob::MaxSeqs).or(default_seqs),
            tokens,
            long_prefill: self.number(Knob::LongPrefill),
        }
    }

    /// The most tokens that one prompt gets in a step.
    pub fn long_prefill(&self) -> Option<u32> {
        self.number(Knob::LongPrefill)?.try_into().ok()
    }

    /// The same for all the candidates that one server can measure. A limit that is left to the engine may be above any
    /// that is given, or below it, so it matters which are known.
    pub fn launch_key(&self) -> (String, [bool; 2]) {
        (self.identity(is_limit), self.known_limits())
    }

    pub fn is_variant_of(&self, other: &Candidate) -> bool {
        self.is_same_but_for(other, is_limit) && self.known_limits() == other.known_limits()
    }

    fn known_limits(&self) -> [bool; 2] {
        let own = self.variant();
        [own.seqs.is_some(), own.tokens.is_some()]
    }

    /// What is started to screen this candidate.
    pub fn launched_as(&self, launch: Launch) -> Candidate {
        let (mut launched, own) = (self.clone(), self.variant());
        let mut limits = vec![
            (Knob::MaxSeqs, launch.seqs),
            (Knob::MaxTokens, launch.tokens),
        ];
        match launch.sharing {
            Sharing::Start => launched.set(Knob::LongPrefill, None::<u64>),
            Sharing::CompileCache => limits.extend([
                (Knob::ActiveSeqs, own.seqs),
                (Knob::ScheduledTokens, own.tokens),
            ]),
        }
        for (knob, value) in limits.into_iter().filter(|(_, value)| value.is_some()) {
            launched.set(knob, value);
        }
        launched
    }

    /// The server that this candidate meets on a launch which describes itself as `info`.
    pub fn served_on(&self, launch: Launch, info: &ServerInfo) -> ServerInfo {
        let own = self.variant();
        let max_tokens = info
            .max_tokens
            .map(|told| self.over_ranks(own.tokens).unwrap_or(told));
        let max_seqs = info.max_seqs.map(|told| {
            self.over_ranks(own.seqs)
                .unwrap_or(told.min(max_tokens.unwrap_or(told)))
        });
        let has_graphs = !info.graphless && !self.is_eager();
        let usual_graph = self.usual_graph(launch, info.drafts);
        ServerInfo {
            max_seqs,
            max_tokens,
            long_prefill: self.long_prefill(),
            unusual_graph: info
                .unusual_graph
                .or(if has_graphs { usual_graph } else { None }),
            ..info.clone()
        }
    }

    /// The launch's largest graph by vLLM's usual rule.
    pub fn usual_graph(&self, launch: Launch, drafts: u32) -> Option<u32> {
        u32::try_from(largest_graph(launch.seqs?, drafts, None)).ok()
    }

    pub fn with_only_limits(&self) -> Candidate {
        let mut bare = self.clone();
        bare.flags.retain(|name, _| is_limit(name));
        bare
    }
}
