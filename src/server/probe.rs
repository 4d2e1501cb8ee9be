//! The first request of a workload. It is a real one, and it settles in what form the prompts are sent.

use std::sync::Arc;
use std::time::Duration;

use super::control::cure;
use super::session::Session;
use super::session::Unanswered;
use super::tokenizer::ModelTokenizer;
use crate::domain::{Fault, FaultKind, text};
use crate::load::Failure;
use crate::workload::{Api, Bodies, Caller, Drawn, PromptStyle, Prompts, Vocabulary, Workload};

/// In tokens. The server's own first token and one word of ours leave no room for less.
const SHORTEST_TEXT: u32 = 4;

impl Session {
    /// Returns the bodies of each class. `patience_s` is how long a server that is not ready yet is waited for.
    pub async fn probe(
        &mut self,
        workload: &Workload,
        model_tokenizer: &ModelTokenizer,
        patience_s: f64,
    ) -> Result<Arc<[Bodies]>, Fault> {
        let mut bodies = Vec::new();
        for class in workload.classes() {
            bodies.push(self.probe_class(class, model_tokenizer, patience_s).await?);
        }
        Ok(bodies.into())
    }

    async fn probe_class(
        &mut self,
        workload: &Workload,
        model_tokenizer: &ModelTokenizer,
        patience_s: f64,
    ) -> Result<Bodies, Fault> {
        let url = self.control.connection.generation_url(workload.api());
        let began = tokio::time::Instant::now();
        loop {
            let failure = match self.find_style(workload, model_tokenizer).await {
                Ok(bodies) => return Ok(bodies),
                Err(Unanswered::Stalled) => return Err(self.stalled()),
                Err(Unanswered::Endless) => {
                    return Err(self.control.refusal(format!(
                        "POST {url}: timed out, because the answer's stream never ends; the server ignores max_tokens, or a \
                         proxy keeps the stream open"
                    )));
                }
                Err(Unanswered::Failed(failure)) => failure,
            };
            let not_ready = matches!(failure, Failure::Connect(_) | Failure::Status(502..=504, _));
            if not_ready && began.elapsed().as_secs_f64() < patience_s {
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
            let cure = if let Failure::Status(status, _) = failure {
                format!("; {}", cure(status))
            } else {
                String::new()
            };
            return Err(self.control.refusal(format!("POST {url}: {failure}{cure}")));
        }
    }

    /// In the form that the workload asks for, or else in the other.
    async fn find_style(
        &mut self,
        workload: &Workload,
        model_tokenizer: &ModelTokenizer,
    ) -> Result<Bodies, Unanswered> {
        // An answer comes as text, and cannot be joined to ids.
        let takes_ids = workload.api() == Api::Completions && !workload.carries_answers();
        let prefers_ids = workload.spec.prompts == Some(Prompts::TokenIds)
            || workload.longest().0 < SHORTEST_TEXT;
        let as_ids = takes_ids && prefers_ids;
        let refusal = match self.try_form(workload, model_tokenizer, as_ids).await {
            Err(Unanswered::Failed(
                failure @ (Failure::Status(400 | 422 | 500, _) | Failure::Stream(_)),
            )) if takes_ids && !workload.has_text() => failure,
            outcome => return outcome,
        };
        match self.try_form(workload, model_tokenizer, !as_ids).await {
            Ok(bodies) => {
                let [refused, sent] = if as_ids {
                    ["token ids", "text"]
                } else {
                    ["text", "token ids"]
                };
                self.warn(format!(
                    "the server refused a prompt of {refused} ({refusal}), so prompts are sent as {sent}"
                ));
                Ok(bodies)
            }
            // Both forms failed, so the form was not the trouble.
            Err(Unanswered::Failed(_)) => Err(Unanswered::Failed(refusal)),
            outcome => outcome,
        }
    }

    async fn try_form(
        &mut self,
        workload: &Workload,
        model_tokenizer: &ModelTokenizer,
        as_ids: bool,
    ) -> Result<Bodies, Unanswered> {
        let style = if as_ids || workload.has_text() {
            PromptStyle::bare(model_tokenizer.ids())
        } else {
            self.text_style(workload, model_tokenizer).await?
        };
        let bodies = Bodies::new(workload, &self.model, &style);
        self.try_out(&bodies).await.map(|()| bodies)
    }

    /// One real request, and a brief one for each other adapter, so that a wrong name shows at once.
    async fn try_out(&mut self, bodies: &Bodies) -> Result<(), Unanswered> {
        let (workload, mut drawn) = (&bodies.workload, bodies.workload.sample());
        for adapter in 0..workload.spec.adapters.len().max(1) {
            self.ask(bodies, &Caller::new(vec![Drawn { adapter, ..drawn }]))
                .await?;
            drawn.shape.output = workload.short_output(1);
        }
        Ok(())
    }

    /// Finds text whose tokens on this server are known, and how many the server adds to them.
    async fn text_style(
        &mut self,
        workload: &Workload,
        model_tokenizer: &ModelTokenizer,
    ) -> Result<PromptStyle, Unanswered> {
        let first_choice = if workload.wants_prose() {
            model_tokenizer.prose()
        } else {
            model_tokenizer.words()
        };
        let mut style = self.measured_style(workload, first_choice).await?;
        if style.is_none() {
            let tokens = self
                .control
                .token_ids(&self.model, &Vocabulary::marked_prose())
                .await;
            let prose = tokens.and_then(|tokens| Vocabulary::prose(&tokens));
            style = self.measured_style(workload, prose).await?;
        }
        if style.is_none() && workload.wants_prose() {
            style = self
                .measured_style(workload, model_tokenizer.words())
                .await?;
        }
        if style.is_none() {
            style = self
                .measured_style(workload, Some(Vocabulary::common_words()))
                .await?;
        }
        let style = style.unwrap_or_else(|| PromptStyle {
            overhead: 1,
            ..PromptStyle::bare(Vocabulary::common_words())
        });
        if workload.wants_prose() && !matches!(style.vocabulary, Vocabulary::Prose { .. }) {
            let problem = model_tokenizer
                .problem
                .as_deref()
                .unwrap_or("it counts otherwise than the server");
            self.warn(format!(
                "prompts are words in random order, because sentences need the model's \
                 tokenizer ({problem}); set workload.tokenizer"
            ));
        }
        if workload
            .budget()
            .is_some_and(|budget| budget.input.0 <= style.overhead)
        {
            let added = text::count(style.overhead as usize, "token");
            self.warn(format!(
                "the server adds {added} to every prompt, so none can be as short as input-len asks"
            ));
        }
        Ok(style)
    }

    /// From two prompts of different lengths. `None` if the server's count does not rise as ours does.
    async fn measured_style(
        &mut self,
        workload: &Workload,
        vocabulary: Option<Vocabulary>,
    ) -> Result<Option<PromptStyle>, Unanswered> {
        const FEW: u32 = 4;
        let mut style = match vocabulary {
            Some(vocabulary) if workload.wants_prose() => PromptStyle::bare(vocabulary),
            Some(vocabulary) => PromptStyle::bare(vocabulary.shuffled()),
            None => return Ok(None),
        };
        let bodies = Bodies::new(workload, &self.model, &style).without_images();
        let output = workload.short_output(1);
        let prompt = |words: u32| Drawn {
            prefix: 0,
            ..workload.request((words, output), 0, 0)
        };
        let Some(overhead) = self.overhead(&bodies, vec![prompt(FEW)]).await? else {
            return Ok(None);
        };
        let many = prompt((workload.longest().0 / 2).clamp(FEW + 1, 200));
        if self.overhead(&bodies, vec![many]).await? != Some(overhead) {
            return Ok(None);
        }
        style.overhead = overhead;
        if bodies.carries_answers {
            let both = self
                .overhead(&bodies, vec![prompt(FEW), prompt(2 * FEW + output)])
                .await?;
            style.turn_overhead = both.unwrap_or(0).saturating_sub(overhead);
        }
        Ok(Some(style))
    }

    /// The tokens that the server counts beyond those of the last of these turns, for each document.
    async fn overhead(
        &mut self,
        bodies: &Bodies,
        turns: Vec<Drawn>,
    ) -> Result<Option<u32>, Unanswered> {
        let mut caller = Caller::new(turns);
        while caller.hear(None).is_some() {}
        let counted = self.ask(bodies, &caller).await?;
        let added = |counted: u32| {
            Some(counted.checked_sub(caller.drawn().shape.input)? / bodies.workload.documents())
        };
        // Without usage, only the opener is known to be added.
        Ok(counted.map_or(Some(1), added))
    }

    pub(super) fn stalled(&self) -> Fault {
        Fault::new(
            FaultKind::Hang,
            format!(
                "the server hung: no token came for {}",
                text::duration(self.stall_timeout_s)
            ),
        )
    }
}
