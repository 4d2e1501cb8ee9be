//! A workload as its author described it.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::length::Length;
use crate::domain::text;
use schemars::JsonSchema;

/// The leading part of each prompt that its group shares. It is part of the input length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefix {
    Percent(f64),
    Tokens(u32),
}

impl Prefix {
    pub fn of(self, input: u32) -> u32 {
        match self {
            // The nudge keeps a product that is whole on paper from being rounded down.
            Prefix::Percent(percent) => (f64::from(input) * percent / 100.0 + 1e-9) as u32,
            Prefix::Tokens(tokens) => tokens.min(input),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    Completions,
    Chat,
    Embeddings,
    Rerank,
}

impl Api {
    /// Whether its answer is a stream of tokens.
    pub fn generates(self) -> bool {
        matches!(self, Api::Completions | Api::Chat)
    }

    pub fn route(self) -> &'static str {
        match self {
            Api::Completions => "/v1/completions",
            Api::Chat => "/v1/chat/completions",
            Api::Embeddings => "/v1/embeddings",
            Api::Rerank => "/v1/rerank",
        }
    }
}

/// What made-up prompts consist of. `TokenIds` are random words where ids cannot be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename_all = "kebab-case")]
pub enum Prompts {
    #[default]
    Text,
    RandomWords,
    TokenIds,
}

impl Prompts {
    pub fn name(self) -> &'static str {
        ["text", "random-words", "token-ids"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arrivals {
    /// Gaps of this shape; 1 is a Poisson process, and less is burstier.
    Gamma(f64),
    Constant,
    /// The dataset's own gaps.
    Trace,
}

impl fmt::Display for Arrivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Arrivals::Gamma(1.0) => f.write_str("Poisson"),
            Arrivals::Gamma(shape) => write!(f, "Gamma, burstiness {shape}"),
            Arrivals::Constant => f.write_str("constant"),
            Arrivals::Trace => f.write_str("the trace's own timing"),
        }
    }
}

/// The names of a dataset's columns, where they are not among the usual ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Columns {
    /// Prompt tokens.
    pub input: Option<String>,
    /// Generated tokens.
    pub output: Option<String>,
    /// Arrival times.
    pub time: Option<String>,
    /// An id that the turns of one conversation share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// Prompt tokens that came from the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversations {
    /// How many there are, and the new input in each later one. A dataset has its own.
    pub turns: Option<(Length, Length)>,
    /// The mean pause after an answer. Absent for the recorded pauses.
    pub think_s: Option<f64>,
    /// Recorded pauses are cut to this.
    pub max_pause_s: Option<f64>,
}

impl Conversations {
    /// Where none was recorded either.
    const USUAL_THINK_S: f64 = 5.0;

    /// Exponential, from `luck` between 0 and 1.
    pub fn pause_s(&self, luck: f64) -> f32 {
        (-self.think_s.unwrap_or(Conversations::USUAL_THINK_S) * (1.0 - luck).ln()) as f32
    }
}

impl fmt::Display for Conversations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("conversations")?;
        if let Some((turns, length)) = &self.turns {
            write!(f, " of {turns} turns that add {length}")?;
        }
        let usual = self.turns.is_some().then_some(Conversations::USUAL_THINK_S);
        self.think_s.or(usual).map_or(Ok(()), |think_s| {
            write!(f, " after pauses of {}", text::duration(think_s))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    /// The fewest and the most in a request.
    pub count: (u32, u32),
    /// Widths and heights, with their shares.
    pub sizes: Vec<((u32, u32), f64)>,
}

impl Images {
    /// In pixels. Below, too few blocks are left for two images to differ surely.
    pub const SIDES: std::ops::RangeInclusive<u32> = 16..=8192;
    pub const MOST: u32 = 255;
    pub const MOST_SIZES: usize = 16;
}

impl fmt::Display for Images {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self
            .sizes
            .iter()
            .map(|((width, height), _)| format!("{width}x{height}"));
        let noun = if self.count == (1, 1) {
            "image"
        } else {
            "images"
        };
        write!(
            f,
            "{} {noun} of {}",
            Length::Between(self.count.0, self.count.1),
            sizes.collect::<Vec<_>>().join(" or ")
        )
    }
}

