//! A model's config and tokenizer, from a folder, the Hugging Face cache or the hub.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::domain::text;
use crate::engine::Pooling;
use crate::model::ModelConfig;

/// Larger than any real tokenizer.
const MOST_BYTES: u64 = 256 << 20;
/// The largest real configs list every module's quantisation, in a few hundred kilobytes.
const MOST_CONFIG_BYTES: usize = 4 << 20;
const MOST_NESTING: usize = 32;

/// Where a model's files are looked for.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles {
    pub model: String,
    pub revision: Option<String>,
    /// Where the weights go, if not to the cache. vLLM still looks for the config and the tokenizer there.
    pub download_dir: Option<PathBuf>,
    /// Variables that the server will get on top of ours, such as `HF_HOME` and `HF_TOKEN`.
    pub env: Vec<(String, String)>,
    /// Without it, the network is never used.
    pub hub: Option<reqwest::Client>,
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

    /// With a leading `~` expanded, as the hub's own library does.
    fn folder(&self, name: &str) -> Option<PathBuf> {
        let typed = PathBuf::from(self.variable(name)?);
        let in_home = typed.strip_prefix("~").ok().zip(self.variable("HOME"));
        Some(in_home.map_or(typed.clone(), |(rest, home)| Path::new(&home).join(rest)))
    }

    fn user_cache(&self) -> Option<PathBuf> {
        self.folder("XDG_CACHE_HOME")
            .or_else(|| Some(self.folder("HOME")?.join(".cache")))
    }

    fn home(&self) -> Option<PathBuf> {
        self.folder("HF_HOME")
            .or_else(|| Some(self.user_cache()?.join("huggingface")))
    }

    /// Where the model may lie: in the download folder, and in the Hugging Face cache. Nowhere for a model that is a folder.
    fn repositories(&self) -> impl Iterator<Item = PathBuf> {
        let named = self
            .folder("HF_HUB_CACHE")
            .or_else(|| self.folder("HUGGINGFACE_HUB_CACHE"));
        let caches = self
            .download_dir
            .clone()
            .into_iter()
            .chain(named.or_else(|| Some(self.home()?.join("hub"))));
        let name = format!("models--{}", self.model.replace('/', "--"));
        caches
            .filter(|_| !Path::new(&self.model).exists())
            .map(move |cache| cache.join(&name))
    }

    /// Where the weights lie, or will.
    pub fn repository(&self) -> Option<PathBuf> {
        self.repositories().next()
    }

    /// Whether the server streams it from object storage, where we cannot look.
    pub fn is_in_object_storage(&self) -> bool {
        self.model.contains("://")
    }

    /// The commit that the revision stands for in the Hugging Face cache.
    pub fn cached_commit(&self) -> Option<String> {
        let reference = Path::new("refs").join(self.revision.as_deref().unwrap_or("main"));
        let commit = self
            .repositories()
            .find_map(|repository| std::fs::read_to_string(repository.join(&reference)).ok());
        Some(commit?.trim().to_owned())
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        let commit = self
            .cached_commit()
            .or(self.revision.clone())
            .unwrap_or_else(|| "main".to_owned());
        let mut places = self
            .repositories()
            .map(|repository| repository.join("snapshots").join(&commit).join(file));
        places.find(|path| path.is_file())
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
    async fn read_kept(&self, file: &str) -> Result<Vec<u8>> {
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
        Ok(read)
    }

    /// As JSON5, because Python writes `Infinity` and `NaN`.
    async fn read_config(&self, file: &str) -> Result<Value> {
        let bytes = self.read_kept(file).await?;
        ensure!(
            bytes.len() <= MOST_CONFIG_BYTES,
            "{file} is larger than {} MiB",
            MOST_CONFIG_BYTES >> 20
        );
        let steps = bytes
            .iter()
            .map(|byte| isize::from(b"[{".contains(byte)) - isize::from(b"]}".contains(byte)));
        ensure!(
            text::nesting(steps) <= MOST_NESTING,
            "{file} is nested more than {MOST_NESTING} levels deep"
        );
        json5::from_str(&String::from_utf8_lossy(&bytes)).map_err(|error| {
            anyhow!(
                "{file} is not valid JSON: {}",
                text::excerpt(&error.to_string(), 200)
            )
        })
    }

    /// With the quantisation that ModelOpt declares in a file of its own. A Mistral checkpoint may have only `params.json`.
    async fn whole_config(&self) -> Result<Value> {
        let mut whole = match self.read_config("config.json").await {
            Err(error) => self.read_config("params.json").await.or(Err(error))?,
            config => config?,
        };
        if let Some(fields) = whole.as_object_mut()
            && fields.get("quantization_config").is_none_or(Value::is_null)
            && let Ok(beside) = self.read_config("hf_quant_config.json").await
        {
            fields.insert(
                "quantization_config".to_owned(),
                beside.get("quantization").unwrap_or(&beside).clone(),
            );
        }
        Ok(whole)
    }

    /// As vLLM tells it: by the name of the model's class, or by the modules of sentence-transformers.
    async fn pooling(&self, whole: &Value) -> Option<Pooling> {
        let class = whole["architectures"][0].as_str()?;
        if class.ends_with("ForSequenceClassification") {
            return Some(Pooling::Scores);
        }
        let is_encoder = class.contains("Bert") || class.contains("berta");
        (is_encoder || self.read_kept("modules.json").await.is_ok()).then_some(Pooling::Embeddings)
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
        let index: Value =
            serde_json::from_slice(&self.read_kept("model.safetensors.index.json").await.ok()?)
                .ok()?;
        index["metadata"]["total_size"].as_u64()
    }

    pub async fn config(&self) -> Result<ModelConfig> {
        let whole = self.whole_config().await?;
        let (checkpoint_bytes, pooling) =
            (self.checkpoint_bytes().await, self.pooling(&whole).await);
        Ok(ModelConfig::read(&whole, checkpoint_bytes, pooling))
    }
}
