//! What `src/engine/vllm` believes, against the official wheel.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use servetune::domain::ServerCounts;
use servetune::engine::vllm::names::{self};
use servetune::engine::vllm::{command_line, log};

use crate::support::{Scratch, paced, vllm};
use servetune::engine::Engine;
use servetune::engine::Takes;
use servetune::engine::vllm::Vllm;

/// The parser's actions, and its settings for each command.
pub fn parse(scratch: &Scratch, commands: &[Vec<String>]) -> Value {
    scratch.write("commands.json", json!(commands).to_string());
    let line = format!(
        "PYTHONPATH='{}/tests/paced-vllm' PYTHONPYCACHEPREFIX=$PACED_VENV/bytecode $PACED_VENV/bin/python -m paced_gpu.parse commands.json",
        env!("CARGO_MANIFEST_DIR")
    );
    let ended = scratch.launch("bash", &["-c", &line]).wait().exits(0);
    serde_json::from_str(ended.stdout.lines().last().unwrap()).unwrap()
}

/// Each line is one setting, in ways to type it. Several may be drawn, except of a JSON flag.
const SPELLINGS: &str = r#"
--max-num-seqs 64 | --max_num_seqs=8 | --max-num-seq 3
-tp 2 | --tensor-parallel 4 | -tp=8
--max-model-len 8k | --max-model-len 4K | --max-model-len auto | --max-model-len=-1
--gpu-memory-utilization 0.85 | --device-memory-utilization 1 | --gpu-mem=0.5
--enable-prefix-caching | --no-enable-prefix-caching | --disable-prefix-caching
--disable-sliding-window | --enable-sliding-window | --no-disable-sliding-window
--enforce-eager | --no-enforce-eager | --enforce-e
--disable-log-stats
-O3 | -O 1 | -O=2 | --optimization-level 0
--seed 0 | --seed 007 | --seed -5
--revision 1e5 | --revision 0123 | --revision 1_000 | --revision 1.10 | --revision no | --revision 2026-01-02 | --revision 12:30 | --revision true
--chat-template '{% if a %}: #b{% endif %}' | --chat-template ' é "x" ' | --chat-template=--a=b | --chat-template '~' | --chat-template null
--mamba-cache-dtype auto | --kv-cache-dtype fp8 | -q fp8
--watermark 0.00001 | --watermark 1e-3 | --watermark 0
--cudagraph-capture-sizes 1 2 16 | --cudagraph-capture-sizes 8
--served-model-name a 1.0 off | --served-model-name 'my model'
--middleware a.b | --middleware c.d | --middleware=e.f
--allowed-origins '["*"]' | --allowed-origins '["a", "b"]' | --allowed-origins []
--lora-modules a=/b c=/d | --lora-modules '{"name": "a", "path": "/b"}'
--hf-overrides '{"a": {"b": [1, 2.5, null, "no"]}}' | --hf-overrides.a.b '[1, 2]' --hf-overrides.c false | --hf-overrides.n 8k --hf-overrides.s '"5"'
-sc '{"method":"ngram","num_speculative_tokens":3}' | --speculative-config.method ngram --speculative-config.num_speculative_tokens=2
-cc.custom_ops+ +rms_norm -cc.custom_ops+ -silu_and_mul | -cc.custom_ops+=-a,+b | -cc.cudagraph_capture_sizes [1,2] | -cc '{"mode": 0}'
--limit-mm-per-prompt.image 2 | --limit-mm-per-prompt '{"image": 0}' | --limit-mm-per-prompt.video.count=1
"#;

fn drawn_command(random: &mut ChaCha8Rng) -> Vec<String> {
    let mut chosen: Vec<&str> = Vec::new();
    for line in SPELLINGS.trim().lines() {
        let spellings: Vec<&str> = line.split(" | ").collect();
        let most = if line.contains("{\"") { 1 } else { 3 };
        if random.random_bool(0.3) {
            let count = random.random_range(1..=most);
            chosen.extend(spellings.sample(random, count));
        }
    }
    chosen.shuffle(random);
    shlex::split(&chosen.join(" ")).unwrap()
}

