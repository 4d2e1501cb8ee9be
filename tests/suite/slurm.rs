//! A real Slurm of two nodes with two GPUs each, as `.ci/slurm` starts it.

use std::collections::HashSet;

use nix::sys::signal::Signal;

use crate::side_by_side::SERVERS;
use crate::support::{QUICK, Scratch, vllm, wait_until};

/// Our jobs in the queue, as "id name".
fn queue(scratch: &Scratch) -> Vec<String> {
    let listing = scratch
        .launch("squeue", &["--noheader", "--format=%i %j"])
        .wait()
        .exits(0)
        .stdout;
    listing
        .lines()
        .filter(|line| line.contains(" servetune-"))
        .map(str::to_owned)
        .collect()
}

#[test]
#[ignore = "needs Slurm"]
fn a_sweep_uses_both_nodes_and_survives_scancel_and_a_killed_submitter() {
    let scratch = Scratch::with(
        &QUICK
            .replace("[1, 4]", "[1, 2, 3, 8]")
            .replace("output-len: 4", "output-len: 12"),
    );
    scratch.run("run sweep.yaml --out local").exits(0);
    let mut run = scratch.start(
        "run sweep.yaml --out out --set server.args.sim-start-time=6 --set \
         'slurm={time: 10m, setup: [echo prepared]}'",
    );
    run.wait_for("seqs-2: one request at a time");
    let victim = queue(&scratch)
        .into_iter()
        .find(|job| job.ends_with("seqs-2"))
        .unwrap();
    scratch
        .launch("scancel", &[victim.split(' ').next().unwrap()])
        .wait()
        .exits(0);
    run.wait_for("seqs-2: ended early, and was submitted again");
    run.end_with(Signal::SIGKILL);
    scratch.run("resume out").exits(0).says("seqs-2: adopted");
    assert_eq!(scratch.column("out", "status"), ["ok"; 4]);
    assert_eq!(
        scratch.column("out", "candidate")[0],
        scratch.column("local", "candidate")[0]
    );
    assert_eq!(scratch.events("out", "seqs-2", "starting").len(), 2);
    let hosts = scratch
        .column("out", "candidate")
        .into_iter()
        .map(|id| scratch.events("out", &id, "ready")[0]["info"]["host"].to_string());
    assert_eq!(hosts.collect::<HashSet<_>>().len(), 2);
    assert!(
        scratch
            .read("out/candidates/seqs-1/slurm.log")
            .contains("prepared")
            && queue(&scratch).is_empty()
    );
    scratch.assert_clean_soon();
}

#[test]
#[ignore = "needs Slurm"]
fn each_of_several_servers_is_confirmed_in_its_own_jobs() {
    let scratch = Scratch::with(&format!("{QUICK}{SERVERS}slurm: {{time: 10m}}"));
    scratch.sweep("").exits(0).says("against old");
    let servers = &scratch.json("out/result.json")["workloads"][0]["servers"];
    assert!((0..2).all(|it| servers[it]["recommended_rate"].is_number()));
    assert_eq!(scratch.column("out", "candidate")[0], "new_seqs-4");
    assert!(queue(&scratch).is_empty());
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_screens_its_variants_and_is_adopted_with_them() {
    let scratch = Scratch::with(&QUICK.replace("[1, 4]", "[1, 2, 8]"));
    let mut run = scratch.start("run sweep.yaml --out out --set search.reuse-server=true --set 'slurm={time: 10m, max-jobs: 1}'");
    run.wait_for("sharing the server of");
    run.end_with(Signal::SIGKILL);
    scratch
        .run("resume out")
        .exits(0)
        .says("adopted")
        .says("vllm serve m --max-num-seqs 8");
    assert_eq!(
        scratch.column("out", "measured_on"),
        ["own_start", "shared_start", "shared_start"]
    );
    assert_eq!(scratch.events("out", "seqs-1", "starting").len(), 1);
    assert!(queue(&scratch).is_empty());
}

#[test]
#[ignore = "needs Slurm"]
fn ctrl_c_cancels_our_jobs_only_and_a_refusal_is_shown() {
    let (scratch, elsewhere) = (Scratch::with(QUICK), Scratch::new());
    let other = elsewhere
        .launch("sbatch", &["--parsable", "--wrap=sleep 120"])
        .wait()
        .exits(0)
        .stdout;
    let mut run = scratch.start(
        "run sweep.yaml --out out --set server.args.sim-start-time=60 --set slurm.max-jobs=2",
    );
    run.wait_for("starting");
    run.end_with(Signal::SIGINT).exits(130);
    assert!(queue(&scratch).is_empty());
    scratch
        .launch("squeue", &["--noheader", "--job", other.trim()])
        .wait()
        .says("wrap");
    scratch.launch("scancel", &[other.trim()]).wait();
    scratch
        .run("run sweep.yaml --out refused --set slurm.partition=nowhere")
        .exits(1)
        .says("invalid partition specified: nowhere");
    wait_until("the other job to end", || elsewhere.processes().is_empty());
    scratch.assert_clean_soon();
}

#[test]
#[ignore = "needs Slurm and real vLLM"]
fn long_a_job_runs_real_vllm() {
    let scratch = vllm::scratch();
    scratch
        .sweep(
            "--set slurm.max-jobs=1 --set 'sweep={max-num-seqs: 16}' --set \
         search.max-trial-time=8s --set search.tolerance=20%",
        )
        .exits(0)
        .says("Slurm job")
        .says("on a CPU");
    scratch.assert_clean_soon();
}
