//! vLLM's routes for embeddings and reranking. Each text, or each pair, is a prefill of its own.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use serde_json::{Value, json};

use super::engine::Engine;
use super::request::{Rejection, Request, bad_request, check_length, engine_dead, words};

pub async fn embed(engine: Arc<Engine>, body: Bytes) -> Result<Json<Value>, Rejection> {
    let request = Request::parse(&body)?;
    let texts = request
        .input
        .as_array()
        .map_or(std::slice::from_ref(&request.input), Vec::as_slice);
    let prompts = texts
        .iter()
        .map(|text| Some([vec![1], words(text.as_str()?)].concat()));
    let prompts = prompts
        .collect::<Option<_>>()
        .ok_or_else(|| bad_request("input must be text"))?;
    let result = |index| json!({"index": index, "object": "embedding", "embedding": [0.6, 0.8]});
    pool(&engine, &request, prompts, "data", result).await
}

pub async fn rerank(engine: Arc<Engine>, body: Bytes) -> Result<Json<Value>, Rejection> {
    let request = Request::parse(&body)?;
    let pair =
        |document: &String| [vec![1], words(&request.query), vec![2], words(document)].concat();
    let result = |index| json!({"index": index, "relevance_score": 0.5});
    pool(
        &engine,
        &request,
        request.documents.iter().map(pair).collect(),
        "results",
        result,
    )
    .await
}

async fn pool(
    engine: &Engine,
    request: &Request,
    prompts: Vec<Vec<u32>>,
    field: &str,
    result: fn(usize) -> Value,
) -> Result<Json<Value>, Rejection> {
    let (salt, count) = (request.salt(engine)?, prompts.len());
    prompts
        .iter()
        .try_for_each(|prompt| check_length(prompt.len(), engine.options.context))?;
    let tokens: usize = prompts.iter().map(Vec::len).sum();
    let answers: Vec<_> = prompts
        .iter()
        .map(|prompt| engine.submit(prompt, 0, salt, request.priority))
        .collect();
    for mut answer in answers {
        answer.recv().await.ok_or_else(engine_dead)?;
    }
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(
        json!({field: (0..count).map(result).collect::<Value>(), "usage": usage}),
    ))
}
