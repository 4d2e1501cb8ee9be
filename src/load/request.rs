//! One request.

use std::io::ErrorKind;
use std::time::Instant;

use bytes::Bytes;
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Client, Method, Request, Response, Url};

use super::connection::describe;
use super::stream::{StreamReader, Usage, error_message};
use crate::workload::Api;

/// As much of an error's body as is read.
const MOST_ERROR_BYTES: usize = 16 << 10;
/// A thousand of the largest embeddings, written as numbers, take half of this.
const MOST_WHOLE_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error(
        "this machine ran out of open files or ports ({0}); raise `ulimit -n`, or lower the load"
    )]
    Exhausted(String),
    #[error("HTTP {0}: {1}")]
    Status(u16, String),
    #[error("{0}")]
    Stream(String),
}

fn io_cause(error: &reqwest::Error) -> Option<&std::io::Error> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    })
    .find_map(|error| error.downcast_ref())
}

fn classify(error: &reqwest::Error) -> Failure {
    let exhausted = [nix::libc::EMFILE, nix::libc::ENFILE];
    match io_cause(error).and_then(std::io::Error::raw_os_error) {
        Some(code) if exhausted.contains(&code) => Failure::Exhausted(describe(error)),
        _ if error.is_connect() => Failure::Connect(describe(error)),
        _ => Failure::Stream(describe(error)),
    }
}

/// Whether the server closed an idle connection just as the request went out on it.
fn met_closed_connection(error: &reqwest::Error) -> bool {
    let kinds = [
        ErrorKind::ConnectionReset,
        ErrorKind::BrokenPipe,
        ErrorKind::ConnectionAborted,
        ErrorKind::UnexpectedEof,
    ];
    error.is_request()
        && !error.is_connect()
        && io_cause(error).is_none_or(|cause| kinds.contains(&cause.kind()))
}

async fn read_body(mut response: Response, most_bytes: usize) -> Result<Vec<u8>, Failure> {
    let mut body = Vec::new();
    while body.len() < most_bytes
        && let Some(bytes) = response.chunk().await.map_err(|error| classify(&error))?
    {
        body.extend(&bytes);
    }
    Ok(body)
}

/// `on_token` gets the time since `origin`, and the gap since the request's previous token.
pub(super) async fn send(
    client: &Client,
    (url, api): (&Url, Api),
    (body, id): (Vec<u8>, Option<HeaderValue>),
    origin: Instant,
    reader: &mut StreamReader,
    mut on_token: impl FnMut(f64, Option<f64>),
) -> Result<(), Failure> {
    let body = Bytes::from(body);
    let post = || {
        let mut request = Request::new(Method::POST, url.clone());
        *request.body_mut() = Some(body.clone().into());
        request.headers_mut().extend(
            id.clone()
                .map(|id| (HeaderName::from_static("x-request-id"), id)),
        );
        client.execute(request)
    };
    let mut response = post().await;
    // The pool may hold more than one such connection.
    for _ in 0..2 {
        if response.as_ref().is_err_and(met_closed_connection) {
            response = post().await;
        }
    }
    drop(body);
    let mut response = response.map_err(|error| classify(&error))?;
    if !response.status().is_success() {
        let status = response.status().as_u16();
        let body = read_body(response, MOST_ERROR_BYTES)
            .await
            .unwrap_or_default();
        return Err(Failure::Status(status, error_message(&body)));
    } else if !api.generates() {
        let body = read_body(response, MOST_WHOLE_BYTES).await?;
        let now_s = origin.elapsed().as_secs_f64();
        on_token(now_s, None);
        return reader.read_whole(&body, now_s).map_err(Failure::Stream);
    }
    // The headers are slices of the read buffer, and would keep a second one alive for the whole stream.
    response.headers_mut().clear();
    loop {
        let chunk = response.chunk().await.map_err(|error| classify(&error))?;
        let now_s = origin.elapsed().as_secs_f64();
        match chunk {
            Some(bytes) if !reader.has_failed() => {
                reader.feed(&bytes, now_s, &mut |gap| on_token(now_s, gap))
            }
            _ => {
                return reader
                    .finish(now_s, &mut |gap| on_token(now_s, gap))
                    .map_err(Failure::Stream);
            }
        }
    }
}

/// A request outside any trial. `on_token` shows that the server is alive. Returns the prompt tokens that it counted.
pub async fn send_once(
    client: &Client,
    (url, api): (&str, Api),
    body: Vec<u8>,
    mut on_token: impl FnMut(),
) -> Result<Option<u32>, Failure> {
    let url = Url::parse(url).map_err(|error| Failure::Connect(error.to_string()))?;
    let mut reader = StreamReader::default();
    send(
        client,
        (&url, api),
        (body, None),
        Instant::now(),
        &mut reader,
        |_, _| on_token(),
    )
    .await?;
    let Usage { prompt_tokens, .. } = reader.usage;
    Ok(prompt_tokens)
}
