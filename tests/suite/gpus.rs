//! The GPU pool and monitor, through a stand-in for NVIDIA's library.

use nix::sys::signal::Signal;

use crate::support::{QUICK, SERVE, Scratch, number};

const ONE_RATE: &str = "--set 'search.rates=[20]' --set slo.p90-e2el=5s";
const TWO_GPUS: &str = "--set 'sweep={tensor-parallel-size: 2}'";

/// A machine of H100s, whose server is a shell script.
fn machine(gpus: usize, server: &str) -> Scratch {
    let scratch = Scratch::with(&QUICK.replace("simulate: h100-8b", "command: ./serve"));
    scratch.write("nvml/nvml.c", include_str!("support/nvml.c"));
    scratch
        .launch(
            "cc",
            &[
                "-shared",
                "-fPIC",
                "-o",
                "nvml/libnvidia-ml.so.1",
                "nvml/nvml.c",
            ],
        )
        .wait()
        .exits(0);
    scratch.write("nvml/count", gpus.to_string());
    scratch.write("nvml/model", "100");
    scratch.script(
        "serve",
        &format!("echo $CUDA_VISIBLE_DEVICES >> given\n{server}"),
    );
    let dir = scratch.path("nvml").display().to_string();
    scratch.set("LD_LIBRARY_PATH", &dir).set("GPUS", &dir)
}

#[test]
fn gpus_that_others_use_are_passed_over() {
    let scratch = machine(3, SERVE);
    scratch.write("nvml/0.pid", "4242");
    scratch.write("nvml/1.mib", "20000");
    scratch.sweep(ONE_RATE).exits(0);
    let given = scratch.read("given");
    assert!(
        given.lines().count() >= 2 && given.lines().all(|gpus| gpus == "2"),
        "{given}"
    );
}

#[test]
fn a_gpu_that_a_candidate_needs_is_waited_for() {
    let scratch = machine(2, SERVE);
    scratch.write("nvml/1.pid", "4242");
    let mut run = scratch.start(&format!("run sweep.yaml --out out {ONE_RATE} {TWO_GPUS}"));
    run.wait_for("GPU 1 is in use by process 4242");
    assert!(!scratch.path("given").exists());
    scratch.write("nvml/1.pid", "0");
    run.wait().exits(0);
    assert_eq!(scratch.read("given").lines().next(), Some("0,1"));
}

#[test]
fn memory_must_return_before_the_next_start() {
    let scratch = machine(
        1,
        &format!("[ -s nvml/0.mib ] && touch too-early\necho 70000 > nvml/0.mib\n{SERVE}"),
    );
    let mut run = scratch.start(&format!("run sweep.yaml --out out {ONE_RATE}"));
    // The driver is slow: the memory is still held a while after each server has gone.
    while run.is_alive() {
        let held = std::fs::metadata(scratch.path("nvml/0.mib")).is_ok_and(|file| file.len() > 0);
        let released = held && scratch.process("serve m").is_none();
        std::thread::sleep(std::time::Duration::from_millis(if released {
            1500
        } else {
            50
        }));
        if released {
            scratch.write("nvml/0.mib", "");
        }
    }
    run.wait().exits(0);
    assert_eq!(scratch.column("out", "peak_memory_mib"), ["70000", "70000"]);
    assert!(!scratch.path("too-early").exists());
}

#[test]
fn the_model_driver_power_and_throttling_are_recorded() {
    let scratch = machine(2, SERVE);
    scratch.write("nvml/1.throttle", 0x40.to_string()); // the hardware's thermal slowdown
    scratch
        .sweep(&format!("{ONE_RATE} {TWO_GPUS}"))
        .exits(0)
        .says("throttled");
    let row = &scratch.table("out/results.csv")[0];
    assert_eq!(row["gpu_model"], "NVIDIA H100");
    assert_eq!(
        ["mean_power_w", "peak_power_w", "throttled_pct"].map(|name| number(row, name)),
        [600.0, 600.0, 100.0]
    );
    assert!(scratch.read("out/result.json").contains("580.1.2"));
}

#[test]
fn resuming_on_other_or_fewer_gpus_is_refused_and_loses_nothing() {
    let scratch = machine(2, SERVE);
    let mut run = scratch.start(&format!(
        "run sweep.yaml --out out {TWO_GPUS} --set sweep.max-num-seqs=4"
    ));
    run.wait_for("one request at a time");
    run.end_with(Signal::SIGTERM).exits(143);
    scratch.write("nvml/model", "200");
    scratch.run("resume out").exits(2).says("NVIDIA H200");
    scratch.write("nvml/model", "100");
    scratch.write("nvml/count", "1");
    scratch
        .run("resume out")
        .exits(2)
        .says("the GPUs that the run began with");
    scratch.write("nvml/count", "2");
    scratch.run("resume out").exits(0);
}

#[test]
fn a_bystander_does_not_block_and_a_neighbour_does_unless_gpus_are_shared() {
    let scratch = machine(1, SERVE);
    let run = |out: &str, sets: &str| {
        scratch.run(&format!(
            "run sweep.yaml --out {out} {ONE_RATE} --set server.wait-for-gpus=1s {sets}"
        ))
    };
    scratch.write("nvml/0.pid", "4242");
    scratch.write("nvml/0.pid-mib", "30");
    run("daemon", "").exits(0).omits("shared");
    scratch.write("nvml/0.pid-mib", "900");
    scratch
        .run("doctor sweep.yaml")
        .exits(1)
        .says("GPU 0 is in use by process 4242; free it");
    run("busy", "--compare-to daemon")
        .exits(1)
        .says("was not measured")
        .omits("REGRESSION");
    run("shared", "--set server.share-gpus=true").exits(0);
    assert!(
        scratch
            .read("shared/result.json")
            .contains("measured on a shared GPU")
    );
}

#[test]
fn every_server_gets_gpus_that_are_joined() {
    let scratch = machine(8, SERVE);
    for gpu in 0..8 {
        scratch.write(&format!("nvml/{gpu}.bridge"), (1 + gpu % 4).to_string());
    }
    scratch.write("nvml/4.pid", "4242");
    let sets =
        format!("{ONE_RATE} --set 'sweep={{tensor-parallel-size: 2, max-num-seqs: [4, 5, 6, 7]}}'");

    scratch.sweep(&sets).exits(0);
    let given = scratch.read("given");
    scratch
        .run(&format!("doctor sweep.yaml {sets}"))
        .says("0,4 and 1,5 and 2,6 and 3,7, joined by NVLink");
    assert!(
        given.lines().count() >= 4
            && given
                .lines()
                .all(|gpus| ["1,5", "2,6", "3,7"].contains(&gpus)),
        "{given}"
    );
}

#[test]
fn each_mig_instance_is_a_gpu_of_its_own() {
    let scratch = machine(1, SERVE);
    scratch.write("nvml/0.mig", "2");
    scratch.sweep(ONE_RATE).exits(0);
    let given = scratch.read("given");
    assert!(
        given.lines().all(|gpus| gpus.starts_with("MIG-")),
        "{given}"
    );
    assert!(scratch.column("out", "gpu_model")[0].contains("MIG 1g.10gb"));
}
