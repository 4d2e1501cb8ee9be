//! From bench's flags to a connection and a workload.

use anyhow::{Context, Result, ensure};
use regex::Regex;
use reqwest::header::HeaderValue;
use serde_json::{Map, Value, json};

use super::arguments::{Arguments, Backend, DatasetName};
use crate::cli::console;
use crate::config::Endpoint;
use crate::config::secret_signs::is_secret_name;
use crate::config::secrets::Secrets;
use crate::load::{Connection, hub_client};
use crate::run::fit_dataset;
use crate::server::{Control, ModelTokenizer};
use crate::workload::dataset::Dataset;
use crate::workload::model_files::ModelFiles;
use crate::workload::{Api, Arrivals, Images, Length, Prefix, Prompts, Workload, WorkloadSpec};

/// `KEY=VALUE` options. A value is never quoted back, because it may be a secret.
pub fn pairs<'a>(flag: &str, given: &'a [String]) -> Result<Vec<(&'a str, &'a str)>> {
    let pair = |text: &'a String| {
        text.find(['=', ':'])
            .map(|at| (text[..at].trim(), text[at + 1..].trim()))
    };
    given
        .iter()
        .map(pair)
        .collect::<Option<_>>()
        .with_context(|| format!("{flag} takes KEY=VALUE"))
}

impl Arguments {
    pub fn connection(&self) -> Result<Connection> {
        let host = if self.host.parse::<std::net::Ipv6Addr>().is_ok() {
            format!("[{}]", self.host)
        } else {
            self.host.clone()
        };
        let base = self
            .base_url
            .clone()
            .unwrap_or_else(|| format!("{host}:{}", self.port));
        let url = if base.contains("://") {
            base
        } else {
            format!("http://{base}")
        };
        let (mut secrets, headers) = (Secrets::default(), pairs("--header", &self.header)?);
        secrets.need("OPENAI_API_KEY");
        headers
            .iter()
            .filter(|(name, _)| is_secret_name(name))
            .for_each(|(name, value)| secrets.keep(name, (*value).to_owned()));
        let endpoint = Endpoint {
            url,
            api_key_env: Some("OPENAI_API_KEY".to_owned()),
            headers: headers
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .collect(),
            ca_cert: self.ca_cert.clone(),
            ..Endpoint::default()
        };
        let mut connection = Connection::new(&endpoint, &secrets)?;
        connection.insecure = self.insecure;
        connection.request_id_prefix = self.request_id_prefix.clone();
        ensure!(
            self.request_id_prefix
                .iter()
                .all(|prefix| HeaderValue::try_from(prefix).is_ok()),
            "--request-id-prefix has a character that HTTP does not allow"
        );
        let Some(route) = self
            .endpoint
            .as_ref()
            .map(|route| format!("/{}", route.trim_start_matches('/')))
        else {
            return Ok(connection);
        };
        let mismatched = self.backend == Backend::OpenaiChat && route == Api::Completions.route();
        ensure!(
            !mismatched,
            "--backend openai-chat cannot use --endpoint {route}; leave --endpoint out, or use {}",
            Api::Chat.route()
        );
        // A base URL that ends in /v1 must not get a second one.
        let url = if route.starts_with("/v1/") {
            connection.url(&route)
        } else {
            format!("{}{route}", endpoint.url.trim_end_matches('/'))
        };
        Ok(connection.with_route(url))
    }

    fn api(&self) -> Api {
        let route = self.endpoint.as_deref().unwrap_or_default();
        match self.backend {
            Backend::OpenaiEmbeddings => Api::Embeddings,
            Backend::VllmRerank => Api::Rerank,
            Backend::OpenaiChat => Api::Chat,
            _ if route.ends_with("chat/completions") => Api::Chat,
            _ => Api::Completions,
        }
    }

