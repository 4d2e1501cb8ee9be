//! `sim serve`: start-up, and vLLM's control routes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use super::engine::Engine;
use super::options::Options;
use super::refusal::Refusal;
use super::request::{self, Rejection};
use super::{metrics, pooling, streaming};
use crate::workload::Api;

type Shared = State<Arc<Engine>>;

/// Serves until a signal ends it. `words` follow `serve`. Returns the exit status.
pub async fn serve(words: &[String]) -> i32 {
    let started = async {
        let options = Options::parse(words).await?;
        eprintln!(
            "INFO Simulated vLLM {} with the profile {}",
            options.version, options.profile.name
        );
        tokio::time::sleep(Duration::from_secs_f64(options.start_s)).await;
        let listener = listen(&options)
            .await
            .map_err(|error| Refusal(1, format!("OSError: {error}")))?;
        Ok((options, listener))
    };
    let (options, listener) = match started.await {
        Ok(started) => started,
        Err(Refusal(status, message)) => {
            eprintln!("{message}");
            return status;
        }
    };
    eprintln!(
        "INFO GPU KV cache size: {} tokens",
        options.limits.kv_tokens.unwrap_or(0) / u64::from(options.ranks)
    );
    if let Ok(address) = listener.local_addr() {
        eprintln!("INFO Starting vLLM server on http://{address}");
    }
    let engine = Engine::start(options);
    let server = axum::serve(
        listener.tap_io(|stream| drop(stream.set_nodelay(true))),
        router(Arc::clone(&engine)),
    );
    let (Ok(mut terminate), Ok(mut interrupt)) = (
        signal(SignalKind::terminate()),
        signal(SignalKind::interrupt()),
    ) else {
        return 1;
    };
    tokio::select! {
        _ = server.into_future() => 1,
        () = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            drain(&engine).await;
        } => 0,
    }
}

