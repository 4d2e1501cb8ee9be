//! Conversations: what is sent and when, where they come from, and the cliff at the end of the KV cache.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use servetune::domain::{Load, Record};

use crate::simulated::cases::{Case, winner};
use crate::simulated::gpu::{LLAMA_8B, Model};
use crate::support::stand_in::{Reply, Request, StandIn};
use crate::support::{Scratch, number};

const ANSWER_MS: u64 = 40;

fn messages(request: &Request) -> &[Value] {
    request.body["messages"].as_array().unwrap()
}

/// Every answer is another, and needs escaping.
fn talker() -> StandIn {
    let count = AtomicUsize::new(0);
    StandIn::new(move |request| {
        let words = |message: &Value| {
            message["content"]
                .as_str()
                .unwrap()
                .split_whitespace()
                .count()
        };
        let prompt: usize = request.body["messages"].as_array()?.iter().map(words).sum();
        let said = format!("said-\"{}\"", count.fetch_add(1, Ordering::Relaxed));
        Some(Reply::events([
            (
                ANSWER_MS,
                json!({"choices": [{"delta": {"reasoning": "hmm"}}]}),
            ),
            (
                0,
                json!({"choices": [{"delta": {"content": said}}], "usage": {"prompt_tokens": prompt, "completion_tokens": 2}}),
            ),
        ]))
    })
}

/// Each request that holds one of the server's answers as its latest, with the request that got that answer.
fn follow_ups(sent: &[Request]) -> Vec<(&Request, &Request)> {
    let with_previous = sent.iter().filter_map(|request| {
        let [history @ .., answer, _] = messages(request) else {
            return None;
        };
        answer["content"]
            .as_str()
            .filter(|text| text.starts_with("said-\""))?;
        Some((
            sent.iter()
                .find(|earlier| messages(earlier) == history)
                .unwrap(),
            request,
        ))
    });
    with_previous.collect()
}

#[test]
fn a_turn_waits_for_the_answer_and_a_pause_and_carries_the_history() {
    let server = talker();
    let scratch = Scratch::with(&server.sweep(
        "input-len: 30, output-len: 2, conversations: {turns: 5, turn-len: 10, think-time: 200ms}",
    ));
    scratch
        .sweep("--set search.max-trial-time=2s")
        .exits(0)
        .says("are live at that rate");
    let sent = server.generations();
    let pairs = follow_ups(&sent);
    let gaps: Vec<f64> = pairs
        .iter()
        .map(|(earlier, later)| (later.at - earlier.at).as_secs_f64())
        .collect();
    assert!(gaps.len() > 100 && gaps.iter().all(|gap| *gap >= ANSWER_MS as f64 / 1e3));
    assert!(gaps.iter().sum::<f64>() / gaps.len() as f64 > 0.15);
    assert!(
        sent.iter().all(
            |request| messages(request).len() <= 9 && !request.body.to_string().contains("hmm")
        )
    );
    // 100 req/s, of which four in five follow a pause.
    let row = &scratch.table("out/results.csv")[0];
    assert!(
        (12.0..35.0).contains(&number(row, "mean_conversations")),
        "{row:?}"
    );
    assert_eq!(scratch.files_holding("out", "said-"), "");
    scratch
        .run("report out --slo p90-e2el=1s --out what-if")
        .exits(0);
}

#[test]
fn every_turn_of_a_log_is_sent_only_if_asked_for() {
    let turns = ["one", "logged", "two", "logged", "three", "logged"];
    let sharegpt = turns
        .iter()
        .zip(["human", "gpt"].iter().cycle())
        .map(|(value, from)| json!({"from": from, "value": value}));
    let openai = turns
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(content, role)| json!({"role": role, "content": content}));
    for row in [
        json!({"conversations": sharegpt.collect::<Value>()}),
        json!({"messages": openai.collect::<Value>()}),
    ] {
        let server = talker();
        let scratch =
            Scratch::with(&server.sweep("dataset: log.jsonl, conversations: {think-time: 20ms}"));
        scratch.write("log.jsonl", row.to_string());
        scratch.sweep("").exits(0);
        let sent = server.generations();
        let asked = follow_ups(&sent).into_iter().map(|(_, request)| {
            messages(request).last().unwrap()["content"]
                .as_str()
                .unwrap()
        });
        assert_eq!(asked.collect::<HashSet<_>>(), ["two", "three"].into());
        let plan = scratch
            .run("plan sweep.yaml --set workload.conversations=null")
            .exits(0)
            .says("1 row kept");
        assert_eq!(
            plan.stdout
                .contains("only `workload.conversations` sends: 2"),
            row["messages"].is_null()
        );
    }
}

#[test]
fn the_simulator_finds_the_history_and_the_answers_in_its_cache() {
    let scratch = Scratch::with(
        "model: m\nserver: {simulate: h100-8b, args: {sim-speed: 10}}\nsearch: {rates: [60], max-trial-time: 2s}\n\
        workload: {input-len: 100, output-len: 100, conversations: {turns: 4, turn-len: 50, think-time: 300ms}}",
    );
    for api in ["chat", "completions"] {
        scratch
            .run(&format!(
                "run sweep.yaml --out {api} --set workload.api={api}"
            ))
            .exits(0)
            .omits("prompt tokens where");
        let records = scratch.table(&format!("{api}/candidates/default/trial-002.csv"));
        assert_eq!(
            records
                .iter()
                .map(|record| &*record["input_tokens"])
                .collect::<HashSet<_>>(),
            ["100", "250", "400", "550"].into()
        );
        // 1,050 of 1,300 tokens could hit, and without the answers only 750.
        assert!(
            number(
                &scratch.table(&format!("{api}/results.csv"))[0],
                "cache_hit_pct"
            ) > 68.0
        );
    }
}

