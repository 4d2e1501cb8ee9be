//! Classes of traffic that share one server.

use servetune::report::Report;

use crate::simulated::cases::{Case, winner};
use crate::simulated::gpu::{LLAMA_8B, Model};
use crate::support::stand_in::StandIn;
use crate::support::{Scratch, number};

const MIX: &str = "\
model: m
server: {simulate: h100-8b, args: {sim-speed: 2}}
sweep: {max-num-seqs: [2, 16]}
workload:
  mix:
    chat: {share: 75%, input-len: 100, output-len: 8, cache-hit-pct: 50, slo: {p90-ttft: 200ms}}
    =batch: {share: 25%, dataset: long.csv, slo: {p90-e2el: 20s, p90-itl: 1s}}
search: {max-trial-time: 2s, tolerance: 20%}
";

fn mix() -> Scratch {
    let scratch = Scratch::with(MIX);
    scratch.write("long.csv", "input,output\n3000,2\n");
    scratch
}

#[test]
fn each_class_has_its_figures_and_one_of_them_binds() {
    let scratch = mix();
    scratch
        .sweep("")
        .exits(0)
        .says("chat: 75% of the requests")
        .says("; its limit is reached first");
    let (best, classes) = (
        &scratch.table("out/results.csv")[0],
        scratch.table("out/classes.csv"),
    );
    let [chat, batch, _, _] = &classes[..] else {
        panic!("{classes:?}")
    };
    let column = |name: &str| [&*chat[name], &*batch[name]];
    assert_eq!(column("candidate"), [&best["candidate"]; 2]);
    assert_eq!(column("class"), ["chat", "'=batch"]);
    assert_eq!(column("mean_input_tokens"), ["100", "3000"]);
    assert_eq!(column("binds"), ["true", "false"]);
    assert!(number(chat, "p90_ttft_ms") <= 200.0 && number(batch, "p90_itl_ms") > 0.0);
    for name in ["recommended_rate", "request_throughput"] {
        assert!(
            ((number(chat, name) + number(batch, name)) / number(best, name) - 1.0).abs() < 1e-4
        );
    }
    assert!(
        scratch
            .read("out/report.html")
            .contains("its limit is reached first")
    );

    scratch
        .run("report out --slo chat.p90-e2el=1ms --out tight")
        .exits(3)
        .says("chat.p90-e2el");
    scratch.run("compare out out --threshold 50%").exits(0);
    scratch
        .run("run sweep.yaml --set workload.mix.chat.input-len=101 --compare-to out")
        .exits(2)
        .says("the kinds of request");
}

#[test]
fn each_class_sends_its_own_body_to_its_own_route() {
    let server = StandIn::new(|_| None);
    let scratch = Scratch::with(&server.sweep("temperature: 0, mix: {a: {share: 0.8, input-len: 20, output-len: 2, api: chat}, b: {share: 0.2, input-len: {30: 50%, 50-60: 50%}, output-len: 3, extra-body: {priority: 5}}}"));
    scratch.sweep("--set search.max-trial-time=2s").exits(0);
    let (low, usual): (Vec<_>, Vec<_>) = server
        .generations()
        .into_iter()
        .partition(|request| request.body["priority"] == 5);
    assert!((2.5..6.5).contains(&(usual.len() as f64 / low.len() as f64)));
    assert!(usual.iter().all(
        |request| request.path == "/v1/chat/completions" && request.body["temperature"] == 0.0
    ));
    // The probe's requests for one token have other lengths.
    let (short, long): (Vec<_>, Vec<_>) = low
        .iter()
        .filter(|request| request.wanted() == 3)
        .map(|request| request.prompt_tokens())
        .partition(|length| *length == 30);
    assert!(
        short.len() > 5 && long.len() > 5 && long.iter().all(|length| (50..=60).contains(length))
    );
}

#[test]
fn priority_is_followed_where_the_server_heeds_it() {
    let [in_order, by_priority] = [false, true].map(|by_priority| {
        let case = Case {
            name: "mix",
            model: Model { by_priority, ..LLAMA_8B },
            workload: "mix: {chat: {share: 70%, input-len: 200, output-len: 10, slo: {p95-ttft: 250ms}}, batch: {share: 30%, input-len: 4000, output-len: 10, extra-body: {priority: 1}}}",
            slo: "",
            seqs: "64",
            tokens: "1024",
        };
        let (run, _dir) = case.run(1, &[]);
        let actual = case.true_capacity(&run.sweep().candidates[0], &run.sweep().workloads[0].slo, 30_000);
        let rate = winner(&run).unwrap().1.rate;
assert!((rate / actual - 1.0).abs() < 0.07, "{rate} against {actual}");
        assert!(Report::of(&run).rankings[0].winner().unwrap().recommended < Some(actual));
        rate
    });
    assert!(by_priority > 1.5 * in_order, "{by_priority} and {in_order}");
}

#[test]
fn a_mistake_in_a_mix_names_its_cure() {
    let scratch = mix();
    for (set, cure) in [
        ("mix.chat.share=50%", "the shares add up to 75%"),
        ("mix.chat.share=null", "give every class a `share`"),
        ("input-len=5", "belong to its classes"),
        ("mix.chat.arrivals=constant", "move it beside `mix`"),
        ("mix.chat.input-len=900000", "workload.mix.chat"),
        ("mix.chat.slo.error-rate=1%", "that of all requests"),
        (
            "mix.chat.output-len={5: 50%, many: 50%}",
            "a number of tokens",
        ),
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set 'workload.{set}'"))
            .exits(2)
            .says(cure);
    }
}
