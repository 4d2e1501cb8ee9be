//! A workload that has been fitted to a model's context.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::budget::TokenBudget;
use super::caller::Drawn;
use super::dataset::Dataset;
use super::spec::{Api, Arrivals, Prompts, WorkloadSpec};
use crate::domain::{FleetShare, Shape};
use crate::engine::Knob::MaxLen;

#[derive(Clone, Debug)]
enum Source {
    Synthetic(TokenBudget),
    Rows(Arc<Dataset>),
    Mix(Arc<[Workload]>),
}

/// Where a class stands in its mix.
#[derive(Clone, Copy, Debug, Default)]
struct Place {
    class: u8,
    priority: u8,
    first_group: u32,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub spec: WorkloadSpec,
    source: Source,
    place: Place,
}

impl Workload {
    fn new(spec: WorkloadSpec, source: Source) -> Workload {
        Workload {
            spec,
            source,
            place: Place::default(),
        }
    }

    /// No class of it may have a dataset.
    pub fn synthetic(spec: WorkloadSpec, context: Option<u32>) -> Result<Workload> {
        if spec.mix.is_empty() {
            let source = Source::Synthetic(TokenBudget::new(&spec, context)?);
            return Ok(Workload::new(spec, source));
        }
        let classes = spec
            .classes()
            .map(|class| Workload::synthetic(class.clone(), context));
        let classes = classes.collect::<Result<_>>()?;
        Ok(Workload::mix(spec, classes))
    }

    /// `classes` are those of `spec.mix`, in order.
    pub fn mix(spec: WorkloadSpec, mut classes: Vec<Workload>) -> Workload {
        let priority = |class: &WorkloadSpec| {
            class
                .extra_body
                .get("priority")
                .and_then(|it| it.as_i64())
                .unwrap_or(0)
        };
        let mut first_group = 0;
        for (class, index) in classes.iter_mut().zip(0..) {
            let ahead = spec
                .classes()
                .filter(|other| priority(other) < priority(&class.spec));
            class.place = Place {
                class: index,
                priority: ahead.count() as u8,
                first_group,
            };
            first_group += class.groups();
        }
        Workload::new(spec, Source::Mix(classes.into()))
    }

    /// The dataset must have been fitted to the context.
    pub fn from_dataset(spec: WorkloadSpec, dataset: Dataset) -> Result<Workload> {
        if let Some(fault) = &dataset.time_fault
            && spec.arrivals == Arrivals::Trace
        {
            anyhow::bail!("`arrivals: trace` cannot replay this dataset: {fault}");
        }
        let timed = dataset
            .rows
            .first()
            .zip(dataset.rows.last())
            .is_some_and(|(first, last)| last.at_s > first.at_s);
        ensure!(
            timed || spec.arrivals != Arrivals::Trace,
            "`arrivals: trace` needs a dataset whose rows have different times; name \
             the time column under `columns`, or use `arrivals: poisson`"
        );
        let has_own_prefixes = dataset
            .rows
            .iter()
            .any(|row| !row.blocks.is_empty() || row.text.is_some());
        ensure!(
            !has_own_prefixes || spec.prefix.of(1000) == 0,
            "this dataset has its own shared prefixes; remove cache-hit-pct"
        );

        ensure!(
            spec.prefix_groups == 1 || spec.prefix.of(1000) > 0 || dataset.most_cached() > 0,
            "`prefix-groups` needs a `cache-hit-pct` above 0, or a dataset with counts of cached tokens"
        );
        ensure!(
            spec.conversations.is_none() || dataset.has_conversations(),
            "no row of this dataset continues another; name the field that a conversation's turns \
             share as `columns.session`, or remove `conversations`"
        );
        ensure!(
            !dataset.is_chat_log() || spec.api.is_none_or(|api| api == Api::Chat),
            "this dataset holds chat messages; remove `api`, or set it to chat"
        );
        ensure!(
            !dataset.is_chat_log() || spec.images.is_none(),
            "images cannot be added to a dataset's chat messages; remove `images`"
        );
        Ok(Workload::new(spec, Source::Rows(Arc::new(dataset))))
    }