/// One kind of traffic in a mix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassSpec {
    pub name: String,
    /// Of all requests, from 0 to 1.
    pub share: f64,
    pub spec: WorkloadSpec,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkloadSpec {
    pub input: Option<Length>,
    pub output: Option<Length>,
    pub prefix: Prefix,
    pub prefix_groups: u32,
    pub dataset: Option<PathBuf>,
    pub columns: Columns,
    /// Absent to follow the dataset.
    pub api: Option<Api>,
    pub arrivals: Arrivals,
    pub ignore_eos: bool,
    /// More fields for each request, `temperature` among them.
    pub extra_body: Map<String, Value>,
    pub tokenizer: Option<String>,
    /// Absent where the sweep file leaves it open.
    pub prompts: Option<Prompts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conversations: Option<Conversations>,
    /// Whether a dataset's rows are sent one by one, though they have session ids.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignores_sessions: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<Images>,
    /// LoRA names, with their shares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<(String, f64)>,
    /// Whether they are taken in turn, and not at random.
    #[serde(skip)]
    pub round_robin: bool,
    /// Whether a dataset's rows go in the file's order, from the first.
    #[serde(skip)]
    pub in_order: bool,
    /// The texts in one request to embed or rerank. `input` is the length of each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub documents: Option<u32>,
    /// With any, only `arrivals`, `tokenizer` and `prompts` count here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mix: Vec<ClassSpec>,
}

impl WorkloadSpec {
    /// Those of its mix, or else itself.
    pub fn classes(&self) -> impl Iterator<Item = &WorkloadSpec> {
        let own = self.mix.is_empty().then_some(self);
        own.into_iter()
            .chain(self.mix.iter().map(|class| &class.spec))
    }

    pub fn generates(&self) -> bool {
        self.api.is_none_or(Api::generates)
    }

    pub fn has_dataset(&self) -> bool {
        self.classes().any(|class| class.dataset.is_some())
    }

    pub fn fills_context(&self) -> bool {
        self.classes().any(|class| class.input == Some(Length::Max))
    }

    pub fn asked_hit_pct(&self) -> f64 {
        if let Prefix::Percent(percent) = self.prefix {
            percent
        } else {
            0.0
        }
    }
}

impl fmt::Display for WorkloadSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let classes = self.mix.iter().map(|class| {
            format!(
                "{}% {} ({})",
                text::figure(100.0 * class.share),
                class.name,
                class.spec
            )
        });
        let parts = [
            self.dataset
                .as_ref()
                .and_then(|path| path.file_name())
                .map(|name| name.to_string_lossy().into_owned()),
            self.input.as_ref().map(|length| format!("{length} in")),
            self.output.as_ref().map(|length| format!("{length} out")),
            (self.asked_hit_pct() > 0.0)
                .then(|| format!("{}% shared prefix", self.asked_hit_pct())),
            (self.api == Some(Api::Chat)).then(|| "chat".to_owned()),
            (self.api == Some(Api::Embeddings)).then(|| "embeddings".to_owned()),
            (self.api == Some(Api::Rerank)).then(|| "rerank".to_owned()),
            self.documents
                .map(|count| text::count(count as usize, "document")),
            self.conversations.as_ref().map(Conversations::to_string),
            self.images.as_ref().map(Images::to_string),
            (!self.adapters.is_empty()).then(|| text::count(self.adapters.len(), "adapter")),
            (self.arrivals != Arrivals::Gamma(1.0)).then(|| format!("arrivals: {}", self.arrivals)),
        ];
        f.write_str(
            &classes
                .chain(parts.into_iter().flatten())
                .collect::<Vec<_>>()
                .join(", "),
        )
    }
}

impl Default for WorkloadSpec {
    fn default() -> WorkloadSpec {
        WorkloadSpec {
            input: None,
            output: None,
            prefix: Prefix::Percent(0.0),
            prefix_groups: 1,
            dataset: None,
            columns: Columns::default(),
            api: None,
            arrivals: Arrivals::Gamma(1.0),
            ignore_eos: true,
            extra_body: Map::new(),
            tokenizer: None,
            prompts: None,
            conversations: None,
            ignores_sessions: false,
            images: None,
            adapters: Vec::new(),
            round_robin: false,
            in_order: false,
            documents: None,
            mix: Vec::new(),
        }
    }
}
