//! `import` of vLLM's `/metrics`.

use std::time::Duration;

use crate::support::{Scratch, number, page};

/// One engine that has served so many requests: a quarter with 150 tokens in, the rest with 1,200, and all with 8 out.
fn engine(model: &str, index: u32, requests: u32) -> String {
    let line = |name: &str, label: &str, value: u32| {
        format!(
            "vllm:{name}{{engine=\"{index}\",{label}model_name=\"{model}\"}} {:e}\n",
            f64::from(value)
        )
    };
    let bucket = |name: &str, end: &str, count: u32| {
        line(
            &format!("request_{name}_tokens_bucket"),
            &format!("le=\"{end}\","),
            count,
        )
    };
    let tokens = requests / 4 * (150 + 3 * 1200);
    let prompts = [
        ("100.0", 0),
        ("200.0", requests / 4),
        ("1000.0", requests / 4),
        ("2000.0", requests),
        ("+Inf", requests),
    ];
    let outputs = [("5.0", 0), ("10.0", requests), ("+Inf", requests)];
    let sums = [
        ("request_prompt_tokens_sum", tokens),
        ("request_generation_tokens_sum", 8 * requests),
        ("prefix_cache_queries_total", tokens),
        ("prefix_cache_hits_total", tokens / 5),
    ];
    prompts
        .map(|(end, count)| bucket("prompt", end, count))
        .concat()
        + &outputs
            .map(|(end, count)| bucket("generation", end, count))
            .concat()
        + &sums.map(|(name, value)| line(name, "", value)).concat()
}

#[test]
fn two_scrapes_of_two_engines_give_the_traffic_between_them() {
    let scratch = Scratch::new();
    scratch.write("a", engine("m", 0, 400) + &engine("m", 1, 40));
    scratch.write(
        "b",
        (engine("m", 0, 1000) + &engine("m", 1, 640)).replace('\n', "\r\n"),
    );
    scratch
        .run("import a b")
        .exits(0)
        .says("give --interval")
        .omits("target-rate");
    let expected = scratch
        .run("import a b --interval 10m")
        .exits(0)
        .says("From 1200 requests")
        .says("target-rate: 2 ")
        .says(": 25%, 1001-")
        .says("20.0% hit")
        .says("cannot tell")
        .stdout;
    let earlier = std::fs::File::options()
        .write(true)
        .open(scratch.path("a"))
        .unwrap();
    let later = scratch.path("b").metadata().unwrap().modified().unwrap();
    earlier
        .set_modified(later - Duration::from_secs(60))
        .unwrap();
    scratch
        .run("import a b")
        .exits(0)
        .says("target-rate: 20 ")
        .says("files' dates");
    assert_eq!(scratch.run("import b a --interval 600").stdout, expected);
    scratch
        .run("import a")
        .exits(0)
        .says("One scrape gives no rate");
}

#[test]
fn what_cannot_be_imported_names_the_cause() {
    let scratch = Scratch::new();
    let whole = engine("m", 0, 400);
    scratch.write("two-engines", whole.clone() + &engine("m", 1, 40));
    scratch.write("restarted", engine("m", 0, 4) + &engine("m", 1, 4000));
    scratch.write("few", engine("m", 0, 40) + &engine("m", 1, 4));
    let birth = "vllm:request_prompt_tokens_created{model_name=\"m\"}";
    scratch.write("born", format!("{whole}{birth} 1.7e9"));
    scratch.write("reborn", format!("{}{birth} 1.8e9", engine("m", 0, 4000)));
    scratch.write("two-models", whole.clone() + &engine("other", 0, 40));
    scratch.write("idle", engine("m", 0, 0));
    scratch.write("cut", &whole[..whole.len() / 2]);
    scratch.write("page", "<html>Not found</html>");
    for (files, cause) in [
        ("two-engines restarted", "was restarted"),
        ("two-engines few --interval 10m", "was restarted"),
        ("born reborn --interval 10m", "was restarted"),
        ("two-models", "--model: m, other"),
        ("idle", "no request was counted"),
        ("cut", "missing or cut short"),
        ("idle page", "none of vLLM's metrics"),
    ] {
        scratch.run(&format!("import {files}")).exits(2).says(cause);
    }
    scratch
        .run("import two-models --model other")
        .exits(0)
        .says("From 40 requests");
}

