//! A server's routes other than generation. A gateway may lack any of them.

use std::cell::Cell;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Client, Method};
use serde_json::{Value, json};

use crate::config::Endpoint;
use crate::config::secrets::Secrets;
use crate::domain::{Cause, EngineName, Fault, FaultKind, ServerInfo, text};
use crate::engine::Engine;
use crate::engine::Gauges;
use crate::load::{Connection, describe};
use crate::workload::Api;
use futures_util::future::join_all;

const MODELS: &str = "/v1/models";
const QUICK: Duration = Duration::from_secs(10);
const MOST_BODY_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Control {
    pub connection: Connection,
    pub client: Client,
    /// As it was given, until the server's list of models says otherwise.
    engine: Cell<EngineName>,
    /// The replicas behind a router, which answers for only one of them.
    backends: Vec<Control>,
}

pub struct Reply {
    pub status: u16,
    body: Vec<u8>,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

/// A model that a server lists.
#[derive(Clone, Debug)]
pub struct Listed {
    pub id: String,
    pub root: Option<String>,
    pub context: Option<u32>,
}

/// What a status means for someone who has to put it right.
pub fn cure(status: u16) -> &'static str {
    match status {
        401 | 403 => "check the API key (server.api-key-env, or OPENAI_API_KEY for bench)",
        404 | 405 => {
            "check the URL, the model's name, and whether the server takes completions or chat"
        }
        300..=399 => "use the URL that it redirects to",
        400 | 413 | 422 => "check the lengths against the server's context, and the extra body",
        429 => "the server is limiting the rate; raise its limit for the test",
        _ => "see the server's log",
    }
}

impl Control {
    pub fn new(connection: Connection) -> anyhow::Result<Control> {
        Ok(Control {
            client: connection.client()?,
            engine: Cell::default(),
            backends: Vec::new(),
            connection,
        })
    }

    /// Its backends are reached with the same key, headers and certificates.
    pub fn of(endpoint: &Endpoint, secrets: &Secrets) -> anyhow::Result<Control> {
        let at = |url: &String| {
            Control::new(Connection::new(
                &Endpoint {
                    url: url.clone(),
                    ..endpoint.clone()
                },
                secrets,
            )?)
        };
        Ok(Control {
            backends: endpoint.backends.iter().map(at).collect::<Result<_, _>>()?,
            ..at(&endpoint.url)?
        })
    }

    /// For a server that may not say which engine it is.
    pub fn expecting(self, engine: EngineName) -> Control {
        self.backends
            .iter()
            .chain([&self])
            .for_each(|it| it.engine.set(engine));
        self
    }

