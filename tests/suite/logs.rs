//! Request logs as they are found.

use std::io::Write;

use serde_json::json;
use servetune::domain::mix;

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
        means(&plan(&Scratch::case("redacted-log"), "sweep").says("replaced by made-up text")),
        [3000.0, 120.0]
    );
}

#[test]
fn a_damaged_archive_is_never_taken_for_a_whole_log() {
    let scratch = Scratch::case("log-shapes");
    let cases = [
        ("gzip", "lengths.csv.gz", 2, "cut short"),
        ("parquet", "lengths.parquet", 2, "lengths.parquet"),
    ];
    for (name, file, code, message) in cases {
        let whole = std::fs::read(scratch.path(file)).unwrap();
        scratch.write(file, &whole[..whole.len() - 10]);
        scratch
            .run(&format!("plan {name}.yaml"))
            .exits(code)
            .says(message);
    }
}

fn plan_file(scratch: &Scratch, file: &str) -> Ended {
    scratch.write(
        "log.yaml",
        format!("model: m\nworkload: {{dataset: '{file}'}}"),
    );
    scratch.run("plan log.yaml --json")
}

#[test]
fn packed_cut_and_spreadsheet_forms_are_read() {
    let scratch = Scratch::case("runs/log-forms");
    let [gzipped, brotli] = ["gzipped.parquet.gz", "brotli.parquet"]
        .map(|file| means(&plan_file(&scratch, file).exits(0)));
    assert_eq!(gzipped, brotli);
    plan_file(&scratch, "cut.jsonl.gz")
        .exits(0)
        .says("cut short: 1");
    plan_file(&scratch, "serial-dates.csv")
        .exits(0)
        .says("over 312 h");
    scratch.run("import cut.prom").exits(2).says("cut short");
}

#[test]
fn what_unpacks_to_far_too_much_is_refused() {
    let gzip = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let scratch = Scratch::new();
    for (head, piece, message) in [
        ("{\"x\":[", "0,", "a row is larger"),
        ("", "{}\n", "times its size"),
        ("{}", " ", "no request came"),
        ("input,output\n", "\n", "times its size"),
        ("input,output\n", "1,1\n", "times its size"),
    ] {
        // Ten gigabytes, if it were read.
        let block = gzip(piece.repeat((4 << 20) / piece.len()).as_bytes());
        scratch.write(
            "log.gz",
            [gzip(head.as_bytes()), block.repeat(2500)].concat(),
        );
        plan_file(&scratch, "log.gz").exits(2).says(message);
    }
    plan_file(&Scratch::case("runs/log-forms"), "one-cell.parquet")
        .exits(2)
        .says("a row is larger");
}

#[test]
fn a_long_log_of_text_is_sampled_from_end_to_end() {
    let scratch = Scratch::new();
    let row = |row: usize| {
        let words = if row < 6000 { 1000 } else { 4000 };
        json!({"prompt": "abc ".repeat(words), "output_tokens": 20}).to_string() + "\n"
    };
    scratch.write("day.jsonl", (0..12_000).map(row).collect::<String>());
    let [input, _] = means(
        &plan_file(&scratch, "day.jsonl")
            .exits(0)
            .says("all over its 12000 rows"),
    );
    assert!((input - 2500.0).abs() < 25.0, "{input}");
}

#[test]
fn an_empty_answer_ends_a_request_like_any_other() {
    plan(&Scratch::case("traffic/empty-answer"), "sweep").says("8 rows kept in 4 conversations");
}

fn measured_hits(scratch: &Scratch) -> f64 {
    let search = "--set 'search={rates: [30], max-trial-time: 3s}' --set 'server.args={sim-speed: 20, num-gpu-blocks-override: 100000}'";
    scratch.sweep(search).exits(0);
    number(&scratch.table("out/results.csv")[0], "cache_hit_pct")
}

#[test]
fn counts_of_cached_tokens_become_cache_hits() {
    let scratch = Scratch::case("traffic/cached-token-counts");
    plan(&scratch, "sweep").says("84.4% of the prompt tokens");
    let hits = measured_hits(&scratch);
    assert!((hits - 84.4).abs() < 2.0, "{hits}");

    // Anthropic's `input_tokens` is only what was not cached.
    scratch.write(
        "usage.csv",
        "Input Tokens;Cache read input tokens;Output tokens\n200;800;10\n",
    );
    let planned = plan_file(&scratch, "usage.csv")
        .exits(0)
        .says("80.0% of the prompt tokens");
    assert_eq!(means(&planned), [1000.0, 10.0]);
}

