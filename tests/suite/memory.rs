//! Weights and KV cache by arithmetic, as `plan` shows them.

use serde_json::{Value, json};
use servetune::stats::sample::median;

use crate::support::{LLAMA_8B, LLAMA_70B, SERVE, Scratch};

const GIB: f64 = (1u64 << 30) as f64;

fn plan(scratch: &Scratch, gpu: &str, args: Value) -> Value {
    let server = json!({"hardware": {"gpu": gpu, "count": 16}, "args": args});
    let sweep =
        json!({"model": "m", "server": server, "workload": {"input-len": 10, "output-len": 10}});
    scratch.write("sweep.yaml", sweep.to_string());
    scratch.run("plan sweep.yaml --json").exits(0).json()
}

/// What is expected of Llama 8B with these keys in its config.
fn expected(config: Value, args: Value) -> Value {
    let (scratch, mut whole) = (
        Scratch::new(),
        serde_json::from_str::<Value>(LLAMA_8B).unwrap(),
    );
    whole
        .as_object_mut()
        .unwrap()
        .extend(config.as_object().unwrap().clone());
    scratch.write("m/config.json", whole.to_string());
    plan(&scratch, "H100", args)["candidates"][0]["expected"].clone()
}

#[track_caller]
fn assert_near(found: &Value, wanted: f64) {
    assert!(
        (found.as_f64().unwrap() / wanted - 1.0).abs() < 0.01,
        "{found} is not {wanted}"
    );
}

#[test]
fn weights_follow_the_layout_and_the_quantisation() {
    // 6.98 billion parameters in the layers, and 0.525 each in the embedding and the head.
    let gib = |layer_bits: f64, tables: f64| (6.979e9 * layer_bits / 8.0 + tables * 1.051e9) / GIB;
    let quantized = |config: Value| json!({"quantization_config": config});
    for (config, args, wanted) in [
        (json!({}), json!({}), gib(16.0, 2.0)),
        (
            json!({"tie_word_embeddings": true}),
            json!({}),
            gib(16.0, 1.0),
        ),
        (json!({}), json!({"tp": 4}), gib(16.0, 2.0) / 4.0),
        (json!({}), json!({"pp": 4}), gib(4.0, 1.0)),
        (json!({}), json!({"quantization": "fp8"}), gib(8.0, 2.0)),
        (
            quantized(json!({"quant_method": "awq", "bits": 4, "group_size": 128})),
            json!({}),
            gib(4.16, 2.0),
        ),
        (
            quantized(json!({"quant_method": "fp8", "ignored_layers": ["re:.*self_attn"]})),
            json!({}),
            gib(9.54, 2.0),
        ),
        (
            json!({"model_type": "mixtral", "num_local_experts": 8}),
            json!({"tp": 2}),
            47.49e9 / GIB,
        ),
    ] {
        assert_near(&expected(config, args)["weights_gib"], wanted);
    }
}

#[test]
fn a_tokens_cache_follows_heads_latents_windows_and_states() {
    let with_cache = |mut args: Value| {
        args["kv-cache-memory-bytes"] = (8u64 << 30).into();
        args["max-model-len"] = 32_768.into();
        args
    };
    let latent = json!({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128});
    let hybrid = json!({"full_attention_interval": 4, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128});
    // Bytes for each token of a full-length request, on one GPU.
    for (config, args, bytes) in [
        (json!({}), json!({}), 131_072.0),
        (json!({}), json!({"kv-cache-dtype": "fp8"}), 65_536.0),
        (json!({}), json!({"tp": 8}), 16_384.0),
        (json!({}), json!({"tp": 16}), 16_384.0),
        (latent, json!({"tp": 4}), 32.0 * 1152.0),
        (
            json!({"sliding_window": 2048, "sliding_window_pattern": 2}),
            json!({"max-num-batched-tokens": 2048}),
            65_536.0 * 1.125,
        ),
        (hybrid, json!({}), 32_768.0 + 48.0 * 1_097_728.0 / 32_768.0),
    ] {
        assert_near(
            &expected(config, with_cache(args))["kv_tokens"],
            8.0 * GIB / bytes,
        );
    }
}

