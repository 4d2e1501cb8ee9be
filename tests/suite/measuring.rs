//! Streams and servers on which a careless client would report the wrong latency.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::stand_in::{Reply, Request, StandIn};
use crate::support::{Ended, Scratch, number};

fn text(text: &str) -> Value {
    json!({"choices": [{"text": text}]})
}

fn usage(request: &Request, tokens: usize) -> (u64, Value) {
    (
        0,
        json!({"choices": [], "usage": {"prompt_tokens": request.prompt_tokens(), "completion_tokens": tokens}}),
    )
}

/// `count` tokens, each after `ms`.
fn tokens(count: usize, ms: u64) -> Vec<(u64, Value)> {
    vec![(ms, text(" a")); count]
}

fn server(events: impl Fn(&Request) -> Vec<(u64, Value)> + Send + Sync + 'static) -> StandIn {
    StandIn::new(move |request| request.generates().then(|| Reply::events(events(request))))
}

/// Ten tokens an answer, at 20 req/s unless `sets` says otherwise.
fn sweep(server: &StandIn, slo: &str, sets: &str) -> (Scratch, Ended) {
    let scratch = Scratch::with(&format!(
        "model: m\nserver: {{url: '{}'}}\nworkload: {{input-len: 64, output-len: 10}}\nslo: {{{slo}}}\n\
         search: {{rates: [20], max-trial-time: 3s}}",
        server.url
    ));
    let ended = scratch.sweep(sets);
    (scratch, ended)
}

fn last_trial(scratch: &Scratch, column: &str) -> f64 {
    number(scratch.table("out/trials.csv").last().unwrap(), column)
}

#[test]
fn tokens_that_a_parser_holds_back_still_take_their_time() {
    let server = server(|request| {
        let finish = (
            350,
            json!({"choices": [{"delta": {}, "finish_reason": "length"}]}),
        );
        [tokens(3, 10), vec![finish, usage(request, 10)]].concat()
    });
    let (scratch, ended) = sweep(&server, "p90-e2el: 300ms", "");
    ended.exits(3);
    assert!(last_trial(&scratch, "median_e2el_ms") >= 380.0);
}

#[test]
fn streams_that_never_end_fail() {
    let count = AtomicUsize::new(0);
    let server = server(move |request| {
        let hangs = request.wanted() == 10 && count.fetch_add(1, Ordering::Relaxed) % 15 == 14;
        [
            tokens(2, 10),
            tokens(usize::from(hangs), 600_000),
            tokens(8, 10),
            vec![usage(request, 10)],
        ]
        .concat()
    });
    let (scratch, ended) = sweep(
        &server,
        "median-e2el: 500ms, p99-tpot: 50ms",
        "--set search.max-trial-time=6s",
    );
    ended.exits(3).says("a stream hung");
    assert!(last_trial(&scratch, "failed") >= 2.0);
}

#[test]
fn choices_are_counted_together_and_timed_apart() {
    let server = server(|request| {
        let choice = |index: u64| {
            (
                if index == 0 { 20 } else { 0 },
                json!({"choices": [{"index": index, "text": " a"}]}),
            )
        };
        (0..40)
            .map(|place| choice(place % 4))
            .chain([usage(request, 40)])
            .collect()
    });
    let (scratch, ended) = sweep(&server, "p90-tpot: 10ms", "");
    ended
        .exits(3)
        .says("each request has 4 choices")
        .omits("were asked for");
    assert!(last_trial(&scratch, "median_tpot_ms") > 19.0);
    assert_eq!(last_trial(&scratch, "mean_output_tokens"), 40.0);
}

#[test]
fn answers_longer_than_asked_for_are_counted_with_a_warning() {
    let server = server(|request| [tokens(25, 1), vec![usage(request, 25)]].concat());
    let (scratch, ended) = sweep(&server, "median-e2el: 2s", "");
    ended.says("generated 25 tokens where at most 10 were asked for");
    assert_eq!(last_trial(&scratch, "mean_output_tokens"), 25.0);
}