fn weka(pause_s: u32) -> Value {
    let request = |turn: u32| json!({"t": turn * (pause_s + 1), "in": 640 * turn, "out": 4, "api_time": 1, "hash_ids": Vec::from_iter(0..10 * turn)});
    let agent = json!({"t": 2, "type": "subagent", "requests": [{"t": 0, "in": 64, "out": 4, "hash_ids": [99]}]});
    json!({"block_size": 64, "hash_id_scope": "local", "requests": [request(1), agent, request(2), request(3)]})
}

#[test]
fn traces_are_conversations_whose_pauses_can_be_capped() {
    let scratch = Scratch::with(
        "model: m\nserver: {simulate: h100-8b}\nworkload: {dataset: traces}\nsearch: {rates: [40], max-trial-time: 3s}",
    );
    scratch.write("traces/a.json", format!("{:#}", weka(0)));
    scratch.write("traces/b.json", weka(900).to_string());
    scratch.write("traces/README.md", "Two traces");
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("8 rows kept in 4 conversations")
        .says("such as README.md")
        .says("49.2% of the prompt tokens");
    scratch
        .sweep("--set workload.conversations.max-pause=0.5s")
        .exits(0)
        .says("capped at 500 ms by `conversations.max-pause`: 2");
    let hits = number(&scratch.table("out/results.csv")[0], "cache_hit_pct");
    assert!((hits - 49.2).abs() < 5.0, "{hits}");

    let bailian = [(0, -1, 0.0, 2), (1, -1, 1.0, 1), (2, 0, 100.0, 4)].map(|(id, parent, at_s, blocks)| {
        let ids = Vec::from_iter((0..blocks).map(|block| block + 10 * (id % 2)));
        json!({"chat_id": id, "parent_chat_id": parent, "timestamp": at_s, "input_length": 16 * blocks, "output_length": 3, "hash_ids": ids}).to_string()
    });
    scratch.write("bailian.jsonl", bailian.join("\n"));
    scratch
        .run("plan sweep.yaml --set workload.dataset=bailian.jsonl")
        .exits(0)
        .says("3 rows kept in 2 conversations")
        .omits("max-pause")
        .says("28.6%");
}

#[test]
fn a_mistake_in_conversations_names_its_cure() {
    let scratch = Scratch::with(
        "model: m\nserver: {simulate: h100-8b, args: {max-model-len: 2000}}\nworkload: {input-len: 100, output-len: 100}",
    );
    scratch.write("lengths.csv", "input,output\n5,5\n");
    for (workload, cure) in [
        (
            "input-len: 100, output-len: 100, conversations: {turns: 2-12, turn-len: 100}",
            "the longest conversation grows to 2400 tokens",
        ),
        (
            "input-len: 100, output-len: 100, conversations: {turns: 3}",
            "give `turns` and `turn-len`",
        ),
        (
            "input-len: 100, output-len: 100, conversations: {turns: 0, turn-len: 5}",
            "a number of turns from 1",
        ),
        (
            "input-len: 100, output-len: 100, turns: 3",
            "it belongs under `workload.conversations`",
        ),
        (
            "dataset: lengths.csv, conversations: {turns: 3}",
            "the dataset gives the turns",
        ),
        (
            "dataset: lengths.csv, conversations: true",
            "no row of this dataset continues another",
        ),
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set 'workload={{{workload}}}'"))
            .exits(2)
            .says(cure);
    }
}

const CHAT: Case = Case {
    name: "chat",
    model: Model {
        kv_tokens: 5_000_000,
        ..LLAMA_8B
    },
    workload: "input-len: 2000, output-len: 20, conversations: {turns: 10, turn-len: 100, think-time: 20s}",
    slo: "p95-e2el: 1s",
    seqs: "128",
    tokens: "2048",
};

#[test]
fn a_trial_begins_with_conversations_at_every_depth() {
    let measurement = CHAT.load(&CHAT.sweep(&[]).candidates[0], Load::Rate(20.0), 400, 1);
    // A conversation lasts three minutes, and this trial 20 seconds.
    assert!(
        (16.0..26.0).contains(&measurement.elapsed_s),
        "{}",
        measurement.elapsed_s
    );
    for input in (0..10).map(|turn| 2000 + 120 * turn) {
        let is_that_deep = |record: &&Record| record.input_tokens == input;
        assert!(
            (20..65).contains(&measurement.records.iter().filter(is_that_deep).count()),
            "{input}"
        );
    }
    assert!(
        measurement.counts.cache_hits.unwrap() / measurement.counts.cache_queries.unwrap() > 0.82
    );
}

#[test]
fn the_capacity_falls_when_the_histories_no_longer_fit() {
    let cramped = Case {
        model: Model {
            kv_tokens: 300_000,
            ..CHAT.model
        },
        ..CHAT
    };
    let [roomy, cramped] = [CHAT, cramped].map(|case| {
        let (run, _dir) = case.run(1, &[]);
        let actual = case.true_capacity(
            &run.sweep().candidates[0],
            &run.sweep().workloads[0].slo,
            30_000,
        );
        let rate = winner(&run).unwrap().1.rate;
        assert!(
            (rate / actual - 1.0).abs() < 0.07 && run.states[0].confirmed(0).unwrap() < actual,
            "{rate} against {actual}"
        );
        rate
    });
    assert!(roomy > 2.0 * cramped, "{roomy} and {cramped}");
}
