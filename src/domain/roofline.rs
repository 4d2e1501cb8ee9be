//! The time of a step on a GPU that has not been measured. `model` derives its terms, and the schedulers ask it.

/// The work of one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    pub prefill_tokens: u32,
    /// Over how many data-parallel ranks those could be spread.
    pub prefills: u32,
    pub decodes: u32,
    /// Tokens of context that the decoding sequences read.
    pub context_tokens: u64,
    /// Pairs of a prefilled token and a token before it.
    pub attention_pairs: u64,
    /// Those that come back from the host's memory.
    pub loaded_tokens: u32,
}

/// Matrices that are read once in a step, and multiplied with each of its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Product {
    pub read_s: f64,
    pub per_token_s: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attention {
    pub per_context_token_s: f64,
    pub per_pair_s: f64,
}

/// In seconds, for one data-parallel rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Roofline {
    pub fixed_s: f64,
    pub dense: Product,
    pub head: Product,
    pub experts: Product,
    /// A token passes over an expert with the chance e^-`routing`. Tokens agree in their choice, so that n of them count as n^`spread`.
    pub routing: f64,
    pub spread: f64,
    /// For each token of this rank, of all ranks together, and that is sampled.
    pub per_token_s: f64,
    pub per_exchanged_token_s: f64,
    pub per_sample_s: f64,
    /// Over all of the context, and over at most `window` tokens of it.
    pub full: Attention,
    pub windowed: Attention,
    pub window: f64,
    /// The host's time to launch a step that prefills within the CUDA graphs, and any step beyond them.
    pub piecewise_s: f64,
    pub eager_s: f64,
    pub largest_graph: f64,
    /// The API servers' time for each decoding sequence of all ranks.
    pub streaming_s: f64,
    pub per_loaded_token_s: f64,
    /// The tokens that are drafted for each decoding sequence, and the time of that.
    pub drafts: f64,
    pub drafting: Product,
    pub ranks: f64,
}

/// Where two things overlap imperfectly, the longer decides and the shorter still shows.
fn overlapped(one: f64, other: f64) -> f64 {
    (one * one + other * other).sqrt()
}

impl Product {
    fn seconds(&self, tokens: f64) -> f64 {
        overlapped(self.read_s, self.per_token_s * tokens)
    }
}

impl Roofline {
    /// Ranks that share experts take their steps together.
    pub fn is_lockstep(&self) -> bool {
        self.experts.read_s > 0.0
    }

    pub fn tokens(&self, batch: &Batch) -> f64 {
        f64::from(batch.prefill_tokens) + f64::from(batch.decodes) * (1.0 + self.drafts)
    }

    /// One rank's step, in which the experts get `all_tokens` from all ranks.
    pub fn rank_step_s(&self, own: &Batch, all_tokens: f64) -> f64 {
        let (prefilled, decodes) = (f64::from(own.prefill_tokens), f64::from(own.decodes));
        let (tokens, sampled) = (self.tokens(own), decodes * (1.0 + self.drafts));
        let (context, pairs) = (own.context_tokens as f64, own.attention_pairs as f64);
        let mut on_gpu = self.fixed_s
            + self.dense.seconds(tokens)
            + self.head.seconds(sampled)
            + self.drafting.seconds(decodes)
            + self.per_token_s * tokens
            + self.per_exchanged_token_s * all_tokens
            + self.per_sample_s * sampled
            + self.full.per_context_token_s * context
            + self.full.per_pair_s * pairs
            + self.windowed.per_context_token_s * context.min(self.window * decodes)
            + self.windowed.per_pair_s * pairs.min(self.window * prefilled);
        if self.is_lockstep() {
            let touched = 1.0 - (-self.routing * all_tokens.powf(self.spread)).exp();
            on_gpu += overlapped(
                touched * self.experts.read_s,
                self.experts.per_token_s * all_tokens,
            );
        }
        let launching = match tokens > self.largest_graph {
            true => self.eager_s,
            false => self.piecewise_s * prefilled.min(1.0),
        };
        // The GPU, the engine's core, the API servers and copies from the host work side by side, and hold each other up only near a tie.
        let parts = [
            on_gpu,
            launching,
            self.streaming_s * decodes * self.ranks,
            self.per_loaded_token_s * f64::from(own.loaded_tokens),
        ];
        parts
            .iter()
            .map(|part| part.powi(4))
            .sum::<f64>()
            .sqrt()
            .sqrt()
    }

    /// The same from the work of all ranks together. A prompt stays on one rank, and in lockstep all wait for that.
    pub fn step_s(&self, all: &Batch) -> f64 {
        let ranks = self.ranks as u32;
        if ranks == 1 {
            return self.rank_step_s(all, self.tokens(all));
        }
        let prefilling = if self.is_lockstep() {
            all.prefills.clamp(1, ranks)
        } else {
            ranks
        };
        let busiest = Batch {
            prefill_tokens: all.prefill_tokens.div_ceil(prefilling),
            prefills: 1,
            loaded_tokens: all.loaded_tokens / prefilling,
            decodes: all.decodes.div_ceil(ranks),
            context_tokens: all.context_tokens / u64::from(all.decodes.clamp(1, ranks)),
            attention_pairs: all.attention_pairs / u64::from(prefilling),
        };
        let exchanged = if self.is_lockstep() { all } else { &busiest };
        self.rank_step_s(&busiest, self.tokens(exchanged))
    }
}