    fn images(&self) -> Result<Images> {
        let bucket = Regex::new(r"\(\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*\)[^:]?\s*:\s*([\d.]+)")?;
        let mut sizes = Vec::new();
        for found in bucket.captures_iter(&self.random_mm_bucket_config) {
            let (whole, [height, width, frames, share]) = found.extract();
            let side = |text: &str| {
                text.parse()
                    .ok()
                    .filter(|side| Images::SIDES.contains(side))
            };
            if let Some(share) = share.parse().ok().filter(|share| *share > 0.0) {
                let size = side(width).zip(side(height)).filter(|_| frames == "1");
                let (least, most) = Images::SIDES.into_inner();
                sizes.push((size.with_context(|| format!("--random-mm-bucket-config: {whole} is no image of {least} to {most} pixels a side; video is not supported"))?, share));
            }
        }
        ensure!(
            (1..=Images::MOST_SIZES).contains(&sizes.len()),
            "--random-mm-bucket-config takes up to {} sizes, as in '{{(720, 1280, 1): 1.0}}'",
            Images::MOST_SIZES
        );
        let (base, ratio) = (
            f64::from(self.random_mm_base_items_per_request),
            self.random_mm_num_mm_items_range_ratio,
        );
        let limit = self
            .random_mm_limit_mm_per_prompt
            .as_ref()
            .and_then(|limits| limits.get("image")?.as_f64());
        let count = (
            (base * (1.0 - ratio)) as u32,
            (base * (1.0 + ratio))
                .ceil()
                .min(limit.unwrap_or(Images::MOST.into())) as u32,
        );
        ensure!(
            count.0 <= count.1,
            "--random-mm-limit-mm-per-prompt allows fewer images than each request is to have"
        );
        Ok(Images { count, sizes })
    }