#[test]
fn an_index_corrects_the_count_unless_it_states_the_size_before_quantisation() {
    let scratch = Scratch::new();
    let weights = |config: &str, total: f64| {
        scratch.write("m/config.json", config);
        scratch.write(
            "m/model.safetensors.index.json",
            json!({"metadata": {"total_size": total as u64}}).to_string(),
        );
        plan(&scratch, "H100", json!({}))["candidates"][0]["expected"]["weights_gib"].clone()
    };
    let quantized = |method: &str| {
        LLAMA_8B.replacen(
            '{',
            &format!(r#"{{"quantization_config": {{"quant_method": "{method}"}},"#),
            1,
        )
    };
    assert_near(&weights(LLAMA_8B, 17e9), 17e9 / GIB);
    assert_near(&weights(LLAMA_8B, 6e9), 6e9 / GIB);
    assert_near(&weights(&quantized("fp8"), 16.06e9), 8.46);
    assert_near(&weights(&quantized("novel"), 4e9), 4e9 / GIB);
}

#[test]
fn what_cannot_be_sized_says_so_and_is_never_refused() {
    let scratch = Scratch::new();
    let absurd = LLAMA_70B.replace("80", "1e300");
    for (config, args, reason) in [
        (
            r#"{"model_type": "mamba"}"#,
            json!({}),
            "its config has no `hidden_size`",
        ),
        (&absurd, json!({}), "num_hidden_layers"),
        (
            LLAMA_70B,
            json!({"cpu-offload-gb": 90}),
            "what `cpu-offload-gb` does",
        ),
        (
            LLAMA_70B,
            json!({"quantization": "modelopt_fp4"}),
            "does not describe its quantisation",
        ),
    ] {
        scratch.write("m/config.json", config);
        let plan = plan(&scratch, "H100", args);
        assert!(plan["warnings"].to_string().contains(reason), "{plan}");
        let candidate = &plan["candidates"][0];
        assert!(candidate["invalid"].is_null() && candidate["expected"]["fits"].is_null());
    }
    // vLLM gives a LongRoPE model its short context unasked.
    scratch.write(
        "m/config.json",
        LLAMA_70B.replacen(
            '{',
            r#"{"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096,"#,
            1,
        ),
    );
    assert_eq!(
        plan(&scratch, "H100", json!({"tp": 2}))["candidates"][0]["expected"]["doubtful"],
        false
    );
    // A family that we do not know may have a smaller cache than it seems to.
    scratch.write("m/config.json", LLAMA_70B.replace("llama", "novel"));
    let candidate = &plan(&scratch, "H100", json!({"tp": 2}))["candidates"][0];
    assert!(candidate["invalid"].is_null() && candidate["expected"]["doubtful"] == true);
}

#[test]
fn what_cannot_fit_costs_no_start_in_a_listed_sweep() {
    let scratch = Scratch::wrapped(&format!("echo \"$@\" >> starts\n{SERVE}"));
    scratch.write("m/config.json", LLAMA_70B);
    let sets = "--set 'server.hardware={gpu: H100, count: 4}' --set 'search.rates=[50]' --set slo.p90-e2el=5s";
    scratch
        .sweep(&format!("{sets} --set 'sweep={{tp: [1, 2, 4]}}'"))
        .exits(0);
    assert_eq!(
        scratch.column("out", "status"),
        ["ok", "invalid", "invalid"]
    );
    let notes = scratch.column("out", "note");
    assert!(
        notes[1].contains("needs more GPUs or quantisation")
            && notes[2].contains("lower max-model-len"),
        "{notes:?}"
    );
    assert!(
        scratch
            .read("starts")
            .lines()
            .all(|line| line.contains("--tensor-parallel-size 4"))
    );
    scratch
        .run(&format!("doctor sweep.yaml {sets}"))
        .exits(1)
        .says("0 of 2 candidates are valid");
}

#[test]
#[ignore = "needs public data"]
fn public_data_the_logs_of_real_starts_are_predicted() {
    let (scratch, data) = (
        Scratch::new(),
        std::env::var("SERVETUNE_TEST_DATA").unwrap(),
    );
    let mut errors = [
        ("weights_gib", 0.02, Vec::new()),
        ("kv_tokens", 0.05, Vec::new()),
    ];
    for row in scratch.table(&format!("{data}/kv_from_logs.csv")) {
        scratch.write(
            "m/config.json",
            scratch.read(format!("{data}/{}", row["config_file"])),
        );
        let columns = "tp pp dtype quantization kv_cache_dtype gpu_memory_utilization max_model_len max_num_batched_tokens max_num_seqs";
        let given = columns.split(' ').filter(|column| !row[*column].is_empty());
        let gpu = if row["gpu"].is_empty() {
            "H100"
        } else {
            &row["gpu"]
        };
        let plan = plan(
            &scratch,
            gpu,
            given.map(|column| (column, row[column].clone())).collect(),
        );
        let expected = &plan["candidates"][0]["expected"];
        assert!(
            expected["fits"] == true || row["notes"].contains("the start failed"),
            "{row:?}"
        );
        for (column, _, errors) in &mut errors {
            errors.extend(
                row[*column]
                    .parse::<f64>()
                    .map(|logged| (expected[*column].as_f64().unwrap() / logged - 1.0).abs()),
            );
        }
    }
    for (column, most, errors) in errors {
        let (typical, worst) = (
            median(errors.clone()).unwrap(),
            errors.iter().copied().fold(0.0, f64::max),
        );
        println!(
            "{column}: {} logs, median error {typical:.4}, worst {worst:.3}",
            errors.len()
        );
        assert!(typical <= most);
    }
}
