//! A model's config and tokenizer, from a folder, the Hugging Face cache or the hub.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::model::Architecture;

/// Larger than any real tokenizer.
const MOST_BYTES: u64 = 256 << 20;

/// Where a model's files are looked for.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles {
    pub model: String,
    pub revision: Option<String>,
    /// Variables that the server will get on top of ours, such as `HF_HOME` and `HF_TOKEN`.
    pub env: Vec<(String, String)>,
    /// Without it, the network is never used.
    pub hub: Option<reqwest::Client>,
}

/// What servetune needs from `config.json`.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub context: Option<u32>,
    pub vocab_size: Option<u32>,
    pub attention_heads: Option<u64>,
    pub mixture_of_experts: bool,
    /// What the safetensors index states.
    pub checkpoint_bytes: Option<u64>,
    /// Or why it cannot be sized.
    pub architecture: Result<Architecture, String>,
}

impl Default for ModelConfig {
    fn default() -> ModelConfig {
        ModelConfig {
            context: None,
            vocab_size: None,
            attention_heads: None,
            mixture_of_experts: false,
            checkpoint_bytes: None,
            architecture: Err("its config.json cannot be read".to_owned()),
        }
    }
}

impl ModelFiles {
    fn variable(&self, name: &str) -> Option<String> {
        let given = self
            .env
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.clone());
        given
            .or_else(|| env::var(name).ok())
            .filter(|value| !value.is_empty())
    }

    fn user_cache(&self) -> Option<PathBuf> {
        self.variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(&self.variable("HOME")?).join(".cache")))
    }

    fn home(&self) -> Option<PathBuf> {
        self.variable("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(self.user_cache()?.join("huggingface")))
    }

    /// Where the model lies in the Hugging Face cache, or will. `None` for a model that is a folder.
    pub fn repository(&self) -> Option<PathBuf> {
        let named = self
            .variable("HF_HUB_CACHE")
            .or_else(|| self.variable("HUGGINGFACE_HUB_CACHE"));
        let repository = named
            .map(PathBuf::from)
            .or_else(|| Some(self.home()?.join("hub")))?
            .join(format!("models--{}", self.model.replace('/', "--")));
        (!Path::new(&self.model).exists()).then_some(repository)
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        let repository = self.repository()?;
        let revision = self.revision.as_deref().unwrap_or("main");
        let commit = std::fs::read_to_string(repository.join("refs").join(revision))
            .unwrap_or_else(|_| revision.to_owned());
        Some(repository.join("snapshots").join(commit.trim()).join(file))
            .filter(|path| path.is_file())
    }

    async fn read(&self, file: &str) -> Result<Vec<u8>> {
        let folder = Path::new(&self.model);
        let local = if folder.is_dir() {
            Some(folder.join(file))
        } else {
            self.cached(file)
        };
        if let Some(path) = local
            .or_else(|| (folder.is_file() && folder.ends_with(file)).then(|| folder.to_owned()))
        {
            return std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        }
        let is_on = |name: &str| {
            self.variable(name).is_some_and(|value| {
                ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())
            })
        };
        let hub_id = !self.model.starts_with(['/', '.']) && self.model.matches('/').count() <= 1;
        let online = if hub_id && !is_on("HF_HUB_OFFLINE") && !is_on("TRANSFORMERS_OFFLINE") {
            self.hub.as_ref()
        } else {
            None
        };
        let client = online.ok_or_else(|| {
            anyhow!(
                "{} is not a folder, and {file} is not in the Hugging Face cache",
                self.model
            )
        })?;

        let endpoint = self
            .variable("HF_ENDPOINT")
            .unwrap_or_else(|| "https://huggingface.co".to_owned());
        let url = format!(
            "{}/{}/resolve/{}/{file}",
            endpoint.trim_end_matches('/'),
            self.model,
            self.revision.as_deref().unwrap_or("main")
        );
        let mut request = client.get(&url).timeout(Duration::from_secs(120));
        let token_file = self
            .variable("HF_TOKEN_PATH")
            .map(PathBuf::from)
            .or_else(|| Some(self.home()?.join("token")));
        if let Some(token) = self
            .variable("HF_TOKEN")
            .or_else(|| std::fs::read_to_string(token_file?).ok())
        {
            request = request.bearer_auth(token.trim());
        }
        let response = request
            .send()
            .await
            .map_err(|error| anyhow!("cannot fetch {url}: {}", error.without_url()))?;
        ensure!(
            response.status().is_success(),
            "{url} answered {}; a gated model needs HF_TOKEN",
            response.status()
        );
        ensure!(
            response
                .content_length()
                .is_none_or(|bytes| bytes <= MOST_BYTES),
            "{url} is larger than {} MiB",
            MOST_BYTES >> 20
        );
        Ok(response
            .bytes()
            .await
            .map_err(|error| anyhow!("cannot fetch {url}: {}", error.without_url()))?
            .to_vec())
    }

    /// Keeps a copy of what comes from the hub, so that `plan` and the simulator, which use no network, can size a model
    /// that has not been downloaded.
    async fn read_json(&self, file: &str) -> Result<Value> {
        let name = format!(
            "{}@{}@{file}",
            self.model,
            self.revision.as_deref().unwrap_or("main")
        )
        .replace('/', "--");
        let is_remote = self.repository().is_some() && self.cached(file).is_none();
        let copy = self
            .user_cache()
            .filter(|_| is_remote)
            .map(|cache| cache.join("servetune/models").join(name));
        let read = match (self.read(file).await, copy) {
            (Ok(bytes), Some(copy)) => {
                // A cache that cannot be written costs only the sizes in a later plan.
                let _ = copy.parent().map(std::fs::create_dir_all);
                let _ = std::fs::write(copy, &bytes);
                bytes
            }
            (Err(error), Some(copy)) if self.hub.is_none() => std::fs::read(copy).or(Err(error))?,
            (read, _) => read?,
        };
        Ok(serde_json::from_slice(&read)?)
    }

    pub async fn tokenizer(&self) -> Result<Tokenizer> {
        let unreadable = |error| anyhow!("the tokenizer of {} cannot be read: {error}", self.model);
        let mut tokenizer =
            Tokenizer::from_bytes(self.read("tokenizer.json").await?).map_err(unreadable)?;
        // A tokenizer file may ask for padding or truncation, which would falsify every count.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(unreadable)?;
        Ok(tokenizer)
    }

    /// The size of a checkpoint in several files, by its own index.
    async fn checkpoint_bytes(&self) -> Option<u64> {
        let index = self.read_json("model.safetensors.index.json").await.ok()?;
        index["metadata"]["total_size"].as_u64()
    }

    pub async fn config(&self) -> Result<ModelConfig> {
        let whole = self.read_json("config.json").await?;
        let config = whole.get("text_config").unwrap_or(&whole);
        let number = |key: &str| config.get(key).and_then(Value::as_u64);
        let length_keys = [
            "max_position_embeddings",
            "n_positions",
            "max_seq_len",
            "seq_length",
            "model_max_length",
            "max_sequence_length",
        ];
        // Some kinds of RoPE scaling stretch the context beyond the stated length, so only the server can say then.
        let scaling = config
            .get("rope_scaling")
            .or(config.get("rope_parameters"))
            .filter(|scaling| scaling.get("factor").is_some());
        let stretched = scaling
            .is_some_and(|scaling| scaling.get("rope_type").is_none_or(|kind| kind != "llama3"));
        let checkpoint_bytes = self.checkpoint_bytes().await;
        Ok(ModelConfig {
            context: if stretched {
                None
            } else {
                length_keys
                    .into_iter()
                    .filter_map(number)
                    .min()
                    .and_then(|length| length.try_into().ok())
            },
            vocab_size: number("vocab_size").and_then(|size| size.try_into().ok()),
            attention_heads: number("num_attention_heads"),
            checkpoint_bytes,
            architecture: Architecture::read(&whole, checkpoint_bytes),
            mixture_of_experts: ["num_local_experts", "num_experts", "n_routed_experts"]
                .into_iter()
                .filter_map(number)
                .any(|count| count > 1),
        })
    }
}
