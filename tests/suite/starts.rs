//! Starts that fail or take long, and what is learnt from those that do not.

use serde_json::json;

use crate::support::stand_in::{Reply, StandIn};
use crate::support::{BINARY, ONE, QUICK, SERVE, Scratch};
use servetune::engine::Engine;
use servetune::engine::vllm::Vllm;

const WEIGHTS: &str = "echo 'INFO Starting to load model m...'; echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1";

#[test]
fn the_sweep_stops_when_every_candidate_would_fail_alike() {
    let scratch =
        Scratch::wrapped("echo 'OSError: You are trying to access a gated repo.'; exit 1");
    scratch
        .sweep("--set 'sweep.max-num-seqs=[1, 2, 3]'")
        .exits(1)
        .says("every candidate would fail alike")
        .says("set HF_TOKEN");
    assert_eq!(
        scratch.column("out", "status"),
        ["skipped", "skipped", "failed"]
    );

    let unknown = Scratch::wrapped("echo >> starts; echo 'ImportError: libcuda.so.1'; exit 1");
    unknown
        .sweep("--set 'sweep.max-num-seqs=[1, 2, 4, 8, 16]'")
        .exits(1)
        .says("would fail alike");
    assert_eq!(unknown.read("starts").len(), 2);
}

#[test]
fn a_cause_that_depends_on_a_swept_value_does_not_end_the_sweep() {
    let scratch = Scratch::case("token-floor");
    scratch
        .sweep("")
        .exits(0)
        .says("--max-num-batched-tokens 4096");
    assert_eq!(
        scratch.column("out", "status"),
        ["ok", "invalid", "invalid", "invalid"]
    );

    let drafts = Scratch::wrapped(&format!(
        "case \"$*\" in *closed*) echo 'OSError: a gated repo'; exit 1;; esac\n{SERVE}"
    ));
    drafts
        .sweep(&format!(
            "{ONE} --set 'sweep={{speculative-config: [{{model: closed}}, {{method: ngram}}]}}'"
        ))
        .exits(0);
}

#[test]
fn a_port_that_torch_lost_is_tried_again() {
    let scratch = Scratch::case("port-lower-case");
    scratch
        .sweep("")
        .exits(0)
        .says("another port will be tried");
}

#[test]
fn the_note_quotes_the_first_worker_to_fail() {
    let scratch = Scratch::wrapped(
        "cat <<END\n\
        (Worker_TP1 pid=12) ERROR 12-25 10:00:00 [multiproc_executor.py:1] WorkerProc failed to start.\n\
        (Worker_TP1 pid=12) ERROR 12-25 10:00:00 [multiproc_executor.py:1] ValueError: the block size is odd\n\
        (Worker_TP0 pid=11) ERROR 12-25 10:00:01 [multiproc_executor.py:1] RuntimeError: NCCL error: remote process exited\n\
        (EngineCore pid=10) Exception: WorkerProc initialization failed due to an exception in a background process.\n\
        (APIServer pid=9) RuntimeError: Engine core initialization failed. See root cause above.\nEND\nexit 1",
    );
    scratch.sweep(ONE).exits(1);
    assert!(scratch.column("out", "note")[0].contains("ValueError: the block size is odd"));
}

#[test]
fn weights_that_do_not_fit_cost_one_start_and_spare_larger_layouts() {
    let scratch = Scratch::wrapped(&format!(
        "case \"$*\" in *'parallel-size 1'*) echo >> tried; {WEIGHTS};; esac\n{SERVE}"
    ));
    scratch
        .sweep("--set 'search.rates=[20]' --set server.args.gpu-memory-utilization=auto --set 'sweep.tensor-parallel-size=[1, 2]'")
        .exits(0)
        .says("--tensor-parallel-size 2");
    assert_eq!(scratch.read("tried").len(), 1);
    let notes = scratch.column("out", "note");
    assert!(
        notes[2..]
            .iter()
            .all(|note| note.contains("more GPUs or quantisation")),
        "{notes:?}"
    );
}

#[test]
fn memory_that_runs_out_after_the_weights_is_lowered() {
    let after = WEIGHTS.replace("...'", "...'; echo 'INFO Model loading took 15 GiB'");
    let scratch = Scratch::wrapped(&format!(
        "case \"$*\" in *'utilization 1.0'*) {after};; esac\n{SERVE}"
    ));
    scratch
        .sweep(&format!(
            "{ONE} --set server.args.gpu-memory-utilization=auto"
        ))
        .exits(0)
        .says("--gpu-memory-utilization 0.98");
}

#[test]
fn auto_memory_begins_at_the_default_of_the_release() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep(&format!(
            "{ONE} --set server.args.gpu-memory-utilization=auto"
        ))
        .exits(0)
        .says("--gpu-memory-utilization 1.0");
    assert_eq!(Vllm.memory_steps(Some("0.19.1"))[0], 0.98);
}