    fn extra_body(&self) -> Map<String, Value> {
        let sampling = [
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("top_k", json!(self.top_k)),
            ("min_p", json!(self.min_p)),
            ("frequency_penalty", json!(self.frequency_penalty)),
            ("presence_penalty", json!(self.presence_penalty)),
            ("repetition_penalty", json!(self.repetition_penalty)),
            ("logprobs", json!(self.logprobs)),
            ("chat_template_kwargs", json!(self.chat_template_kwargs)),
        ];
        let given = sampling
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.to_owned(), value));
        given
            .chain(self.extra_body.clone().unwrap_or_default())
            .collect()
    }

    /// All but the lengths.
    fn common_spec(&self) -> Result<WorkloadSpec> {
        let (api, name) = (self.api(), self.dataset_name);
        let is_random = matches!(
            name,
            DatasetName::Random | DatasetName::RandomMm | DatasetName::RandomRerank
        );
        ensure!(
            name != DatasetName::RandomMm || api == Api::Chat,
            "random-mm needs --backend openai-chat"
        );
        ensure!(
            name != DatasetName::RandomRerank || api == Api::Rerank,
            "random-rerank needs --backend vllm-rerank"
        );
        let has_parts = api == Api::Rerank || self.random_batch_size > 1;
        ensure!(
            !has_parts || (!api.generates() && is_random && self.random_prefix_len == 0),
            "reranking and --random-batch-size need random prompts without a prefix, and --backend vllm-rerank or openai-embeddings"
        );
        let common = WorkloadSpec {
            images: (name == DatasetName::RandomMm)
                .then(|| self.images())
                .transpose()?,
            adapters: self
                .lora_modules
                .iter()
                .map(|name| (name.clone(), 1.0))
                .collect(),
            prompts: Some(Prompts::RandomWords),
            in_order: self.disable_shuffle,
            ignores_sessions: true,
            round_robin: self.lora_assignment == "round-robin",
            documents: has_parts.then_some(self.random_batch_size),
            api: Some(api),
            arrivals: if self.burstiness.is_finite() {
                Arrivals::Gamma(self.burstiness)
            } else {
                Arrivals::Constant
            },
            ignore_eos: self.ignore_eos || is_random,
            extra_body: self.extra_body(),
            ..WorkloadSpec::default()
        };
        let reserved = [
            "prompt",
            "messages",
            "stream",
            "max_tokens",
            "max_completion_tokens",
        ]
        .into_iter()
        .find(|field| common.extra_body.contains_key(*field));
        ensure!(
            reserved.is_none(),
            "--extra-body: bench sets `{}` itself; use the length flags",
            reserved.unwrap_or_default()
        );
        Ok(common)
    }

    /// With the dataset, if there is one. Its lengths have yet to be counted.
    pub fn spec(&self) -> Result<(WorkloadSpec, Option<Dataset>)> {
        let exactly = |tokens: u32| Length::Between(tokens, tokens);
        let around = |added: u32, tokens: u32, ratio: f64| {
            let tokens = f64::from(tokens);
            Length::Between(
                added + ((tokens * (1.0 - ratio)) as u32).max(1),
                added + (tokens * (1.0 + ratio)).ceil() as u32,
            )
        };
        let (common, api) = (self.common_spec()?, self.api());
        let (input, output, prefix, prefix_groups) = match self.dataset_name {
            DatasetName::Random | DatasetName::RandomMm | DatasetName::RandomRerank => {
                let input = around(
                    self.random_prefix_len,
                    self.input_len.unwrap_or(self.random_input_len),
                    self.random_range_ratio.input,
                );
                (
                    input,
                    around(
                        0,
                        self.output_len.unwrap_or(self.random_output_len),
                        self.random_range_ratio.output,
                    ),
                    self.random_prefix_len,
                    1,
                )
            }
            DatasetName::PrefixRepetition => {
                let (prefix, output) = (
                    self.prefix_repetition_prefix_len,
                    self.output_len.unwrap_or(self.prefix_repetition_output_len),
                );
                (
                    exactly(prefix + self.prefix_repetition_suffix_len),
                    exactly(output),
                    prefix,
                    self.prefix_repetition_num_prefixes,
                )
            }
            name => {
                let path = self
                    .dataset_path
                    .as_ref()
                    .context("this --dataset-name needs --dataset-path FILE")?;
                let mut dataset = Dataset::read(path, &common)?;
                // Pruning may leave only a part of the rows, so more are kept than will be sent.
                dataset.thin_text((3 * self.num_prompts as usize).max(1000));
                let custom = self
                    .custom_output_len
                    .or((!dataset.texts().is_empty()).then_some(256))
                    .and_then(|tokens| u32::try_from(tokens).ok());
                let own = match name {
                    DatasetName::Custom => custom,
                    DatasetName::Sharegpt => self.sharegpt_output_len,
                    _ => None,
                };
                ensure!(
                    !dataset.is_chat_log() || self.api() == Api::Chat,
                    "the dataset is a chat log; add --backend openai-chat"
                );
                return Ok((
                    WorkloadSpec {
                        output: self
                            .output_len
                            .or(own)
                            .filter(|_| api.generates())
                            .map(exactly),
                        dataset: Some(path.clone()),
                        ..common
                    },
                    Some(dataset),
                ));
            }
        };
        ensure!(
            self.dataset_path.is_none(),
            "random prompts use no --dataset-path; add --dataset-name sharegpt, burstgpt or custom"
        );
        Ok((
            WorkloadSpec {
                input: Some(input),
                output: api.generates().then_some(output),
                prefix: Prefix::Tokens(prefix),
                prefix_groups,
                ..common
            },
            None,
        ))
    }

    /// The server can count made-up prompts, so for them the hub is not worth waiting for.
    pub async fn model_tokenizer(&self, model: &str, spec: &WorkloadSpec) -> ModelTokenizer {
        let needs_hub = spec.dataset.is_some() || self.tokenizer.is_some();
        let files = |name: &str| {
            let hub =
                (needs_hub && !self.skip_tokenizer_init && !std::path::Path::new(name).exists())
                    .then(hub_client)
                    .flatten();
            ModelFiles {
                model: name.to_owned(),
                hub,
                ..ModelFiles::default()
            }
        };
        let tokenizer = if self.skip_tokenizer_init {
            ""
        } else {
            self.tokenizer.as_deref().unwrap_or(model)
        };
        ModelTokenizer::load(&files(model), &files(tokenizer)).await
    }

    pub async fn dataset_workload(
        &self,
        spec: WorkloadSpec,
        dataset: Dataset,
        context: Option<u32>,
        model_tokenizer: &ModelTokenizer,
        server: (&Control, &str),
    ) -> Result<Workload> {
        let is_text = !dataset.texts().is_empty();
        let (mut dataset, warnings) =
            fit_dataset(dataset, &spec, context, Some(model_tokenizer), Some(server)).await?;
        warnings.iter().for_each(console::warn);
        if self.dataset_name == DatasetName::Sharegpt {
            let before = dataset.rows.len();
            dataset.rows.retain(|row| {
                (4..=1024).contains(&row.input)
                    && (row.output >= 4 || spec.output.is_some())
                    && row.input + row.output <= 2048
            });
            ensure!(
                !dataset.rows.is_empty(),
                "no row has a prompt of 4 to 1024 tokens and an answer of 4 or more, \
                 as sharegpt needs; use --dataset-name custom"
            );
            if dataset.rows.len() < before {
                console::warn(format!(
                    "as in vLLM, {} of {before} rows are left out for being very short or long",
                    before - dataset.rows.len()
                ));
            }
        } else if is_text && self.api() == Api::Completions && !self.skip_chat_template {
            console::warn(
                "prompts are sent without the chat template that vLLM's client would \
                 add; use --backend openai-chat to have the server add it",
            );
        }
        Workload::from_dataset(spec, dataset)
    }
}