#[test]
fn rows_of_one_session_are_a_conversation_unless_their_prompts_do_not_grow() {
    let scratch = Scratch::case("traffic/session-id");
    let planned = plan_file(&scratch, "turns.jsonl")
        .exits(0)
        .says("12 rows kept in 4 conversations");
    let reusable = planned.json()["workloads"]["default"]["reusable"]
        .as_str()
        .unwrap()[..4]
        .parse::<f64>()
        .unwrap();
    let hits = measured_hits(&scratch);
    assert!(
        reusable > 60.0 && (hits - reusable).abs() < 8.0,
        "{hits} of {reusable}"
    );
    scratch
        .run("plan sweep.yaml --set workload.conversations=false")
        .exits(0)
        .says("12 rows kept")
        .omits("in 4 conversations");

    let rows = (0..200).map(|row| format!("tenant{},{},5\n", row % 3, 100 + mix(1, row) % 900));
    scratch.write(
        "tenants.csv",
        format!("Session ID,input,output\n{}", rows.collect::<String>()),
    );
    plan_file(&scratch, "tenants.csv")
        .exits(0)
        .says("session is not followed")
        .omits("reusable");
}

#[test]
fn a_chat_log_that_repeats_a_sessions_messages_is_sent_turn_by_turn() {
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let messages = [
        say("user", "one"),
        say("assistant", "two"),
        say("user", "three"),
        say("assistant", "four"),
    ];
    let rows = [("a", 0..2), ("b", 2..4), ("a", 0..4), ("b", 0..4)].map(|(session, said)| {
        json!({"session_id": session, "messages": messages[said]}).to_string()
    });
    let scratch = Scratch::new();
    scratch.write("chats.jsonl", rows.join("\n"));
    plan_file(&scratch, "chats.jsonl")
        .exits(0)
        .says("4 rows kept in 3 conversations");
}

#[test]
fn ids_and_counts_are_found_nested_or_flattened() {
    let scratch = Scratch::new();
    let shapes: [fn(u32, u32) -> serde_json::Value; 4] = [
        |id, input| json!({"conversation_id": null, "session": {"id": id}, "usage.prompt_tokens": input, "usage.completion_tokens": 9}),
        |id, input| json!({"attributes": {"gen_ai.conversation.id": id, "gen_ai.usage.input_tokens": input, "gen_ai.usage.output_tokens": 9}}),
        |id, input| {
            let usage = json!({"input_tokens": 10, "cache_read_input_tokens": input - 10, "output_tokens": 9});
            json!({"session_id": id, "usage": usage, "response": {"usage": usage}})
        },
        |id, input| json!({"session_id": id, "messages": [{"role": "user", "content": "redacted"}], "prompt_tokens": input, "completion_tokens": 9}),
    ];
    for shape in shapes {
        let rows = (0..6).map(|row| shape(row % 2, 1000 + 500 * (row / 2)).to_string() + "\n");
        scratch.write("log.jsonl", rows.collect::<String>());
        let planned = plan_file(&scratch, "log.jsonl")
            .exits(0)
            .says("6 rows kept in 2 conversations");
        assert_eq!(means(&planned), [1500.0, 9.0]);
    }
    scratch.write("log.jsonl", r#"{"session_id": null, "system": "abc abc ", "messages": [{"role": "user", "content": [{"type": "tool_result", "content": "abc abc"}]}], "max_tokens": 9}"#);
    assert_eq!(
        means(&plan_file(&scratch, "log.jsonl").exits(0)),
        [4.0, 9.0]
    );
}

#[test]
fn a_placeholder_for_a_session_does_not_skew_the_sample() {
    let scratch = Scratch::new();
    let rows = (0..1_200_000).map(|row| format!("anonymous,{},5\n", 100 + row / 1000));
    scratch.write(
        "log.csv",
        format!("session_id,input,output\n{}", rows.collect::<String>()),
    );
    let [input, _] = means(&plan_file(&scratch, "log.csv").exits(0));
    assert!((input - 700.0).abs() < 10.0, "{input}");
}

#[test]
fn a_long_pause_loses_its_history_and_is_not_waited_for() {
    let scratch = Scratch::with(
        "model: m\nserver: {simulate: h100-8b, args: {sim-speed: 20, num-gpu-blocks-override: 20000}}\n\
         workload: {dataset: turns.csv}\nsearch: {max-trial-time: 3s}",
    );
    let hits = |pause_s: u32, search: &str| {
        let turn = |row: u32| {
            format!(
                "{},{},{},4\n",
                row / 4,
                row % 4 * pause_s,
                1000 + 100 * (row % 4)
            )
        };
        scratch.write(
            "turns.csv",
            format!(
                "session_id,time,input,output\n{}",
                (0..400).map(turn).collect::<String>()
            ),
        );
        let out = format!("{pause_s}-{}", search.len());
        scratch
            .run(&format!(
                "run sweep.yaml --out {out} --set 'search.{search}'"
            ))
            .exits(0);
        number(
            &scratch.table(&format!("{out}/results.csv"))[0],
            "cache_hit_pct",
        )
    };
    assert!(hits(1, "rates=[60]") > 60.0);
    assert!(hits(3600, "rates=[60]") < 5.0);
    assert!(hits(3600, "concurrency=[3000]") < 5.0);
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