#[test]
fn a_usage_of_zeros_is_no_usage() {
    let zeros = json!({"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0}});
    let server = server(move |_| [tokens(10, 30), vec![(0, zeros.clone())]].concat());
    let (scratch, ended) = sweep(&server, "p90-tpot: 10ms", "");
    ended.exits(3).says("token counts are estimates");
    assert!(last_trial(&scratch, "median_tpot_ms") > 29.0);
}

#[test]
fn a_keep_alive_is_no_token_where_the_usage_says_so() {
    let stream = || [vec![(0, text(""))], tokens(1, 200), tokens(9, 20)].concat();
    let counted = server(move |request| [stream(), vec![usage(request, 10)]].concat());
    let (scratch, ended) = sweep(&counted, "p90-ttft: 100ms", "");
    ended.exits(3).omits("empty chunks");
    assert!(
        last_trial(&scratch, "median_ttft_ms") >= 200.0
            && last_trial(&scratch, "median_tpot_ms") < 33.0
    );
    sweep(&server(move |_| stream()), "median-ttft: 100ms", "")
        .1
        .says("streams begin with empty chunks");
}

#[test]
fn a_buffered_stream_cannot_pass_a_limit_between_tokens() {
    let server = StandIn::new(|request| {
        let mut reply = Reply::counted(request.prompt_tokens(), request.wanted(), 0);
        reply.pieces = vec![(
            100,
            reply
                .pieces
                .iter()
                .map(|(_, piece)| piece.as_str())
                .collect(),
        )];
        request.generates().then_some(reply)
    });
    sweep(&server, "p90-tpot: 10ms", "")
        .1
        .exits(1)
        .says("the stream is buffered, so a limit on TPOT or ITL cannot be checked");
}

#[test]
fn a_server_that_answers_in_batches_gets_its_throughput() {
    // Every 0.3 s the eight oldest requests are answered together.
    let (began, next_place) = (Instant::now(), std::sync::Mutex::new(0));
    let server = server(move |request| {
        let (now_ms, mut next) = (
            began.elapsed().as_millis() as u64,
            next_place.lock().unwrap(),
        );
        *next = (*next).max(8 * (now_ms / 300 + 1)) + 1;
        [
            tokens(1, (*next - 1) / 8 * 300 - now_ms),
            tokens(9, 0),
            vec![usage(request, 10)],
        ]
        .concat()
    });
    let (scratch, ended) = sweep(
        &server,
        "",
        "--set search.rates=auto --set search.max-trial-time=2s",
    );
    ended.exits(0);
    let rate = number(&scratch.table("out/results.csv")[0], "max_rate");
    assert!((rate / (8.0 / 0.3) - 1.0).abs() < 0.1, "{rate}");
}

#[test]
fn prefixes_are_primed_together() {
    let server = server(|request| [tokens(1, 100), vec![usage(request, 1)]].concat());
    let sets = "--set workload.cache-hit-pct=50 --set workload.prefix-groups=48 --set search.max-trial-time=1s";
    sweep(&server, "median-e2el: 1ms", sets).1.exits(3);
    let primers: Vec<Instant> = server
        .generations()
        .iter()
        .filter(|request| request.wanted() == 1)
        .map(|request| request.at)
        .collect();
    // One at a time, no two could arrive within an answer's 100 ms.
    assert!(
        primers
            .windows(4)
            .any(|four| (four[3] - four[0]).as_millis() < 100)
    );
}

#[test]
fn a_what_if_leaves_out_the_trials_from_before_a_retry() {
    static BROKEN: AtomicBool = AtomicBool::new(true);
    let count = AtomicUsize::new(0);
    let server = StandIn::new(move |request| {
        let fails = request.generates()
            && count.fetch_add(1, Ordering::Relaxed) > 1
            && BROKEN.load(Ordering::Relaxed);
        fails.then(|| Reply::json(500, json!({"error": "broken"})))
    });
    let (scratch, ended) = sweep(
        &server,
        "median-e2el: 1s",
        "--set search.rates=[50] --set search.max-trial-time=1s",
    );
    ended.exits(1);
    BROKEN.store(false, Ordering::Relaxed);
    scratch.run("resume out --retry-failed").exits(0);
    scratch
        .run("report out --slo median-e2el=2s --out looser")
        .exits(0);
    assert_eq!(scratch.column("looser", "max_rate"), ["50"]);
}