    /// Those of its mix, or else itself.
    pub fn classes(&self) -> &[Workload] {
        match &self.source {
            Source::Mix(classes) => classes,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn budget(&self) -> Option<&TokenBudget> {
        if let Source::Synthetic(budget) = &self.source {
            Some(budget)
        } else {
            None
        }
    }

    pub fn dataset(&self) -> Option<&Dataset> {
        if let Source::Rows(dataset) = &self.source {
            Some(dataset)
        } else {
            None
        }
    }

    /// Whether its later turns hold the server's own answers. A trace's prefix blocks, or whole prompts, already say what was reused.
    pub fn carries_answers(&self) -> bool {
        self.dataset()
            .map_or(self.spec.conversations.is_some(), |dataset| {
                let is_told =
                    dataset.has_bare_blocks() || (dataset.has_text() && !dataset.is_chat_log());
                dataset.has_conversations() && !is_told
            })
    }

    pub fn has_conversations(&self) -> bool {
        let has = |class: &Workload| {
            class.dataset().map_or(
                class.spec.conversations.is_some(),
                Dataset::has_conversations,
            )
        };
        self.classes().iter().any(has)
    }

    pub fn api(&self) -> Api {
        let is_chat = self.dataset().is_some_and(Dataset::is_chat_log)
            || self.carries_answers()
            || self.spec.images.is_some();
        self.spec
            .api
            .unwrap_or(if is_chat { Api::Chat } else { Api::Completions })
    }

    /// Whether its prompts are a dataset's own text.
    pub fn has_text(&self) -> bool {
        self.classes()
            .iter()
            .all(|class| class.dataset().is_some_and(Dataset::has_text))
    }

    /// Whether its made-up prompts are to be sentences.
    pub fn wants_prose(&self) -> bool {
        self.spec.prompts.unwrap_or_default() == Prompts::Text
    }

    pub fn documents(&self) -> u32 {
        self.spec.documents.unwrap_or(1)
    }

    /// Each adapter has a cache of its own, and so groups of its own.
    fn groups(&self) -> u32 {
        self.spec.prefix_groups * self.spec.adapters.len().max(1) as u32
    }

    /// The group that stands for this one on a replica that meets only some.
    pub(super) fn group_in(&self, own: FleetShare, group: u32) -> u32 {
        self.place.first_group + (group - self.place.first_group) % own.groups(self.groups())
    }

    pub(super) fn class_of(&self, drawn: &Drawn) -> &Workload {
        &self.classes()[usize::from(drawn.shape.class)]
    }

    /// A request that opens a call. `input` is that of one document.
    pub fn request(&self, (input, output): (u32, u32), group: u32, adapter: usize) -> Drawn {
        let prefix = self.spec.prefix.of(input);
        let shape = Shape {
            input: input.saturating_mul(self.documents()),
            output,
            shared: prefix,
            group: self.place.first_group + adapter as u32 * self.spec.prefix_groups + group,
            class: self.place.class,
            priority: self.place.priority,
            ..Shape::default()
        };
        Drawn {
            shape,
            prefix,
            adapter,
            ..Drawn::default()
        }
    }

    /// The longest first prompt, and the most tokens that any request needs of the context.
    pub fn longest(&self) -> (u32, u32) {
        let most = |a: (u32, u32), b: (u32, u32)| (a.0.max(b.0), a.1.max(b.1));
        match &self.source {
            Source::Synthetic(budget) => (budget.input.1, budget.longest()),
            Source::Rows(dataset) => dataset
                .rows
                .iter()
                .map(|row| (row.input, row.input + row.output))
                .fold((0, 0), most),
            Source::Mix(classes) => classes.iter().map(Workload::longest).fold((0, 0), most),
        }
    }

    /// Why it does not fit a context.
    pub fn misfit(&self, context: u32) -> Option<String> {
        let needed = self.longest().1;
        match &self.source {
            Source::Synthetic(budget) => budget.misfit(context),
            Source::Rows(_) => (needed > context).then(|| {
                format!(
                    "the dataset has requests of {needed} tokens, more than the context \
                     of {context}; set {MaxLen} so that they are left out"
                )
            }),
            Source::Mix(classes) => classes.iter().find_map(|class| class.misfit(context)),
        }
    }

    /// The output length for a request that is not measured. The server refuses less than the body's `min_tokens`.
    pub fn short_output(&self, wanted: u32) -> u32 {
        let least = self
            .spec
            .extra_body
            .get("min_tokens")
            .and_then(serde_json::Value::as_u64)
            .unwrap_or(0);
        wanted.max(least.min(u32::MAX.into()) as u32) * u32::from(self.spec.generates())
    }

    /// One request for each group, which puts its prefix in the cache. Groups that a cache of `kv_tokens` would lose
    /// again before the trial are left out.
    pub fn primers(&self, kv_tokens: Option<u64>, fleet: Option<FleetShare>) -> Vec<Drawn> {
        if let Source::Mix(classes) = &self.source {
            return classes
                .iter()
                .flat_map(|class| class.primers(kv_tokens, fleet))
                .collect();
        }
        let (longest, each) = (self.longest().0, self.spec.prefix_groups);
        let cached = self.dataset().map_or(0, Dataset::most_cached);
        let groups = if self.spec.prefix.of(longest).max(cached) == 0 {
            0
        } else {
            fleet.map_or(self.groups(), |own| own.groups(self.groups()))
        };
        let kept = kv_tokens.map_or(groups, |tokens| {
            (tokens / u64::from(longest.max(1))).min(groups.into()) as u32
        });
        let primer = |group: u32| {
            self.request(
                (longest, self.short_output(1)),
                group % each,
                (group / each) as usize,
            )
            .sharing(cached)
        };
        (groups - kept..groups).map(primer).collect()
    }
}