    /// Of a fleet, the first replica's.
    pub fn engine(&self) -> &'static dyn Engine {
        self.replicas()[0].engine.get().engine()
    }

    /// Those behind it, or else itself.
    pub fn replicas(&self) -> &[Control] {
        match &self.backends[..] {
            [] => std::slice::from_ref(self),
            backends => backends,
        }
    }

    /// Waits for each backend, which has to tell its metrics.
    pub async fn check_backends(&self, patience_s: f64) -> Result<(), Fault> {
        for backend in &self.backends {
            backend.wait_for_models(patience_s).await?;
            if backend
                .own_gauges()
                .await
                .and_then(|it| it.busy())
                .is_none()
            {
                let url = backend.connection.url(self.engine().contract().metrics);
                return Err(self.refusal(format!("{url} gives no metrics of {}; list each replica's own address in server.backends", backend.engine.get())));
            }
        }
        Ok(())
    }

    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
        patience: Duration,
    ) -> reqwest::Result<Reply> {
        let request = self
            .client
            .request(method, self.connection.url(path))
            .timeout(patience);
        let mut response = request
            .body(body.map(|body| body.to_string()).unwrap_or_default())
            .send()
            .await?;
        let mut body = Vec::new();
        while body.len() < MOST_BODY_BYTES
            && let Some(bytes) = response.chunk().await?
        {
            body.extend(bytes);
        }
        Ok(Reply {
            status: response.status().as_u16(),
            body,
        })
    }

    async fn get(&self, path: &str) -> Option<Reply> {
        self.call(Method::GET, path, None, QUICK)
            .await
            .ok()
            .filter(|reply| reply.status == 200)
    }

    pub fn refusal(&self, message: String) -> Fault {
        Fault::new(FaultKind::SetUp, message)
    }

    async fn is_warming_up(&self) -> bool {
        let Some(route) = self.engine.get().engine().contract().ready else {
            return false;
        };
        let reply = self.call(Method::GET, route, None, QUICK).await;
        reply.is_ok_and(|reply| reply.status == 503)
    }

    /// Waits until the server answers, and returns the models that it lists. A server without that route lists none.
    pub async fn wait_for_models(&self, patience_s: f64) -> Result<Vec<Listed>, Fault> {
        let (url, began) = (self.connection.url(MODELS), tokio::time::Instant::now());
        loop {
            let last_seen = match self.call(Method::GET, MODELS, None, QUICK).await {
                Ok(reply) if reply.status == 200 => {
                    let models = reply.json();
                    let mut engines = EngineName::ALL.into_iter();
                    let owner = engines.find(|it| models["data"][0]["owned_by"] == it.key());
                    self.engine.set(owner.unwrap_or(self.engine.get()));
                    if !self.is_warming_up().await {
                        return Ok(listed(&models));
                    }
                    "it was warming up".to_owned()
                }
                Ok(reply) if reply.status >= 500 && reply.status != 501 => {
                    format!("it answered {}", reply.status)
                }
                // The route may be missing or closed; whether the real request is allowed is for the probe to find.
                Ok(_) => return Ok(Vec::new()),
                Err(error) if describe(&error).to_lowercase().contains("certificate") => {
                    return Err(self.refusal(format!(
                        "{url}: {}; give the CA with server.ca-cert or --ca-cert",
                        describe(&error)
                    )));
                }
                Err(error) => describe(&error),
            };
            let waited = began.elapsed();
            if waited.as_secs_f64() >= patience_s {
                let message = if patience_s > 0.0 {
                    format!(
                        "{url} was not ready within {}: {last_seen}",
                        text::duration(patience_s)
                    )
                } else {
                    format!("{url} does not answer: {last_seen}")
                };
                return Err(self.refusal(message).because(Cause::NotReady));
            }
            tokio::time::sleep(
                (waited / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)),
            )
            .await;
        }
    }

    /// Fails if a request would be turned away, or answered by something that is no API. This one has no prompt, and so
    /// costs the server nothing.
    pub async fn check_access(&self, model: &str, api: Api) -> Result<(), Fault> {
        let url = self.connection.generation_url(api);
        let reply = self
            .call(
                Method::POST,
                api.route(),
                Some(json!({"model": model})),
                QUICK,
            )
            .await;
        let reply =
            reply.map_err(|error| self.refusal(format!("POST {url}: {}", describe(&error))))?;
        let cure = match reply.status {
            300..=399 | 401 | 403 => cure(reply.status),
            _ if reply.text().trim_start().starts_with('<') => {
                "that is a web page, such as a login's; check server.url and the key"
            }
            _ => return Ok(()),
        };
        Err(self.refusal(format!(
            "POST {url}: HTTP {}: {}; {cure}",
            reply.status,
            text::excerpt(&reply.text(), 200)
        )))
    }

    pub async fn why_no_models(&self) -> Fault {
        let answer = match self.call(Method::GET, MODELS, None, QUICK).await {
            Ok(reply) => format!(
                "answered {}: {}; {}",
                reply.status,
                text::excerpt(&reply.text(), 200),
                cure(reply.status)
            ),
            Err(error) => describe(&error),
        };
        self.refusal(format!(
            "no model is listed: {} {answer}",
            self.connection.url(MODELS)
        ))
    }

    /// The model to ask for: the wanted one if the server lists it, or else its only one. SGLang's router lists `unknown`.
    pub fn choose_model(&self, wanted: &str, models: &[Listed]) -> Result<Listed, Fault> {
        let by_id = models.iter().find(|model| model.id == wanted);
        let by_root = || {
            models.iter().find(|model| {
                model.root.as_deref().map(|root| root.trim_end_matches('/'))
                    == Some(wanted.trim_end_matches('/'))
            })
        };
        match (by_id.or_else(by_root), models) {
            (Some(model), _) => Ok(model.clone()),
            (None, [model]) if model.id != "unknown" => Ok(model.clone()),
            (None, [] | [_]) => Ok(Listed {
                id: wanted.to_owned(),
                root: None,
                context: None,
            }),
            (None, _) => {
                let names = models
                    .iter()
                    .take(30)
                    .map(|model| text::excerpt(&model.id, 80))
                    .collect::<Vec<_>>()
                    .join(", ");
                Err(self.refusal(format!(
                    "the server has no model `{wanted}`; name one of {names}"
                )))
            }
        }
    }

    pub async fn profile(&self, on: bool) -> Result<(), Fault> {
        /// Writing a trace can take minutes.
        const PATIENCE: Duration = Duration::from_secs(600);
        let route = self.engine().contract().profile[usize::from(on)];
        match self.call(Method::POST, route, None, PATIENCE).await {
            Ok(reply) if reply.status == 200 => Ok(()),
            Ok(reply) => Err(self.refusal(format!(
                "{route} answered {}: {}",
                reply.status,
                text::excerpt(&reply.text(), 200)
            ))),
            Err(error) => Err(self.refusal(format!("{route}: {}", describe(&error)))),
        }
    }

    pub async fn gauges(&self) -> Option<Gauges> {
        if self.backends.is_empty() {
            return self.own_gauges().await;
        }
        let each = join_all(self.backends.iter().map(Control::own_gauges)).await;
        Some(Gauges::of_fleet(each.into_iter().collect::<Option<_>>()?))
    }

    async fn own_gauges(&self) -> Option<Gauges> {
        Some(
            self.engine()
                .read_gauges(&self.get(self.engine().contract().metrics).await?.text()),
        )
    }

    /// False if the server refuses connections or says that its engine is dead. A hung one still counts as alive.
    pub async fn is_alive(&self) -> bool {
        self.call(Method::GET, self.engine().contract().health, None, QUICK)
            .await
            .map_or_else(
                |error| error.is_timeout(),
                |reply| ![500, 503].contains(&reply.status),
            )
    }

    /// With the server's whole configuration, if it tells that. A fleet's limits are those of all replicas together.
    pub async fn info(&self) -> (ServerInfo, Value) {
        /// vLLM lists every installed package for this route, which is slow on a shared file system.
        const PATIENCE: Duration = Duration::from_secs(120);
        let (first, count) = (&self.replicas()[0], self.replicas().len() as u32);
        // It may answer nothing else meanwhile.
        let (version, gauges) =
            tokio::join!(first.get(self.engine().contract().version), self.gauges());
        let config = first
            .call(Method::GET, self.engine().contract().info, None, PATIENCE)
            .await;
        let config = config.map(|reply| reply.json()).unwrap_or_default();
        let each = self.engine().read_info(&config);
        let info = ServerInfo {
            max_seqs: each.max_seqs.map(|seqs| seqs.saturating_mul(count)),
            max_tokens: each.max_tokens.map(|tokens| tokens.saturating_mul(count)),
            version: version.and_then(|reply| {
                reply.json()["version"]
                    .as_str()
                    .map(|version| text::excerpt(version, 60))
            }),
            engine: self.engine().contract().name,
            kv_tokens: (gauges.as_ref().and_then(|it| it.kv_tokens))
                .or(each.kv_tokens.map(|it| it.saturating_mul(count.into()))),
            block_size: gauges.and_then(|it| it.block_size).or(each.block_size),
            ..each
        };
        (info, config)
    }

    async fn tokenized(&self, model: &str, text: &str) -> Option<Value> {
        let body = json!({"model": model, "prompt": text, "add_special_tokens": false});
        let reply = self.replicas()[0].call(
            Method::POST,
            self.engine().contract().tokenize,
            Some(body),
            QUICK,
        );
        Some(reply.await.ok()?.json())
    }

    /// By the server's own tokenizer, if it offers that.
    pub async fn token_ids(&self, model: &str, text: &str) -> Option<Vec<u32>> {
        let reply = self.tokenized(model, text).await?;
        serde_json::from_value(reply.get("tokens")?.clone()).ok()
    }

    /// The number of each text's tokens, likewise.
    pub async fn count_tokens(&self, model: &str, texts: &[&str]) -> Option<Vec<u32>> {
        let count = async |text: &&str| {
            let reply = self.tokenized(model, text).await.ok_or(())?;
            reply["count"]
                .as_u64()
                .or_else(|| Some(reply["tokens"].as_array()?.len() as u64))
                .map(|count| count as u32)
                .ok_or(())
        };
        stream::iter(texts)
            .map(count)
            .buffered(8)
            .try_collect()
            .await
            .ok()
    }
}

fn listed(reply: &Value) -> Vec<Listed> {
    let model = |model: &Value| {
        let context = model["max_model_len"]
            .as_u64()
            .and_then(|length| length.try_into().ok());
        Some(Listed {
            id: model["id"].as_str()?.to_owned(),
            root: model["root"].as_str().map(str::to_owned),
            context,
        })
    };
    reply["data"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(model)
        .collect()
}
