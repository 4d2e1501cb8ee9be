//! Servers that fail, hang, linger or are not ours.

use nix::sys::signal::Signal;

use crate::support::{BINARY, ONE, QUICK, SERVE, Scratch, signal, wait_until};

#[test]
fn a_failed_start_is_recorded_with_its_cause_and_the_sweep_goes_on() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep("--set 'sweep={gpu-memory-utilization: [0.1, 0.9]}' --set 'search.rates=[50]'")
        .exits(0)
        .says("1 candidate failed");
    assert_eq!(scratch.column("out", "status"), ["ok", "failed"]);
    assert!(scratch.column("out", "note")[1].contains("No available memory for the cache blocks"));
    assert_eq!(
        scratch
            .events("out", "gpu-memory-utilization-0.1", "starting")
            .len(),
        1
    );
}

#[test]
fn no_descendant_is_alive_at_the_next_start_and_a_namesake_is_untouched() {
    let scratch = Scratch::wrapped(
        "[ -e worker ] && kill -0 $(cat worker) && touch overlapped\n\
         (trap '' TERM; setsid sleep 600 & echo $! > worker)\nexec $SERVETUNE sim serve \"$@\"",
    );
    let elsewhere = Scratch::new();
    let mut namesake = elsewhere.launch("bash", &["-c", "exec -a 'vllm serve m' sleep 600"]);
    scratch.sweep("--set 'search.rates=[20]'").exits(0);
    scratch.assert_clean();
    assert!(!scratch.path("overlapped").exists() && namesake.is_alive());
}

#[test]
fn another_server_on_the_port_gets_no_load() {
    // The first start hands its port to the test, which listens there in the server's place.
    let scratch = Scratch::wrapped(
        "if [ ! -e port ]; then echo ${@: -1} > new; mv new port; exec sleep 600; \
         fi\nexec $SERVETUNE sim serve \"$@\"",
    );
    let run = scratch.start(&format!("run sweep.yaml --out out {ONE}"));
    wait_until("the port", || scratch.path("port").exists());
    let listener =
        std::net::TcpListener::bind(format!("127.0.0.1:{}", scratch.read("port").trim())).unwrap();
    let other = crate::support::stand_in::StandIn::on(listener, None, |_| None);
    run.wait().exits(0).says("another server answers on port");
    assert!(other.generations().is_empty() && !other.requests().is_empty());
}

#[test]
fn memory_steps_down_until_it_survives_full_load() {
    let scratch = Scratch::with(QUICK);
    let ended = scratch.sweep(&format!(
        "{ONE} --set 'server.args={{gpu-memory-utilization: auto, sim-oom-above: \
         0.965, max-num-seqs: 16}}'"
    ));
    ended
        .exits(0)
        .says("CUDA out of memory")
        .says("--gpu-memory-utilization 0.96 ");
    let tried: Vec<f64> = scratch
        .events("out", "default", "starting")
        .iter()
        .filter_map(|entry| entry["memory_utilization"].as_f64())
        .collect();
    assert_eq!(tried, [1.0, 0.98, 0.97, 0.96]);
}

#[test]
fn a_crash_or_hang_costs_one_restart_and_a_second_fails_the_candidate() {
    for (fault, cause) in [
        ("sim-crash-after", "the server crashed"),
        ("sim-hang-after", "the server hung"),
    ] {
        let sets = format!("{ONE} --set search.stall-timeout=1s --set server.args.{fault}=80");
        let (once, always) = (Scratch::with(QUICK), Scratch::with(QUICK));
        once.sweep(&format!("{sets} --set server.args.sim-fault-once=happened"))
            .exits(0)
            .says(cause);
        always
            .sweep(&format!("{sets} --set server.args.{fault}=12"))
            .exits(1)
            .says(cause);
        for (scratch, status) in [(once, "ok"), (always, "failed")] {
            assert_eq!(
                (
                    scratch.column("out", "status"),
                    scratch.events("out", "default", "starting").len()
                ),
                (vec![status.to_owned()], 2)
            );
            scratch.assert_clean();
        }
    }
}

#[test]
fn a_kv_cache_that_differs_between_starts_is_reported() {
    let scratch = Scratch::wrapped(
        "[ -e warm ] && blocks=1000 || blocks=950; touch warm\nexec $SERVETUNE sim \
         serve \"$@\" --num-gpu-blocks-override $blocks --max-model-len 512",
    );
    scratch
        .sweep(&format!("{ONE} --set search.confirm=full-node"))
        .exits(0)
        .says("60800 tokens at one start of default and 64000 at the next");
}

