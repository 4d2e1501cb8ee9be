//! What `src/engine/sglang` believes, against the official wheel.

use serde_json::{Value, json};
use servetune::domain::Candidate;
use servetune::engine::sglang::{SERIES, Sglang};
use servetune::engine::{Engine, Takes, log};

use crate::support::{Scratch, sglang};

/// Our flags, and the settings that SGLang's parser has to make of them.
const TRANSLATIONS: &str = r#"
--max-num-seqs 8 --max-num-batched-tokens 2k --max-model-len 4K | max_running_requests=8 chunked_prefill_size=2000 context_length=4096
--tensor-parallel-size 4 --pipeline-parallel-size 2 --data-parallel-size 2 | tp_size=4 pp_size=2 dp_size=2
--tp 2 --dp 4 --enable-expert-parallel --max-num-seqs 8 | tp_size=8 attn_dp_size=4 ep_size=8 max_running_requests=32
--no-enable-prefix-caching --no-async-scheduling --enforce-eager | disable_radix_cache=True disable_overlap_schedule=True disable_decode_cuda_graph=True
--no-enable-chunked-prefill --max-num-batched-tokens 4096 | chunked_prefill_size=-1 max_prefill_tokens=4096
--chunked-prefill-size -1 --disable-radix-cache | chunked_prefill_size=-1 disable_radix_cache=True
--kv-cache-dtype fp8 --quantization fp8 --enable-mixed-chunk --mem-fraction-static 0.9 | kv_cache_dtype=fp8_e4m3 quantization=fp8 enable_mixed_chunk=True mem_fraction_static=0.9
--speculative-config '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3}' | speculative_algorithm=EAGLE3 speculative_draft_model_path=d speculative_num_draft_tokens=4
--schedule-policy lpm --stream-interval 4 --api-server-count 2 --tokenizer t | schedule_policy=lpm stream_interval=4 tokenizer_worker_num=2 tokenizer_path=t
--json-model-override-args '{"a": [1, "no"]}' --revision 0123 --cuda-graph-bs-decode 1 2 | revision=0123
"#;

#[test]
#[ignore = "needs real SGLang"]
fn its_parser_reads_our_commands_and_files_and_has_the_flags_that_we_know() {
    let (scratch, mut commands) = (sglang::scratch(), Vec::new());
    let cases = TRANSLATIONS.trim().lines();
    let cases: Vec<_> = cases.map(|it| it.split_once(" | ").unwrap()).collect();
    for (place, (args, _)) in cases.iter().enumerate() {
        let file = json!({"model": "m", "server": {"engine": "sglang", "args": args}, "workload": {"input-len": 9, "output-len": 9}});
        let sweep =
            servetune::config::parse(&file.to_string(), "case", "case", &scratch.path(""), &[]);
        let (flags, best) = (&sweep.unwrap().candidates[0].flags, format!("{place}.yaml"));
        let written = Sglang.config_file("m", flags, &str::to_owned);
        scratch.write(&best, written.unwrap());
        commands.extend([
            [vec!["--model-path=m".to_owned()], Sglang.words(flags)].concat(),
            vec!["--config".to_owned(), best],
        ]);
    }
    scratch.write("commands.json", json!(commands).to_string());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sglang/parse.py");
    let ended = scratch.launch("sglang-python", &[script, "commands.json"]);
    let ended = ended.wait().exits(0);
    let parsed: Value = serde_json::from_str(ended.stdout.lines().last().unwrap()).unwrap();
    for ((args, expected), both) in cases
        .iter()
        .zip(parsed["settings"].as_array().unwrap().chunks(2))
    {
        assert!(both[0].is_object(), "{args}: {}", ended.stderr);
        for (name, value) in both[0].as_object().unwrap() {
            assert_eq!(both[1][name], *value, "{name} of {args}");
        }
        for (name, value) in expected.split(' ').filter_map(|it| it.split_once('=')) {
            assert_eq!(both[0][name], value, "{name} of {args}");
        }
    }
    let actions = parsed["actions"].as_array().unwrap();
    assert!(actions.len() > 300);
    let is_unknown = |action: &&Value| {
        let name = action["names"][0].as_str().unwrap();
        let expected: &[Takes] = match &action["nargs"] {
            count if count == 0 => &[Takes::Bare, Takes::Switch],
            count if count == "+" || count == "*" => &[Takes::List],
            _ => &[Takes::Value, Takes::Json, Takes::Repeated],
        };
        let setting = Sglang.setting_name(name);
        // It keeps some flags of earlier releases, only to say what has replaced them.
        let takes = Sglang.takes(&setting);
        name != "-h" && !takes.map_or(Sglang.is_known(&setting), |it| expected.contains(&it))
    };
    let unknown: Vec<_> = actions.iter().filter(is_unknown).collect();
    assert!(unknown.is_empty(), "{unknown:?}");
}

#[test]
#[ignore = "needs real SGLang"]
fn each_route_metric_variable_and_log_phrase_is_in_the_source() {
    let line = format!(
        "find {}/venv/lib/*/site-packages/sglang/srt -name '*.py' -exec cat {{}} +",
        sglang::installation()
    );
    let source = Scratch::new().launch("bash", &["-c", &line]).wait().stdout;
    // Python joins neighbouring strings.
    let joints = regex::Regex::new(r#""\s+f?""#).unwrap();
    let source = joints.replace_all(&source, "").to_lowercase();
    let it = Sglang.contract();
    let routes = [it.health, it.info, it.metrics, it.tokenize, it.reset_cache];
    let routes = routes.into_iter().chain(it.ready).chain(it.profile);
    let routes = routes.map(|route| format!("\"{}\"", route.split('?').next().unwrap()));
    let variables = Sglang.measuring_variables(&Candidate::default(), "");
    let variables = (variables.into_iter().map(|(name, _)| name))
        .chain(it.unset_variables.iter().copied())
        .filter(|name| name.starts_with("SGLANG_"));
    // These come from Python's libraries, the GPU's, and the system.
    let of_others = [
        &log::OUT_OF_MEMORY[..],
        &log::GATED,
        &log::NO_MODEL,
        &[log::UNKNOWN_FLAG, log::BAD_VALUE, "Address already in use"],
    ]
    .concat();
    let phrases = Sglang.phrases().all();
    let phrases = phrases.into_iter().filter(|it| !of_others.contains(it));
    let missing: Vec<String> = routes
        .chain(SERIES.map(|name| format!("\"sglang:{name}\"")))
        .chain(variables.chain(phrases).map(str::to_owned))
        .filter(|text| !source.contains(&text.to_lowercase()))
        .collect();
    assert!(missing.is_empty(), "{missing:?}");
}
