//! The first request of a workload. It is a real one, and it settles in what form the prompts are sent.

use std::sync::Arc;
use std::time::Duration;

use super::control::cure;
use super::lexicon::Lexicon;
use super::session::Session;
use crate::domain::{Fault, FaultKind, text};
use crate::load::Failure;
use crate::workload::{
    Api, Bodies, COMMON_WORDS, Caller, Drawn, OPENER, PromptStyle, Vocabulary, Workload,
};

/// Why a request outside a trial got no answer.
pub(super) enum Unanswered {
    Failed(Failure),
    Stalled,
    /// Its stream went on far beyond the tokens asked for.
    Endless,
}

impl Session {
    /// Returns the bodies of each class. `patience_s` is how long a server that is not ready yet is waited for.
    pub async fn probe(
        &mut self,
        workload: &Workload,
        lexicon: &Lexicon,
        patience_s: f64,
    ) -> Result<Arc<[Bodies]>, Fault> {
        let mut bodies = Vec::new();
        for class in workload.classes() {
            bodies.push(self.probe_class(class, lexicon, patience_s).await?);
        }
        Ok(bodies.into())
    }

    async fn probe_class(
        &mut self,
        workload: &Workload,
        lexicon: &Lexicon,
        patience_s: f64,
    ) -> Result<Bodies, Fault> {
        let url = self.control.connection.generation_url(workload.api());
        let began = tokio::time::Instant::now();
        loop {
            let failure = match self.find_style(workload, lexicon).await {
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

    async fn find_style(
        &mut self,
        workload: &Workload,
        lexicon: &Lexicon,
    ) -> Result<Bodies, Unanswered> {
        let mut refused_ids = None;
        // An answer comes as text, and cannot be joined to ids.
        if workload.has_text()
            || (workload.api() == Api::Completions && !workload.carries_answers())
        {
            let bodies = Bodies::new(workload, &self.model, &PromptStyle::bare(lexicon.ids()));
            match self.try_out(&bodies).await {
                Err(Unanswered::Failed(
                    failure @ (Failure::Status(400 | 422 | 500, _) | Failure::Stream(_)),
                )) if !workload.has_text() => {
                    refused_ids = Some(failure);
                }
                outcome => return outcome.map(|()| bodies),
            }
        }
        let as_text = async {
            let bodies = self.text_bodies(workload, lexicon).await?;
            self.try_out(&bodies).await.map(|()| bodies)
        };
        match (as_text.await, refused_ids) {
            (Ok(bodies), Some(failure)) => {
                self.warn(format!(
                    "the server refused a prompt of token ids ({failure}), so prompts are \
                     sent as text"
                ));
                Ok(bodies)
            }
            // Both forms failed, so the form was not the trouble.
            (Err(Unanswered::Failed(_)), Some(failure)) => Err(Unanswered::Failed(failure)),
            (outcome, _) => outcome,
        }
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

    /// Finds words that are one token each on this server, and how many tokens it adds to them.
    async fn text_bodies(
        &mut self,
        workload: &Workload,
        lexicon: &Lexicon,
    ) -> Result<Bodies, Unanswered> {
        let mut style = None;
        if let Some(vocabulary) = lexicon.words() {
            style = self.measured_style(workload, vocabulary).await?;
        }
        let style = match style {
            Some(style) => style,
            None => {
                let vocabulary = self.common_words().await;
                let usual = PromptStyle {
                    overhead: 1,
                    ..PromptStyle::bare(vocabulary.clone())
                };
                self.measured_style(workload, vocabulary)
                    .await?
                    .unwrap_or(usual)
            }
        };
        if workload
            .budget()
            .is_some_and(|budget| budget.input.0 <= style.overhead)
        {
            let added = text::count(style.overhead as usize, "token");
            self.warn(format!(
                "the server adds {added} to every prompt, so none can be as short as input-len asks"
            ));
        }
        Ok(Bodies::new(workload, &self.model, &style))
    }

    /// From two prompts of different lengths. `None` if the server's count does not rise by one for each word.
    async fn measured_style(
        &mut self,
        workload: &Workload,
        vocabulary: Vocabulary,
    ) -> Result<Option<PromptStyle>, Unanswered> {
        const FEW: u32 = 4;
        let mut style = PromptStyle::bare(vocabulary);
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

    /// Everyday words, less those that the server's tokenizer splits.
    async fn common_words(&self) -> Vocabulary {
        let words: Vec<&str> = COMMON_WORDS.split_whitespace().collect();
        let texts: Vec<String> = std::iter::once(OPENER.to_owned())
            .chain(words.iter().map(|word| format!("{OPENER} {word}")))
            .collect();
        let counts = self
            .control
            .count_tokens(
                &self.model,
                &texts.iter().map(String::as_str).collect::<Vec<_>>(),
            )
            .await;
        let whole = counts.map(|counts| {
            words
                .iter()
                .zip(&counts[1..])
                .filter(|(_, count)| **count == counts[0] + 1)
                .map(|(word, _)| *word)
                .collect::<Vec<_>>()
        });
        Vocabulary::Words(
            whole
                .filter(|whole| whole.len() >= 8)
                .unwrap_or(words)
                .into_iter()
                .map(str::to_owned)
                .collect(),
        )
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