/// As vLLM does, it lets open requests go on for `shutdown-timeout`.
async fn drain(engine: &Engine) {
    let (began, patience) = (
        tokio::time::Instant::now(),
        Duration::from_secs(engine.options.shutdown_s),
    );
    let mut was_busy = true;
    // One more round after the last token lets that reach its client.
    while was_busy && began.elapsed() < patience {
        was_busy = !engine.state().scheduler.is_idle();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn listen(options: &Options) -> std::io::Result<TcpListener> {
    let address = tokio::net::lookup_host((options.host.as_str(), options.port))
        .await?
        .next()
        .ok_or(std::io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // Thousands of streams may open in the same instant.
    socket.listen(16_384)
}

fn router(engine: Arc<Engine>) -> Router {
    let mut router = Router::new()
        .route(
            "/health",
            get(async |State(engine): Shared| {
                if engine.state().dead {
                    StatusCode::SERVICE_UNAVAILABLE
                } else {
                    StatusCode::OK
                }
            }),
        )
        .route(
            "/version",
            get(async |State(engine): Shared| Json(json!({"version": engine.options.version}))),
        )
        .route(
            "/metrics",
            get(async |State(engine): Shared| metrics::page(&engine)),
        )
        .route(
            Api::Embeddings.route(),
            post(|State(engine): Shared, body: Bytes| pooling::embed(engine, body)),
        )
        .route(
            Api::Rerank.route(),
            post(|State(engine): Shared, body: Bytes| pooling::rerank(engine, body)),
        )
        .route("/tokenize", post(tokenize))
        .route("/v1/models", get(models))
        .route(
            Api::Completions.route(),
            post(|State(engine): Shared, body: Bytes| {
                streaming::generate(engine, Api::Completions, body)
            }),
        )
        .route(
            Api::Chat.route(),
            post(|State(engine): Shared, body: Bytes| streaming::generate(engine, Api::Chat, body)),
        );
    if engine.options.dev_mode {
        router = router
            .route("/reset_prefix_cache", post(reset))
            .route("/server_info", get(server_info));
    }
    if engine.options.profiler_dir.is_some() {
        router = router
            .route("/start_profile", post(async || ()))
            .route("/stop_profile", post(save_trace));
    }
    router
        .fallback(async || (StatusCode::NOT_FOUND, Json(json!({"detail": "Not Found"}))))
        .layer(middleware::from_fn_with_state(
            Arc::clone(&engine),
            authorize,
        ))
        .layer(DefaultBodyLimit::max(64 << 20))
        .with_state(engine)
}

async fn authorize(State(engine): Shared, request: Request, next: Next) -> Response {
    let keys = &engine.options.api_keys;
    let offered = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    if keys.is_empty()
        || !request.uri().path().starts_with("/v1")
        || keys.iter().any(|key| Some(key.as_str()) == offered)
    {
        let generates = [Api::Completions, Api::Chat]
            .iter()
            .any(|api| api.route() == request.uri().path());
        let offered = engine
            .offered
            .fetch_add(generates.into(), Ordering::Relaxed)
            + 1;
        let response = match engine.options.refuse_every {
            Some(every) if generates && offered.is_multiple_of(every) => {
                StatusCode::SERVICE_UNAVAILABLE.into_response()
            }
            _ => next.run(request).await,
        };
        if generates && !response.status().is_success() {
            engine.state().refused += 1;
        }
        return response;
    }
    (
        StatusCode::UNAUTHORIZED,
        Json(json!({"error": "Unauthorized"})),
    )
        .into_response()
}

async fn models(State(engine): Shared) -> Json<Value> {
    let options = &engine.options;
    let model = |name: &String| json!({"id": name, "object": "model", "owned_by": "vllm", "root": options.model, "max_model_len": options.context});
    Json(
        json!({"object": "list", "data": options.names.iter().chain(&options.adapters).map(model).collect::<Vec<_>>()}),
    )
}

async fn tokenize(State(engine): Shared, body: Bytes) -> Result<Json<Value>, Rejection> {
    let tokens = request::Request::parse(&body)?.tokens(&engine)?;
    Ok(Json(
        json!({"count": tokens.len(), "max_model_len": engine.options.context, "tokens": tokens}),
    ))
}

async fn reset(State(engine): Shared) -> Json<Value> {
    if engine.state().frozen {
        std::future::pending::<()>().await;
    }
    if let Some(Err(error)) = engine
        .options
        .plugin
        .as_ref()
        .map(|plugin| plugin.answer(&engine))
    {
        eprintln!("WARNING The limits were not changed: {error}");
    }
    Json(json!({"success": engine.state().scheduler.reset_prefix_cache()}))
}

async fn server_info(State(engine): Shared) -> Json<Value> {
    let options = &engine.options;
    let [seqs, tokens] =
        [options.limits.max_seqs, options.limits.max_tokens].map(|all| all / options.ranks);
    let scheduler = json!({
        "max_num_seqs": options.given_limits[0].unwrap_or(seqs),
        "max_num_batched_tokens": options.given_limits[1].unwrap_or(tokens),
        "max_num_active_seqs": seqs,
        "max_num_scheduled_tokens": tokens,
        "policy": if options.limits.by_priority { "priority" } else { "fcfs" },
    });
    let parallel = json!({"data_parallel_size": options.ranks, "tensor_parallel_size": options.split.0, "pipeline_parallel_size": options.split.1});
    let graph = options
        .profile
        .derived
        .as_ref()
        .map_or(0, |derived| derived.roofline.largest_graph as u32)
        .min(options.limits.max_tokens / options.ranks);
    let compilation =
        json!({"mode": u8::from(options.compiles), "max_cudagraph_capture_size": graph});
    Json(
        json!({"vllm_config": {"scheduler_config": scheduler, "parallel_config": parallel, "compilation_config": compilation}}),
    )
}

async fn save_trace(State(engine): Shared) -> StatusCode {
    let trace =
        json!({"traceEvents": [], "simulated": true, "steps": engine.state().scheduler.counters().steps}).to_string();
    let save = |dir: &std::path::PathBuf| {
        std::fs::create_dir_all(dir)
            .and_then(|()| std::fs::write(dir.join("simulated.pt.trace.json"), &trace))
    };
    if engine
        .options
        .profiler_dir
        .iter()
        .try_for_each(save)
        .is_ok()
    {
        StatusCode::OK
    } else {
        StatusCode::INTERNAL_SERVER_ERROR
    }
}
