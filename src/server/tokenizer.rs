//! What prompts for one model are made from. Loaded once for each model, while its first server starts.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use tokenizers::Tokenizer;

use crate::config::{Sweep, Target};
use crate::domain::Candidate;
use crate::domain::text;
use crate::engine::Knob;
use crate::load::hub_client;
use crate::workload::model_files::ModelFiles;
use crate::workload::{Vocabulary, WorkloadSpec};

pub struct ModelTokenizer {
    /// The tokenizer's name, for messages.
    pub name: String,
    pub tokenizer: Option<Tokenizer>,
    /// Why there is no tokenizer.
    pub problem: Option<String>,
    vocab_size: Option<u32>,
    words: OnceCell<Option<Vocabulary>>,
}

impl ModelTokenizer {
    /// `model` gives the size of the embedding table, and `tokenizer` the tokens.
    pub async fn load(model: &ModelFiles, tokenizer: &ModelFiles) -> ModelTokenizer {
        let (config, loaded) = tokio::join!(model.config(), tokenizer.tokenizer());
        ModelTokenizer {
            name: tokenizer.model.clone(),
            problem: loaded.as_ref().err().map(|error| format!("{error:#}")),
            tokenizer: loaded.ok(),
            vocab_size: config.ok().and_then(|config| config.vocab_size),
            words: OnceCell::new(),
        }
    }

    pub fn ids(&self) -> Vocabulary {
        Vocabulary::ids(self.tokenizer.as_ref(), self.vocab_size)
    }

    pub fn words(&self) -> Option<Vocabulary> {
        self.words
            .get_or_init(|| Vocabulary::words(self.tokenizer.as_ref()?))
            .clone()
    }

    pub fn prose(&self) -> Option<Vocabulary> {
        let tokenizer = self.tokenizer.as_ref()?;
        let marked = tokenizer
            .encode_fast(Vocabulary::marked_prose(), false)
            .ok()?;
        Vocabulary::prose(marked.get_ids())
    }

    pub fn count(&self, texts: &[&str]) -> Option<Vec<u32>> {
        let tokenizer = self.tokenizer.as_ref()?;
        // In small batches of short pieces, because an encoding is many times larger than its text.
        let all = texts.iter().enumerate();
        let pieces: Vec<(usize, &str)> = all
            .flat_map(|(index, text)| pieces(text).map(move |piece| (index, piece)))
            .collect();
        let mut counts = vec![0; texts.len()];
        for batch in pieces.chunks(16) {
            let (indices, texts): (Vec<usize>, Vec<&str>) = batch.iter().copied().unzip();
            let encoded = tokenizer.encode_batch_fast(texts, false).ok()?;
            for (index, tokens) in indices.into_iter().zip(encoded) {
                counts[index] += tokens.len() as u32;
            }
        }
        Some(counts)
    }
}

fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    const BYTES: usize = 256 << 10;
    std::iter::from_fn(move || {
        let piece;
        (piece, text) = text.split_at(text.floor_char_boundary(BYTES));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

/// Where a candidate's model is looked for. The simulator never needs the hub.
pub fn model_files(sweep: &Sweep, candidate: &Candidate, online: bool) -> ModelFiles {
    let env: Vec<(String, String)> = candidate
        .env
        .clone()
        .into_iter()
        .chain(sweep.secrets.variables())
        .collect();

    let simulated = matches!(sweep.target, Target::Simulate(_));
    let hub = (online && !simulated && !std::path::Path::new(&candidate.model).is_dir())
        .then(hub_client)
        .flatten();
    ModelFiles {
        model: candidate.model.clone(),
        revision: candidate.word(Knob::Revision),
        download_dir: candidate
            .flags
            .get(Knob::DownloadDir.key())
            .map(|dir| sweep.dir.join(text::word(dir))),
        env,
        hub,
    }
}

/// The latest tokenizers, by model and tokenizer.
#[derive(Default)]
pub struct ModelTokenizers(RefCell<HashMap<(String, String), Rc<ModelTokenizer>>>);

impl ModelTokenizers {
    pub async fn get(
        &self,
        sweep: &Sweep,
        candidate: &Candidate,
        spec: &WorkloadSpec,
        online: bool,
    ) -> Rc<ModelTokenizer> {
        /// A tokenizer takes up to 100 MB, so a sweep over many models must not keep them all.
        const KEPT: usize = 2;
        let name = spec
            .tokenizer
            .clone()
            .or_else(|| candidate.word(Knob::Tokenizer))
            .unwrap_or_else(|| candidate.model.clone());
        let key = (candidate.model.clone(), name.clone());
        if let Some(known) = self.0.borrow().get(&key) {
            return Rc::clone(known);
        }
        let tokenizer = model_files(
            sweep,
            &Candidate {
                model: name,
                ..candidate.clone()
            },
            online,
        );
        let model_tokenizer =
            Rc::new(ModelTokenizer::load(&model_files(sweep, candidate, online), &tokenizer).await);
        let mut known = self.0.borrow_mut();
        if known.len() >= KEPT {
            known.clear();
        }
        Rc::clone(known.entry(key).or_insert(model_tokenizer))
    }
}
