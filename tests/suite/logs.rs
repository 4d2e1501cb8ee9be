//! Request logs as they are found.

use serde_json::json;

use crate::support::stand_in::StandIn;
use crate::support::{Ended, Scratch, number};

fn plan(scratch: &Scratch, name: &str) -> Ended {
    scratch.run(&format!("plan {name}.yaml --json")).exits(0)
}

/// The mean input and output tokens. Without a tokenizer, a word of three letters is a token.
fn means(planned: &Ended) -> [f64; 2] {
    let settings = &planned.json()["workloads"]["default"];
    ["input_tokens", "output_tokens"].map(|name| {
        settings[name]
            .as_str()
            .unwrap()
            .split_once("mean ")
            .unwrap()
            .1
            .parse()
            .unwrap()
    })
}

#[test]
fn lengths_are_found_in_any_wrapping() {
    let scratch = Scratch::case("log-shapes");
    for name in ["gzip", "parquet", "nested", "nested-named", "epoch-ms"] {
        assert_eq!(means(&plan(&scratch, name)), [700.0, 90.0], "{name}");
    }
    plan(&scratch, "epoch-ms").says("at 2 req/s");
    assert_eq!(means(&plan(&scratch, "token-ids")), [32.0, 8.0]);
    for (name, expected) in [
        ("batch", [60.0, 30.0]),
        ("role-content", [40.0, 15.0]),
        ("text-columns", [40.0, 15.0]),
    ] {
        assert_eq!(means(&plan(&scratch, name)), expected, "{name}");
    }
    scratch
        .run("plan open-quote.yaml")
        .exits(2)
        .says("line 4: a quote is left open");
    assert_eq!(
        means(&plan(&Scratch::case("redacted-log"), "sweep").says("replaced by random tokens")),
        [3000.0, 120.0]
    );
}

#[test]
fn a_damaged_archive_is_an_error_and_no_shorter_log() {
    let scratch = Scratch::case("log-shapes");
    for (name, file) in [("gzip", "lengths.csv.gz"), ("parquet", "lengths.parquet")] {
        let whole = std::fs::read(scratch.path(file)).unwrap();
        scratch.write(file, &whole[..whole.len() - 10]);
        scratch
            .run(&format!("plan {name}.yaml"))
            .exits(2)
            .says(file);
    }
}

#[test]
fn tools_calls_and_reasoning_count() {
    let scratch = Scratch::case("chat-logs");
    for (name, least) in [
        ("tools", [300.0, 1.0]),
        ("tool-calls", [200.0, 1.0]),
        ("answer-is-a-call", [20.0, 25.0]),
        ("reasoning", [20.0, 300.0]),
        ("system-first", [150.0, 1.0]),
    ] {
        let found = means(&plan(&scratch, name).omits("left out"));
        assert!(
            found[0] >= least[0] && found[1] >= least[1],
            "{name}: {found:?}"
        );
    }
    let server = StandIn::new(|_| None);
    scratch.write("sweep.yaml", server.sweep("dataset: tools.jsonl"));
    scratch.sweep("").exits(0);
    assert!(server.generations().iter().all(
        |request| request.body["tools"][0]["function"]["name"] == "lookup"
            && request.body["tool_choice"] == "none"
    ));
}

#[test]
fn small_blocks_give_few_hits() {
    let scratch = Scratch::case("small-hash-blocks");
    plan(&scratch, "sweep").says("at 2 req/s");
    scratch
        .sweep("--set search.max-trial-time=2s --set server.args.block-size=16")
        .exits(0);
    assert!((2.0..3.0).contains(&number(
        &scratch.table("out/results.csv")[0],
        "cache_hit_pct"
    )));
}

#[test]
fn what_is_no_request_is_counted_and_real_text_is_kept_beside_its_counts() {
    let scratch = Scratch::with("model: m\nworkload: {dataset: log.jsonl}");
    let request = json!({"request": {"prompt": "the ".repeat(100)}, "response": {"usage": {"prompt_tokens": 104, "completion_tokens": 9}}, "cost": {"input": 0.5}});
    scratch.write(
        "log.jsonl",
        format!("{request}\n{{\"error\": \"timeout\"}}\n{request}\n{{\"request\": {{\"pro"),
    );
    let planned = plan(&scratch, "sweep")
        .says("prompts, 2 rows kept")
        .says("row 2 has none of")
        .says("cut short: 1")
        .omits("replaced");
    assert_eq!(means(&planned), [104.0, 9.0]);
}

#[test]
fn an_answer_that_looks_like_a_number_is_words() {
    let scratch = Scratch::with("model: m\nworkload: {dataset: log.jsonl}");
    let log = |key: &str| {
        ["3.14", "1995", "2, 3"]
            .map(|answer| format!("{}\n", json!({key: "2+2?", "output": answer})))
            .concat()
    };
    for key in ["prompt", "input"] {
        scratch.write("log.jsonl", log(key));
        assert_eq!(means(&plan(&scratch, "sweep")), [1.0, 1.0], "{key}");
    }
    scratch.write("log.jsonl", r#"{"prompt": "the", "output_tokens": "12x"}"#);
    scratch
        .run("plan sweep.yaml")
        .exits(2)
        .says("`12x` is not a count");
}

#[test]
fn parquet_types_that_cannot_be_read_are_left_out_or_named() {
    let scratch = Scratch::case("parquet-intervals");
    assert_eq!(
        means(&plan(&scratch, "column").says("columns of intervals")),
        [700.0, 90.0]
    );
    scratch
        .run("plan nested.yaml")
        .exits(2)
        .says("a type that cannot be read")
        .omits("panicked");
}
