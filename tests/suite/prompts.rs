//! What made-up prompts consist of.

use std::collections::HashSet;

use serde_json::json;

use crate::support::stand_in::{Reply, Request, StandIn};
use crate::support::{ONE, QUICK, Scratch, number};

/// Like a real one, it makes several tokens of a long word, and one of each mark.
fn tokenize(text: &str) -> Vec<u64> {
    let words = text.split_whitespace();
    let pieces = words.flat_map(|word| word.as_bytes().split_inclusive(u8::is_ascii_punctuation));
    let tokens = pieces.flat_map(|piece| piece.chunks(5));
    tokens
        .map(|token| servetune::domain::digest(token) % 1_000_000_000)
        .collect()
}

fn tokenizing() -> StandIn {
    StandIn::new(|request| {
        let tokens = tokenize(request.text());
        let count = tokens.len() + request.ids().len();
        match request.path.as_str() {
            "/tokenize" => Some(Reply::json(200, json!({"tokens": tokens}))),
            _ => (request.generates()).then(|| Reply::counted(count, request.wanted(), 1)),
        }
    })
}

/// Those of the trials.
fn sent(server: &StandIn, workload: &str) -> Vec<Request> {
    let scratch = Scratch::with(&server.sweep(workload));
    scratch.sweep("").exits(0).omits("random order");
    let requests = server.generations();
    requests[requests.len() - 40..].to_vec()
}

#[test]
fn prompts_are_sentences_of_the_exact_length_that_share_only_their_prefix() {
    for api in ["completions", "chat"] {
        let workload = format!("input-len: 300, output-len: 2, cache-hit-pct: 50, api: {api}");
        let requests = sent(&tokenizing(), &workload);
        let tokens = Vec::from_iter(requests.iter().map(|request| tokenize(request.text())));
        assert!(tokens.iter().all(|tokens| tokens.len() == 300), "{api}");
        let beginnings =
            |length: usize| HashSet::<_>::from_iter(tokens.iter().map(|it| &it[..length])).len();
        assert_eq!((beginnings(150), beginnings(160)), (1, 40), "{api}");
        for request in requests {
            let text = request.text();
            assert!(text.contains(". ") && text.contains(", "), "{text}");
        }
    }
}

#[test]
fn token_ids_and_random_words_are_sent_when_asked_for() {
    let ids = sent(
        &tokenizing(),
        "input-len: 50, output-len: 2, prompts: token-ids",
    );
    assert!(ids.iter().all(|request| request.ids().len() == 50));
    let words = sent(
        &tokenizing(),
        "input-len: 50, output-len: 2, prompts: random-words",
    );
    let is_exact = |text: &str| tokenize(text).len() == 50 && !text.contains('.');
    assert!(words.iter().all(|request| is_exact(request.text())));
}

#[test]
fn a_server_without_a_tokenizer_gets_ids() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep(&format!("{ONE} --set server.args.skip-tokenizer-init=true"))
        .exits(0)
        .says("so prompts are sent as token ids");
    let row = &scratch.table("out/results.csv")[0];
    assert_eq!(number(row, "mean_input_tokens"), 100.0);
}

#[test]
fn a_night_makes_its_prompts_as_its_reference_did() {
    let server = tokenizing();
    let scratch = Scratch::with(&server.sweep("input-len: 50, output-len: 2"));
    scratch.sweep("--set workload.prompts=token-ids").exits(0);
    scratch
        .run("run sweep.yaml --out night --compare-to out")
        .exits(0)
        .says("`token-ids`, as in the earlier run");
    assert!(server.generations().iter().all(|it| !it.ids().is_empty()));

    scratch.run("run sweep.yaml --out text").exits(0);
    scratch
        .run("compare out text")
        .exits(2)
        .says("prompts was token-ids and is now text");
}

#[test]
fn bench_takes_the_flags_of_vllms_own_for_order_ids_and_ranges() {
    let (server, scratch) = (tokenizing(), Scratch::new());
    let flags = r#"--tokenizer-mode mistral --request-id-prefix run- --random-range-ratio '{"input": 0.5, "output": 0}' --num-prompts 20"#;
    scratch.run(&server.bench(flags)).exits(0);
    let mut requests = server.generations();
    requests.retain(|request| request.headers.contains("x-request-id: run-"));
    let lengths = HashSet::<_>::from_iter(requests.iter().map(|it| tokenize(it.text()).len()));
    assert!(
        requests.len() == 20 && lengths.len() > 3 && requests.iter().all(|it| it.wanted() == 3)
    );

    let rows = (0..5).map(|row| json!({"prompt": format!("row {row}")}).to_string() + "\n");
    scratch.write("rows.jsonl", rows.collect::<String>());
    let flags = "--dataset-name custom --dataset-path rows.jsonl --output-len 2 --disable-shuffle --max-concurrency 1";
    scratch.run(&server.bench(flags)).exits(0);
    let requests = server.generations();
    let order = requests[requests.len() - 5..]
        .iter()
        .filter_map(|it| it.text().chars().last());
    assert_eq!(order.collect::<String>(), "01234");
}
