//! Traffic files, as tools write them and as people save them.

use std::collections::HashSet;

use crate::support::stand_in::StandIn;
use crate::support::{Ended, Scratch};

const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 \
     18:15:46.6805900,374,44\n2023-11-16 18:15:50.6805900,1396,109\n2023-11-16 \
     18:15:56.6805900,879,55\n";

fn plan(content: impl AsRef<[u8]>, options: &str) -> Ended {
    let scratch = Scratch::with("model: m\nworkload: {dataset: traffic}\n");
    scratch.write("traffic", content);
    scratch.run(&format!("plan sweep.yaml {options}"))
}

#[test]
fn every_format_of_lengths_is_recognised_by_content() {
    let burst = "Timestamp,Model,Request tokens,Response tokens,Total \
         tokens\n5,GPT-4,374,44,418\n9,GPT-4,1396,109,1505\n15,GPT-4,879,55,934\n";
    let line = |(ms, input, output)| {
        format!(
            "{{\"timestamp\": {ms}, \"input_length\": {input}, \"output_length\": \
             {output}, \"hash_ids\": [0]}}\n"
        )
    };
    let mooncake = [(0, 374, 44), (4000, 1396, 109), (10_000, 879, 55)]
        .map(line)
        .concat();
    let own = "at,a,b\n0,374,44\n4,1396,109\n10,879,55\n";
    for (content, options) in [
        (AZURE, ""),
        (burst, ""),
        (&mooncake, ""),
        (
            own,
            "--set 'workload.columns={time: at, input: a, output: b}'",
        ),
    ] {
        plan(content, options)
            .exits(0)
            .says("3 rows kept")
            .says("min 374, median 879")
            .says("min 44, median 55")
            .says("over 10 s");
    }
    plan(own, "").exits(2).says("columns");
}

#[test]
fn a_spreadsheets_ways_of_saving_change_nothing() {
    let expected = plan(AZURE, "").exits(0).stdout;
    let utf16: Vec<u8> = format!("\u{feff}{}", AZURE.replace(',', "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let texts = [
        format!("\u{feff}{}", AZURE.replace('\n', "\r\n")),
        AZURE.replace(',', ";"),
        AZURE.to_lowercase(),
        format!(
            "Traffic of November,,\n,,\n{}",
            AZURE.replace("44\n", "44\n\n,,\n")
        ),
        AZURE.replace("2023-11-16", "16.11.2023"),
        AZURE.replace("2023-11-16", "11/16/2023"),
        AZURE.replace("1396", "\"1,396\""),
    ];
    for content in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(
            plan(&content, "").exits(0).stdout,
            expected,
            "{}",
            String::from_utf8_lossy(&content)
        );
    }
    for line_end in ["\n", "\r\n"] {
        plan(AZURE.replace("879", "many").replace('\n', line_end), "")
            .exits(2)
            .says("line 4: `many` is not a count of tokens");
    }
}

#[test]
fn rows_that_are_left_out_are_counted() {
    plan(
        AZURE.replace(",44", ",0"),
        "--set server.args.max-model-len=1000",
    )
    .exits(0)
    .says("1 row kept, 1 left out as empty, 1 left out as too long for the context");
}

#[test]
fn a_long_file_is_sampled_from_end_to_end() {
    let rows: String = (0..1_500_000)
        .map(|row| format!("{row},{},5\n", 100 * (1 + row / 500_000)))
        .collect();
    let content = format!("time,input,output\n{rows}");
    for options in ["", "--set workload.arrivals=trace"] {
        plan(&content, options)
            .exits(0)
            .says("a sample from all over its 1500000 rows")
            .says("min 100, median 200, p90 300");
    }
}

#[test]
fn bad_times_stop_only_a_replay() {
    let row = |time: &str| format!("{{{time} \"input_length\": 9, \"output_length\": 2}}\n");
    plan(
        "created_at,time,input,output\n0,0,9,2\n0,7,9,2\n",
        "--set workload.arrivals=trace",
    )
    .exits(0)
    .says("over 7 s");
    for (content, cause) in [
        (
            "created_at,start_time,input,output\n0,0,9,2\n1,1,9,2\n".to_owned(),
            "could be the time column",
        ),
        (
            AZURE.replace("2023-11-16 18:15:50.6805900", "15:50.7"),
            "line 3: `15:50.7` is not a time",
        ),
        (
            row("\"timestamp\": 1700000000,") + &row(""),
            "row 2: it has no time",
        ),
    ] {
        plan(&content, "")
            .exits(0)
            .says("its times are ignored")
            .says(cause);
        plan(&content, "--set workload.arrivals=trace")
            .exits(2)
            .says(cause);
    }
}