#[test]
fn signals_stop_cleanly_and_sigkill_leaves_no_orphan() {
    for how in [
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGKILL,
    ] {
        let scratch = Scratch::wrapped("setsid sleep 600 &\nexec $SERVETUNE sim serve \"$@\"");
        // The tests may themselves be running under nohup.
        let mut run = scratch.launch(
            "env",
            &[
                "--default-signal=HUP",
                BINARY,
                "run",
                "sweep.yaml",
                "--out",
                "out",
            ],
        );
        run.wait_for("one request at a time");
        assert!(scratch.process("sleep 600").is_some());
        let ended = run.end_with(how);
        if how != Signal::SIGKILL {
            ended.exits(128 + how as i32).says("servetune resume out");
            assert_eq!(scratch.column("out", "status"), ["unfinished", "skipped"]);
            scratch.assert_clean();
        }
        scratch.assert_clean_soon();
    }
}

#[test]
fn gpus_are_locked_against_a_second_servetune() {
    let scratch = Scratch::wrapped("echo $CUDA_VISIBLE_DEVICES > devices; exec sleep 600");
    let sets = format!("{ONE} --set 'server.gpus=[0]' --set server.wait-for-gpus=1s");
    let first = scratch.start(&format!("run sweep.yaml --out first {sets}"));
    wait_until("the first server", || {
        std::fs::read_to_string(scratch.path("devices")).is_ok_and(|devices| devices == "0\n")
    });
    scratch
        .sweep(&sets)
        .exits(1)
        .says("GPU 0 is in use by another servetune");
    first.end_with(Signal::SIGTERM).exits(143);
}

#[test]
fn a_pruned_candidate_is_measured_again_when_the_leader_fails() {
    let scratch = Scratch::wrapped(
        "case \"$*\" in *'seqs 4'*) [ -e once ] && exit 1; touch once;; esac\nexec \
         $SERVETUNE sim serve \"$@\"",
    );
    scratch
        .sweep("--set search.strategy=guided --set search.reuse-server=false --set search.confirm=full-node")
        .exits(0)
        .says("seqs-1: pruned")
        .says("vllm serve m --max-num-seqs 1");
    assert_eq!(scratch.column("out", "status"), ["ok", "failed"]);
}

#[test]
fn a_stop_command_that_hangs_does_not_keep_the_server_alive() {
    let scratch =
        Scratch::wrapped("(trap '' TERM; exec sleep 601) &\nexec $SERVETUNE sim serve \"$@\"");
    scratch.script("stop", "until [ -e released ]; do sleep 0.1; done");
    let mut run = scratch.start("run sweep.yaml --out out --set server.stop-command=./stop");
    run.wait_for("one request at a time");
    run.end_with(Signal::SIGKILL);
    wait_until("the worker to be killed", || {
        scratch.process("sleep 601").is_none()
    });
    assert!(scratch.process("/stop").is_some());
    scratch.write("released", "");
    scratch.assert_clean_soon();
}

#[test]
fn a_signal_to_every_process_at_once_leaves_the_server_its_grace() {
    let scratch = Scratch::wrapped(
        "trap 'trap \"\" TERM; sleep 1; touch tidied; exit' TERM\n$SERVETUNE sim serve \"$@\" & wait",
    );
    let mut run = scratch.start("run sweep.yaml --out out");
    run.wait_for("one request at a time");
    for (pid, _) in scratch.processes() {
        signal(pid, Signal::SIGTERM);
    }
    run.wait().exits(143).omits("crashed");
    assert!(scratch.path("tidied").exists());
    scratch.assert_clean();
}

#[test]
fn a_stopped_supervisor_does_not_hold_up_the_time_limit() {
    let scratch = Scratch::wrapped(&format!("kill -STOP $PPID\n{SERVE} --sim-start-time 600"));
    scratch
        .sweep("--set search.time-limit=3s")
        .says("time limit");
    scratch.assert_clean();
}

#[test]
fn a_signal_is_obeyed_while_a_large_sweep_is_planned() {
    let list = |step: usize| {
        (1..=100)
            .map(|place| place * step + 400 * (step - 1))
            .collect::<Vec<_>>()
    };
    let scratch = Scratch::with(&QUICK.replace(
        "max-num-seqs: [1, 4]",
        &format!(
            "max-num-seqs: {:?}, max-num-batched-tokens: {:?}",
            list(1),
            list(2)
        ),
    ));
    let mut run = scratch.start(
        "run sweep.yaml --out out --set search.strategy=guided --set search.reuse-server=false",
    );
    wait_until("the first candidate to be done", || {
        scratch.path("out/journals.json").exists()
    });
    signal(run.pid(), Signal::SIGTERM);
    run.wait_for("stopping");
    // A coordinator that was deaf until its plan was ready would have begun a second candidate.
    let ended = run.wait().exits(143);
    assert_eq!(ended.starts(), 1);
}
