//! The first request to someone else's server, and what its streams may look like.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::support::stand_in::{Reply, Request, StandIn};
use crate::support::{Scratch, free_port};

/// Answers the probe as usual, whose last request is the first for more than one token, and every later generation with `answer`.
fn after_probe(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> StandIn {
    let count = AtomicUsize::new(0);
    StandIn::new(move |request| {
        (request.wanted() > 1 && count.fetch_add(1, Ordering::Relaxed) > 0).then(|| answer(request))
    })
}

#[test]
fn the_documented_vllm_commands_work_as_typed() {
    let scratch = Scratch::new();
    let (_server, url) = scratch.simulator("--served-model-name N --sim-speed 50");
    let first = format!(
        "bench --backend vllm --model M --trust-remote-code --served-model-name N --base-url {url} --endpoint /v1/completions --num-prompts 100 \
         --request-rate 2 --metric_percentiles '50,90,95,99' --goodput ttft:1000 tpot:100 --max-concurrency 200 --random-input-len 2048 \
         --random-output-len 200 --dataset-name random --ignore-eos"
    );
    let ended = scratch
        .run(&format!(
            "{first} --request-rate 100 --save-result --save-detailed \
             --result-filename r.json --metadata tp=1"
        ))
        .exits(0);
    ended
        .says("Successful requests:                     100 ")
        .says("Request goodput (req/s):")
        .says("P50 TPOT (ms):")
        .says("Total generated tokens:                  20000");
    let result = scratch.json("r.json");
    assert_eq!(
        (
            &result["total_input_tokens"],
            &result["model_id"],
            &result["tp"]
        ),
        (&204_800.into(), &"M".into(), &"1".into())
    );
    assert_eq!(
        (
            result["ttfts"].as_array().unwrap().len(),
            result["itls"][0].as_array().unwrap().is_empty()
        ),
        (100, false)
    );

    let turn = |from: &str, words: usize| json!({"from": from, "value": "word ".repeat(words)});
    scratch.write("chats.json", json!([{"conversations": [turn("human", 30), turn("gpt", 8)]}, {"conversations": [turn("human", 1), turn("gpt", 8)]}]).to_string());
    scratch.write("folder/config.json", "{}");
    let second = "--backend vllm --num-prompt 2000 --max-concurrency 64 --dataset-name sharegpt \
         --dataset-path chats.json --model folder --endpoint /v1/completions";
    scratch
        .run(&format!("bench {second} --base-url {url}"))
        .exits(0)
        .says("Successful requests:                     2000")
        .says("1 of 2 rows are left out");
}

#[test]
fn a_flag_that_we_lack_is_named() {
    Scratch::new()
        .run("bench --ramp-up-strategy linear")
        .exits(2)
        .says("--ramp-up-strategy")
        .says("not supported");
    Scratch::new()
        .run("bench --backend openai-audio")
        .exits(2)
        .says("openai-audio");
}

#[test]
fn among_several_models_an_error_lists_them() {
    let server = StandIn::new(|request| {
        (request.path == "/v1/models").then(|| {
            Reply::json(
                200,
                json!({"data": [{"id": "a"}, {"id": "b", "root": "/x"}]}),
            )
        })
    });
    Scratch::new()
        .run(&server.bench("--model /y"))
        .exits(2)
        .says("name one of a, b");
    Scratch::new().run(&server.bench("--model /x")).exits(0);
    assert!(
        server
            .generations()
            .iter()
            .all(|request| request.body["model"] == "b")
    );
}

#[test]
fn a_gateway_with_only_the_completion_route_is_measured_and_never_reset() {
    let server =
        StandIn::new(|request| (!request.generates()).then(|| Reply::json(404, json!({}))));
    let scratch = Scratch::with(&server.sweep("input-len: 20, output-len: 2"));
    scratch.sweep("").exits(0);
    assert_eq!(
        ["max_rate", "kv_cache_tokens", "cache_hit_pct"]
            .map(|column| scratch.column("out", column).concat()),
        ["100", "", ""]
    );
    assert!(
        server
            .requests()
            .iter()
            .all(|request| !request.path.contains("reset"))
    );
}

#[test]
fn a_reset_that_fails_is_retried_or_checked_and_warned_of_once() {
    for (status, body, trouble) in [
        (200, json!({"success": false}), "it stayed busy"),
        (404, json!({}), "it answered 404"),
        (200, json!(""), "still cached"),
    ] {
        let hits = AtomicUsize::new(0);
        let server = StandIn::new(move |request| match request.path.as_str() {
            "/reset_prefix_cache" => Some(Reply::json(status, body.clone())),
            "/metrics" => {
                let counter = format!(
                    "vllm:prefix_cache_hits_total {}\n",
                    hits.fetch_add(16, Ordering::Relaxed)
                );
                Some(Reply {
                    status: 200,
                    pieces: vec![(0, counter)],
                    hang_up: false,
                })
            }
            _ => None,
        });
        let ended = Scratch::with(&server.sweep("input-len: 20, output-len: 2"))
            .sweep("--set server.reset-cache=true")
            .exits(0)
            .says(trouble);
        assert_eq!(ended.stderr.matches("could not be reset").count(), 1);
    }
}

#[test]
fn a_refusal_ends_at_once_with_its_body() {
    for status in [400, 401, 404] {
        let server = StandIn::new(move |request| {
            request
                .generates()
                .then(|| Reply::json(status, json!({"error": {"message": "no way"}})))
        });
        Scratch::new()
            .run(&server.bench(""))
            .exits(1)
            .says(&format!(
                "{}/v1/completions: HTTP {status}: no way; check",
                server.url
            ));
        assert!(server.generations().len() <= 2);
    }
}

#[test]
fn no_load_is_sent_before_the_server_is_ready() {
    let (port, scratch, asked) = (free_port(), Scratch::new(), AtomicUsize::new(0));
    let mut bench = scratch.start(&format!(
        "bench --port {port} --num-prompts 3 --random-output-len 2 --backend openai-chat"
    ));
    bench.wait_for("waiting up to");
    let loading = move |_: &Request| {
        (asked.fetch_add(1, Ordering::Relaxed) < 3).then(|| Reply::json(503, json!({})))
    };
    let server = StandIn::on(
        TcpListener::bind(("127.0.0.1", port)).unwrap(),
        None,
        loading,
    );
    bench
        .wait()
        .exits(0)
        .says("Failed requests:                         0");
    assert!(
        server.requests()[..4]
            .iter()
            .all(|request| request.path == "/v1/models")
    );
}

#[test]
fn the_probe_is_a_real_request() {
    let scratch = Scratch::new();
    let (_server, url) = scratch.simulator("--skip-tokenizer-init --sim-speed 10");
    let ended = scratch.run(&format!(
        "bench --json --base-url {url} --num-prompts 4 --random-output-len 32 \
         --random-prefix-len 64 --extra-body '{{\"min_tokens\": 32}}'"
    ));
    assert_eq!(ended.exits(0).json()["total_output_tokens"], 128);
}

#[test]
fn refused_token_ids_fall_back_to_text() {
    for status in [400, 422, 500] {
        let server = StandIn::new(move |request| {
            (!request.ids().is_empty())
                .then(|| Reply::json(status, json!({"detail": "prompt must be a string"})))
        });
        let scratch =
            Scratch::with(&server.sweep("input-len: 20, output-len: 2, prompts: token-ids"));
        scratch
            .sweep("")
            .exits(0)
            .says("so prompts are sent as text");
        assert_eq!(scratch.column("out", "mean_input_tokens"), ["20"]);
    }
}

#[test]
fn loopback_works_by_any_name_and_never_through_a_proxy() {
    let (server, proxy) = (StandIn::new(|_| None), StandIn::new(|_| None));
    let scratch = Scratch::new()
        .set("HTTP_PROXY", &proxy.url)
        .set("http_proxy", &proxy.url)
        .set("NO_PROXY", "")
        .set("no_proxy", "");
    scratch
        .run(&format!(
            "bench --num-prompts 2 --host localhost --port {}",
            server.port
        ))
        .exits(0);
    // Some machines have no IPv6.
    if let Ok(listener) = TcpListener::bind("[::1]:0") {
        scratch
            .run(&format!(
                "bench --num-prompts 2 --host ::1 --port {}",
                StandIn::on(listener, None, |_| None).port
            ))
            .exits(0);
    }
    assert!(proxy.requests().is_empty());
    assert!(
        server
            .requests()
            .iter()
            .all(|request| !request.headers.contains("authorization"))
    );
}

#[test]
fn a_key_is_sent_over_tls_with_a_custom_ca_and_never_shown() {
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    let tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![issued.cert.der().clone()], key)
    .unwrap();
    let guard = |request: &Request| {
        (!request.headers.contains("x-team: blue"))
            .then(|| Reply::json(401, json!({"error": request.headers})))
    };
    let mut server = StandIn::on(
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Some(Arc::new(tls)),
        guard,
    );
    server.url = format!("https://localhost:{}", server.port);
    let scratch = Scratch::with(&server.sweep("input-len: 20, output-len: 2"))
        .set("OPENAI_API_KEY", "sk-very-secret");
    scratch.write("ca.pem", issued.cert.pem());
    scratch.run(&server.bench("")).exits(1).says("--ca-cert");
    scratch
        .run(&server.bench("--ca-cert ca.pem"))
        .exits(1)
        .says("/v1/models answered 401")
        .omits("very-secret");
    scratch
        .run(&server.bench("--ca-cert ca.pem --model m"))
        .exits(1)
        .says("bearer [secret]")
        .omits("very-secret");
    scratch
        .sweep(
            "--set server.ca-cert=ca.pem --set server.api-key-env=OPENAI_API_KEY --set \
             server.headers.X-Team=blue",
        )
        .exits(0)
        .omits("very-secret");
    assert!(server.generations().iter().all(|request| {
        request
            .headers
            .contains("authorization: bearer sk-very-secret")
    }));
    assert_eq!(scratch.files_holding("out", "very-secret"), "");
}