#[test]
fn logged_lengths_count_before_caps_and_redacted_text() {
    let messages = r#"[{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because of it"}]"#;
    plan(
        format!(r#"{{"messages": {messages}, "max_tokens": 2000}}"#),
        "",
    )
    .exits(0)
    .omits("2000")
    .omits("2,000");
    let log = r#"{"prompt": "[redacted]", "input_tokens": 900, "output_tokens": 20}"#;
    plan(log, "--set workload.columns.input=input_tokens")
        .exits(0)
        .says("900");
    plan(log.replace(r#""[redacted]""#, "null"), "")
        .exits(0)
        .says("900");
    plan(log, "--set workload.columns.output=reply")
        .exits(2)
        .says("no field `reply`");
}

#[test]
fn a_chat_log_is_sent_as_chat_and_each_reuse_begins_differently() {
    let server = StandIn::new(|_| None);
    let scratch = Scratch::with(&server.sweep("dataset: log.jsonl, output-len: 2"));
    let chat = |question: &str| {
        format!(
            "{{\"messages\": [{{\"role\": \"system\", \"content\": \"Be \
             \\\"brief\\\".\"}}, {{\"role\": \"user\", \"content\": \
             \"{question}\"}}]}}\n"
        )
    };
    scratch.write("log.jsonl", chat("Why?") + &chat("How?"));
    scratch.sweep("").exits(0);
    let last: Vec<_> = server.generations().into_iter().rev().take(40).collect();
    assert!(
        last.iter()
            .all(|request| request.path == "/v1/chat/completions"
                && request.text().ends_with("Be \"brief\"."))
    );
    assert_eq!(
        last.iter()
            .map(|request| request.body["messages"].to_string())
            .collect::<HashSet<_>>()
            .len(),
        40
    );
    assert!(
        last.iter()
            .map(|request| request.text())
            .collect::<HashSet<_>>()
            .len()
            <= 23
    );
    assert_eq!(scratch.files_holding("out", "brief"), "");
}

#[test]
fn a_small_trace_keeps_its_real_cache_hits_and_gains_no_false_ones() {
    let scratch = Scratch::with(
        "model: m\nserver: {simulate: h100-8b, args: {sim-speed: 5}}\nworkload: \
         {dataset: t.jsonl, arrivals: trace}\nslo: {p90-e2el: 500ms}\nsearch: \
         {max-trial-time: 1s}",
    );
    let line = |(ms, own)| {
        format!(
            "{{\"timestamp\": {ms}, \"input_length\": 1024, \"output_length\": 2, \
             \"hash_ids\": [0, {own}]}}\n"
        )
    };
    scratch.write(
        "t.jsonl",
        [(0, 1), (10, 2), (900, 3), (1000, 4)].map(line).concat(),
    );
    scratch.sweep("").exits(0);
    // Three of every four requests find one of their two blocks.
    let hits: f64 = scratch.column("out", "cache_hit_pct")[0].parse().unwrap();
    assert!((hits - 37.5).abs() < 3.0, "{hits}");
    scratch.write("t.jsonl", line((0, 1)) + &line((5, 2)));
    scratch
        .run("resume out")
        .exits(2)
        .says("has changed since the run began");
    scratch
        .run("report out --slo p90-e2el=800ms --out other")
        .exits(0);
}

#[test]
#[ignore = "needs public traces and vLLM's recipes in the folder that SERVETUNE_TEST_DATA names"]
fn public_data_loads_as_it_is_and_as_windows_saves_it() {
    let read = |name: &str| {
        std::fs::read_to_string(format!(
            "{}/{name}",
            std::env::var("SERVETUNE_TEST_DATA").unwrap()
        ))
        .unwrap()
    };
    let windows = |text: &str| {
        format!(
            "\u{feff}{}",
            text.replace("\r\n", "\n").replace('\n', "\r\n")
        )
    };
    for (name, rows) in [
        ("azure_2023_conv.csv", 1000),
        ("mooncake_conversation.jsonl", 500),
        ("custom_mtbench_converted.jsonl", 80),
        ("sharegpt_format_fastchat.json", 500),
    ] {
        let expected = plan(read(name), "--set workload.output-len=8")
            .exits(0)
            .says(&format!("{rows} rows kept"))
            .stdout;
        assert_eq!(
            plan(windows(&read(name)), "--set workload.output-len=8").stdout,
            expected
        );
    }
    for name in ["serve_GPT-OSS_Hopper.yaml", "serve_Llama3.3_Blackwell.yaml"] {
        let scratch = Scratch::with(
            "model: m\nserver: {config: serve.yaml}\nworkload: {input-len: 8, output-len: 8}",
        );
        scratch.write("serve.yaml", windows(&read(name)));
        scratch
            .run("plan sweep.yaml")
            .exits(0)
            .says("--no-enable-prefix-caching")
            .says("--max-num-batched-tokens 8192");
    }
}