#[test]
fn an_imported_workload_reproduces_the_run_that_it_came_from() {
    let scratch = Scratch::new();
    let (_server, url) = scratch.simulator("--sim-speed 20");
    let known = scratch.run(&format!("bench --json --base-url {url} --num-prompts 300 --random-input-len 400 --random-range-ratio 0.6 --random-prefix-len 200 --random-output-len 12")).exits(0).json();
    scratch.write("metrics", page(&url, "/metrics").unwrap());
    scratch.write("sweep.yaml", scratch.run("import metrics").exits(0).stdout);
    scratch.sweep("--set 'server={simulate: h100-8b, args: {sim-speed: 20}}' --set 'search={rates: [300], max-trial-time: 3s}'").exits(0);
    let row = &scratch.table("out/results.csv")[0];
    let [input, output] = ["input", "output"]
        .map(|side| known[format!("total_{side}_tokens")].as_f64().unwrap() / 300.0);
    assert!(
        (number(row, "mean_input_tokens") / input - 1.0).abs() < 0.05
            && (number(row, "mean_output_tokens") / output - 1.0).abs() < 0.05,
        "{row:?}"
    );
    assert!(
        (number(row, "cache_hit_pct") - 100.0 * 192.0 / input).abs() < 3.0,
        "{row:?}"
    );
}

#[test]
fn the_same_traffic_is_read_through_any_collector() {
    let import = |case: &str, files: &str| {
        Scratch::case(&format!("traffic/{case}"))
            .run(&format!("import {files}"))
            .exits(0)
    };
    for (case, file) in [
        ("counters-without-total", "metrics.txt"),
        ("prometheus-json", "query.json"),
        ("ray-serve-names", "metrics.txt"),
    ] {
        import(case, file)
            .says("# mean 800")
            .says("# mean 150")
            .says("50.0% hit");
    }
    import("external-cache-hits", "metrics.txt")
        .says("cache-hit-pct: 70.3%")
        .says("60.0% more in an external cache");
    import("replicated-prometheus", "before.txt after.txt")
        .says("From 6000 requests")
        .says("target-rate: 10 ");

    let scratch = Scratch::new();
    scratch.write("rate.json", r#"{"status": "success", "data": {"resultType": "vector", "result": [{"metric": {}, "value": [1, "2"]}]}}"#);
    scratch
        .run("import rate.json")
        .exits(2)
        .says("an answer of Prometheus");
}

#[test]
fn imported_hits_hold_in_the_scraped_cache_and_fall_in_a_smaller_one() {
    let scratch = Scratch::case("traffic/counters-without-total");
    let cache = r#"vllm:cache_config_info{block_size="16",num_gpu_blocks="4000"} 1.0"#;
    scratch.write(
        "metrics.txt",
        format!("{}\n{cache}\n", scratch.read("metrics.txt")),
    );
    scratch.write(
        "sweep.yaml",
        scratch.run("import metrics.txt").exits(0).stdout,
    );
    let [same, smaller] = [4000, 800].map(|blocks| {
        let server = format!("server={{simulate: h100-8b, args: {{sim-speed: 50, block-size: 16, max-model-len: 2048, num-gpu-blocks-override: {blocks}}}}}");
        scratch.run(&format!("run sweep.yaml --out {blocks} --set '{server}' --set 'search={{rates: [100], max-trial-time: 4s}}'")).exits(0);
        number(&scratch.table(&format!("{blocks}/results.csv"))[0], "cache_hit_pct")
    });
    assert!(
        (same - 50.0).abs() < 3.0 && smaller < 35.0,
        "{same} and {smaller}"
    );
}

#[test]
fn prompts_beyond_the_last_bucket_still_fit_the_context() {
    let scratch = Scratch::new();
    let page = "vllm:request_prompt_tokens_bucket{le=\"2000\"} 0
        vllm:request_prompt_tokens_bucket{le=\"5000\"} 99
        vllm:request_prompt_tokens_bucket{le=\"+Inf\"} 100
        vllm:request_prompt_tokens_sum 330000
        vllm:request_generation_tokens_bucket{le=\"500\"} 100
        vllm:request_generation_tokens_bucket{le=\"+Inf\"} 100
        vllm:request_generation_tokens_sum 20000";
    scratch.write("metrics", page);
    scratch.write(
        "sweep.yaml",
        scratch
            .run("import metrics --model m")
            .exits(0)
            .says("5001-")
            .stdout,
    );
    scratch
        .run("plan sweep.yaml --set server.args.max-model-len=8192")
        .exits(0);
}