#[test]
fn the_logged_kv_size_and_the_drafts_reach_the_model() {
    let scratch = Scratch::wrapped(
        "$SERVETUNE sim serve \"$@\" 2>&1 | sed -u 's/size: [0-9,]*/size: 123,456/'",
    );
    scratch.sweep("--set 'sweep={max-num-seqs: 4}' --set server.args.speculative-config.num_speculative_tokens=3").exits(0);
    let limits = &scratch.events("out", "seqs-4", "found")[0]["finding"]["fit"]["limits"];
    assert_eq!(
        (&limits["kv_tokens"], &limits["drafts"]),
        (&json!(123_456), &json!(3))
    );
}

#[test]
fn graph_sizes_are_the_servers_where_they_are_unusual() {
    let reported = |largest: u32| {
        let limits = json!({"max_num_seqs": 256, "max_num_batched_tokens": 2048});
        let config = json!({"scheduler_config": limits, "compilation_config": {"max_cudagraph_capture_size": largest}});
        Vllm.read_info(&json!({"vllm_config": config}))
            .unusual_graph
    };
    let candidate = servetune::domain::Candidate {
        flags: serde_json::from_value(json!({"max-num-seqs": 256, "max-num-batched-tokens": 1024}))
            .unwrap(),
        ..Default::default()
    };
    assert!(!candidate.is_all_graphed(reported(512)) && candidate.is_all_graphed(reported(2048)));
}

#[test]
fn a_download_that_advances_is_waited_for_and_one_that_stalls_is_not() {
    let fetch = "blobs=$HF_HOME/hub/models--m/blobs; mkdir -p $blobs\n\
        for _ in $(seq 12); do head -c 1000000 /dev/urandom >> $blobs/a.incomplete; sleep 0.5; done";
    let sets = format!("{ONE} --set server.startup-timeout=3s --set server.env.HF_HOME=cache");
    let scratch = Scratch::wrapped(&format!("{fetch}\n{SERVE}"));
    scratch.sweep(&sets).exits(0).says("downloading the model");
    let stalled = Scratch::wrapped(&format!("{}\nsleep 600", fetch.replace("seq 12", "seq 2")));
    stalled
        .sweep(&sets)
        .exits(1)
        .says("was not ready within 3 s");
}

#[test]
fn a_script_that_drops_our_flags_is_an_error() {
    let scratch = Scratch::wrapped(&format!("{SERVE} --max-num-seqs 32"));
    scratch
        .sweep("--set 'sweep.max-num-seqs=[64, 128]'")
        .exits(1)
        .says("max-num-seqs should be 128, but the server reports 32");
    assert_eq!(scratch.column("out", "rank"), ["", ""]);
    Scratch::wrapped(&format!("{SERVE} -dp 2"))
        .sweep(ONE)
        .exits(1)
        .says("data-parallel-size should be 1, but the server reports 2");
}

#[test]
fn limits_are_read_from_a_slow_server_info() {
    let server = StandIn::new(|request| {
        let limits = json!({"vllm_config": {"scheduler_config": {"max_num_seqs": 77, "max_num_batched_tokens": 999}}});
        request.path.starts_with("/server_info").then(|| Reply {
            status: 200,
            pieces: vec![(11_000, limits.to_string())],
            hang_up: false,
        })
    });
    let scratch = Scratch::with(&server.sweep("input-len: 20, output-len: 3"));
    scratch.sweep("").exits(0);
    assert_eq!(
        scratch.events("out", "default", "ready")[0]["info"]["max_seqs"],
        77
    );
}

#[test]
fn a_probe_whose_stream_never_ends_times_out() {
    let server = StandIn::new(|request| {
        let token = |_| (2, json!({"choices": [{"text": "a"}]}));
        request
            .generates()
            .then(|| Reply::events((0..100_000).map(token)))
    });
    let scratch = Scratch::with(&server.sweep("input-len: 20, output-len: 3"));
    scratch
        .sweep("--set search.stall-timeout=1s")
        .exits(1)
        .says("stream never ends");
}

#[test]
fn a_url_that_ends_in_another_version_is_the_base() {
    let server = StandIn::new(|_| None);
    let scratch = Scratch::with(&server.sweep("input-len: 20, output-len: 3"));
    scratch
        .sweep(&format!("--set server.url={}/paas/v4/", server.url))
        .exits(0);
    assert!(
        server
            .generations()
            .iter()
            .all(|request| request.path == "/paas/v4/completions")
    );
    assert!(
        server
            .requests()
            .iter()
            .any(|request| request.path == "/paas/v4/models")
    );
}

#[test]
fn a_folder_whose_name_is_not_utf8_is_refused_before_any_start() {
    let scratch = Scratch::wrapped(&format!("touch started\n{SERVE}"));
    let line = format!("'{BINARY}' run sweep.yaml --out $'out\\xff'");
    scratch
        .launch("bash", &["-c", &line])
        .wait()
        .exits(2)
        .says("not valid UTF-8");
    assert!(!scratch.path("started").exists());
}
