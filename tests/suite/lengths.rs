//! Prompts have exactly the lengths asked for, and the server's counts are what is reported.

use std::collections::HashSet;

use servetune::domain::digest;

use crate::support::stand_in::{Reply, Request, StandIn};
use crate::support::{QUICK, Scratch, number};

/// The prompts of a run's last trial, which is its confirmation.
fn last_prompts(workload: &str) -> Vec<Vec<u64>> {
    let server = StandIn::new(|_| None);
    Scratch::with(&server.sweep(workload)).sweep("").exits(0);
    server
        .generations()
        .iter()
        .rev()
        .take(20)
        .map(tokens)
        .collect()
}

fn tokens(request: &Request) -> Vec<u64> {
    let words = request.text().split_whitespace();
    words
        .map(|word| digest(word.as_bytes()))
        .chain(request.ids())
        .collect()
}

fn shared(prompts: &[Vec<u64>]) -> usize {
    (0..prompts[0].len())
        .take_while(|place| {
            prompts
                .iter()
                .all(|prompt| prompt[*place] == prompts[0][*place])
        })
        .count()
}

#[test]
fn the_prefix_is_part_of_the_input_and_rounding_loses_no_token() {
    for (input, percent, prefix) in [(1500, 50, 750), (1501, 33, 495), (1, 0, 0), (64, 100, 64)] {
        let prompts = last_prompts(&format!(
            "input-len: {input}, output-len: 2, cache-hit-pct: {percent}"
        ));
        assert!(prompts.iter().all(|prompt| prompt.len() == input));
        assert_eq!(shared(&prompts), prefix);
    }
}

#[test]
fn lengths_that_fill_the_context_exactly_are_accepted() {
    let scratch = Scratch::with(QUICK);
    let sets = "--set sweep=null --set slo=null --set 'search.rates=[30]' --set 'server.args={max-model-len: 1700, sim-speed: 20}' \
                --set 'workload={input-len: 1500, output-len: 200, cache-hit-pct: 50}'";
    scratch
        .sweep(&format!("{sets} --set workload.input-len=1501"))
        .exits(2)
        .says("1701 tokens, more than the context of 1700");
    scratch
        .run(&format!(
            "plan sweep.yaml {sets} --set workload.input-len=max"
        ))
        .exits(0)
        .says("1500 in (750 shared prefix + 750 unique) + 200 out = 1700");
    scratch
        .sweep(sets)
        .exits(0)
        .says("46.9% measured, 50% asked for");
    let best = &scratch.table("out/results.csv")[0];
    assert_eq!(
        (
            number(best, "mean_input_tokens"),
            number(best, "mean_output_tokens")
        ),
        (1500.0, 200.0)
    );
}

#[test]
fn a_prefix_shorter_than_a_block_is_warned_of() {
    let sets = "--set sweep=null --set 'search.rates=[50]' --set server.args.block-size=128 \
         --set workload.input-len=200 --set workload.cache-hit-pct=50";
    Scratch::with(QUICK)
        .sweep(sets)
        .exits(0)
        .says("no cache hit is possible");
}

#[test]
fn prompts_never_share_a_first_block_within_or_across_runs() {
    let (server, scratch) = (
        StandIn::new(|request| {
            request
                .generates()
                .then(|| Reply::counted(request.prompt_tokens(), 1, 0))
        }),
        Scratch::new(),
    );
    for _ in 0..2 {
        scratch
            .run(&server.bench("--num-prompts 5000 --max-concurrency 8"))
            .exits(0);
    }
    let blocks: Vec<Vec<u64>> = server
        .generations()
        .iter()
        .map(tokens)
        .filter(|tokens| tokens.len() == 20)
        .map(|tokens| tokens[..16].to_vec())
        .collect();
    assert_eq!(
        (blocks.len(), blocks.iter().collect::<HashSet<_>>().len()),
        (10_002, 10_002)
    );
}

#[test]
fn prefix_groups_and_ranges_are_kept() {
    let prompts =
        last_prompts("input-len: 40-80, output-len: 1-3, cache-hit-pct: 50, prefix-groups: 2");
    assert!(
        prompts
            .iter()
            .all(|prompt| (40..=80).contains(&prompt.len()))
    );
    assert!(prompts.iter().map(Vec::len).collect::<HashSet<_>>().len() > 5);
    assert_eq!(
        prompts
            .iter()
            .map(|prompt| &prompt[..20])
            .collect::<HashSet<_>>()
            .len(),
        2
    );
}

#[test]
fn text_prompts_allow_for_what_the_server_adds() {
    let server = StandIn::new(|request| {
        request
            .generates()
            .then(|| Reply::counted(request.prompt_tokens() + 9, request.wanted(), 0))
    });
    let result = Scratch::new()
        .run(&server.bench("--backend openai-chat --random-input-len 60 --random-prefix-len 40"))
        .exits(0)
        .omits("warning")
        .json();
    assert_eq!(result["total_input_tokens"], 500);
}

#[test]
fn words_that_the_tokenizer_splits_and_its_special_tokens_are_never_sent() {
    let words: Vec<String> = ["<s>", "?", "The"]
        .map(String::from)
        .into_iter()
        .chain((0..40).map(|index| format!("w{index}")))
        .chain(["a-b".to_owned()])
        .collect();
    let special = serde_json::json!({"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let vocabulary: serde_json::Value = words.iter().cloned().zip(0..).collect();
    let tokenizer = serde_json::json!({"added_tokens": [special], "pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordLevel", "unk_token": "?", "vocab": vocabulary}});
    let (server, scratch) = (StandIn::new(|_| None), Scratch::new());
    scratch.write("tiny/tokenizer.json", tokenizer.to_string());
    scratch.write(
        "sweep.yaml",
        server.sweep("input-len: 300, output-len: 2, prompts: token-ids, tokenizer: tiny"),
    );
    scratch.sweep("").exits(0);
    assert!(
        server
            .generations()
            .iter()
            .all(|request| request.ids().len() == 300
                && request.ids().iter().all(|id| (1..44).contains(id)))
    );
    scratch
        .run(&server.bench("--model tiny --random-input-len 300 --backend openai-chat"))
        .exits(0);
    let text = server.generations().last().unwrap().text().to_owned();
    assert!(
        text.split(' ').count() == 300
            && text
                .split(' ')
                .all(|word| word == "The" || word.starts_with('w')),
        "{text}"
    );
}

#[test]
fn the_servers_counts_are_reported_when_they_differ() {
    let server = StandIn::new(|request| {
        request
            .generates()
            .then(|| Reply::counted(5 * request.prompt_tokens(), 43, 0))
    });
    let ended = Scratch::new()
        .run(&server.bench("--tokenizer my-tokenizer --random-output-len 128"))
        .exits(0);
    let result = ended
        .says("is `my-tokenizer` the tokenizer")
        .says("generated 43 tokens where 128 were asked for")
        .json();
    assert_eq!(
        (
            &result["total_input_tokens"],
            &result["total_output_tokens"]
        ),
        (&500.into(), &215.into())
    );
}