#[test]
fn when_every_request_fails_nothing_is_reported_as_measured() {
    let failing = || {
        after_probe(|_| Reply::events([(0, json!({"error": {"message": "the engine is dead"}}))]))
    };
    let result = Scratch::new()
        .run(&failing().bench(""))
        .exits(1)
        .says("every request failed")
        .says("the engine is dead")
        .json();
    assert!(
        result["mean_ttft_ms"].is_null()
            && result["request_throughput"].is_null()
            && result["failed"] == 5
    );
    let scratch = Scratch::with(&failing().sweep("input-len: 20, output-len: 2"));
    scratch.sweep("").exits(1).says("the engine is dead");
    assert_eq!(
        ["status", "rank", "p99_e2el_ms"].map(|column| scratch.column("out", column).concat()),
        ["failed", "", ""]
    );
}

#[test]
fn without_usage_the_counts_are_marked_as_estimates() {
    let server = after_probe(|_| {
        Reply::events([
            (0, json!({"choices": [{"text": "a"}]})),
            (
                0,
                json!({"choices": [{"text": "b", "finish_reason": "length"}]}),
            ),
        ])
    });
    let result = Scratch::new()
        .run(&server.bench(""))
        .exits(0)
        .says("token counts are estimates")
        .json();
    assert!(result["token_counts_estimated"] == true && result["total_output_tokens"] == 10);
}