#[test]
#[ignore = "needs paced vLLM"]
fn the_typed_command_the_measured_one_and_best_yaml_parse_alike() {
    let (scratch, mut random) = (paced::scratch(), ChaCha8Rng::seed_from_u64(12));
    let mut commands = Vec::new();
    for case in 0..300 {
        let typed = [
            vec!["m".to_owned()],
            drawn_command(&mut random),
            vec!["--max-logprobs=5".to_owned()],
        ]
        .concat();
        let args = match case % 2 {
            0 => json!(typed),
            _ => json!(shlex::try_join(typed.iter().map(String::as_str)).unwrap()),
        };
        let file = json!({"server": {"args": args}, "workload": {"input-len": 9, "output-len": 9}});
        let sweep =
            servetune::config::parse(&file.to_string(), "drawn", "drawn", &scratch.path(""), &[])
                .unwrap();
        let (flags, best) = (&sweep.candidates[0].flags, format!("{case}.yaml"));
        scratch.write(
            &best,
            command_line::config_file("m", flags, str::to_owned).unwrap(),
        );
        commands.extend([
            typed,
            [vec!["m".to_owned()], command_line::words(flags)].concat(),
            vec!["--config".to_owned(), best],
        ]);
    }
    let parsed = parse(&scratch, &commands);
    let mut differences = Vec::new();
    for (commands, settings) in commands
        .chunks(3)
        .zip(parsed["settings"].as_array().unwrap().chunks(3))
    {
        for (name, value) in settings[0]
            .as_object()
            .unwrap_or_else(|| panic!("refused: {commands:?}"))
        {
            if settings[1][name] != *value || settings[2][name] != *value {
                differences.push(format!(
                    "{name}: {value}, {}, {} in {commands:?}",
                    settings[1][name], settings[2][name]
                ));
                break;
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));

    for action in parsed["actions"].as_array().unwrap() {
        let spellings: Vec<&str> = action["names"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(Value::as_str)
            .filter(|name| *name != "-h")
            .collect();
        let setting = names::setting_name(spellings[0]);
        let expected: &[Takes] = match (action["action"].as_str().unwrap(), &action["nargs"]) {
            ("EnableDisableAction", _) => &[Takes::Switch],
            ("_AppendAction", _) => &[Takes::Repeated],
            (_, count) if count == 0 => &[Takes::Bare],
            (_, count) if count == "+" => &[Takes::List],
            _ => &[Takes::Value, Takes::Json],
        };
        assert!(
            names::takes(&setting).is_some_and(|takes| expected.contains(&takes)),
            "{action}"
        );
        // vLLM 0.10 has this one as a flag of its own.
        let mut others = spellings
            .iter()
            .filter(|name| **name != "--disable-log-requests");
        assert!(
            others.all(|name| names::setting_name(name) == setting),
            "{action}"
        );
    }
}

#[test]
#[ignore = "needs paced vLLM"]
fn each_log_phrase_is_in_the_source() {
    const OF_OTHERS: [&str; 14] = [
        // The GPU's libraries and the system.
        "CUDA out of memory",
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "HIP out of memory",
        "HIP error: out of memory",
        "RESOURCE_EXHAUSTED",
        "Address already in use",
        // argparse, pydantic and Hugging Face.
        "unrecognized arguments",
        "error: argument",
        "validation error",
        "gated repo",
        "GatedRepoError",
        "is not a local folder",
        // Earlier releases.
        "not enough GPU memory",
    ];
    let scratch = paced::scratch();
    let source = scratch
        .launch(
            "bash",
            &[
                "-c",
                "find $PACED_VENV/lib/*/site-packages/vllm -name '*.py' -exec cat {} +",
            ],
        )
        .wait()
        .stdout;
    // Python joins neighbouring strings.
    let source = regex::Regex::new(r#""\s+f?""#)
        .unwrap()
        .replace_all(&source, "")
        .to_lowercase();
    let mut missing = log::phrases();
    missing
        .retain(|phrase| !OF_OTHERS.contains(phrase) && !source.contains(&phrase.to_lowercase()));
    missing.extend(
        servetune::engine::vllm::KV_CACHE_DTYPES
            .split(' ')
            .filter(|dtype| !source.contains(&format!("{dtype}\","))),
    );
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
#[ignore = "needs paced vLLM"]
fn each_metric_and_default_is_as_believed() {
    let scratch = paced::scratch().set("VLLM_SERVER_DEV_MODE", 1);
    let (server, url) = vllm::serve_with(
        paced::PROGRAM,
        &scratch,
        &format!("{} --max-model-len 2048", paced::model()),
    );
    let get = |route: &str| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        runtime
            .block_on(async {
                client
                    .get(format!("{url}{route}"))
                    .send()
                    .await?
                    .text()
                    .await
            })
            .unwrap()
    };
    let before = Vllm.read_gauges(&get("/metrics"));
    scratch
        .run(&format!(
            "bench --base-url {url} --num-prompts 8 --random-input-len 200 --random-output-len 8"
        ))
        .exits(0);
    let (after, mut counts) = (Vllm.read_gauges(&get("/metrics")), ServerCounts::default());
    after.note_gains(&before, &mut counts);
    after.note_peaks(&mut counts);
    let counts = json!(counts);
    let absent = counts
        .as_object()
        .unwrap()
        .iter()
        .filter(|(_, value)| value.is_null());
    // Neither speculation nor a GPU is there to report these.
    assert_eq!(
        absent.map(|(name, _)| name).collect::<Vec<_>>(),
        ["acceptance_length", "mean_power_w"]
    );

    let config: Value = serde_json::from_str(&get(Vllm.contract().info)).unwrap();
    let info = Vllm.read_info(&config);
    assert_eq!(
        (info.max_seqs, info.max_tokens, info.unusual_graph),
        (Some(1024), Some(8192), None)
    );
    let config = &config["vllm_config"];
    assert_eq!(
        config["compilation_config"]["max_cudagraph_capture_size"],
        servetune::domain::largest_graph(1024, 0, None)
    );
    assert_eq!(config["parallel_config"]["tensor_parallel_size"], 1);
    assert!(
        config["cache_config"]["enable_prefix_caching"] == true
            && config["scheduler_config"]["enable_chunked_prefill"] == true
    );
    let log = server.end_with(nix::sys::signal::Signal::SIGTERM);
    assert!(
        after.kv_tokens.is_some() && after.kv_tokens == log::kv_tokens(&(log.stdout + &log.stderr))
    );
}

#[test]
#[ignore = "needs paced vLLM"]
fn the_parser_takes_every_move() {
    use servetune::engine::{Drafter, Knob};
    let drafters = [
        Drafter::OwnLayers,
        Drafter::Model("org/eagle3"),
        Drafter::Prompt,
    ];
    let numbers = [
        Knob::TensorParallel,
        Knob::PipelineParallel,
        Knob::DataParallel,
        Knob::DecodeContextParallel,
        Knob::KvOffload,
        Knob::ApiServers,
        Knob::StreamInterval,
        Knob::LargestGraph,
        Knob::PrefillGraph,
    ];
    let mut moves: Vec<(Knob, Value)> = numbers.map(|knob| (knob, json!(4))).into();
    moves.extend(drafters.map(|drafter| (Knob::Speculation, Vllm.speculation(drafter, 3))));
    moves.extend([
        (Knob::ExpertParallel, json!(true)),
        (Knob::KvType, json!("fp8")),
        (Knob::Quantization, json!(Vllm.fp8_weights(Some("0.35.0")))),
    ]);
    let command = |(knob, value): &(Knob, Value)| {
        [
            vec!["m".to_owned()],
            Vllm.words(&[(knob.to_string(), value.clone())].into()),
        ]
        .concat()
    };
    let parsed = parse(
        &paced::scratch(),
        &moves.iter().map(command).collect::<Vec<_>>(),
    );
    for ((knob, value), settings) in moves.iter().zip(parsed["settings"].as_array().unwrap()) {
        let name = servetune::engine::head(knob.key()).replace('-', "_");
        let (read, asked) = (
            settings[name].to_string(),
            servetune::domain::text::word(value.get("num_speculative_tokens").unwrap_or(value)),
        );
        assert!(read.to_lowercase().contains(&asked), "{knob}: {settings}");
    }
}
