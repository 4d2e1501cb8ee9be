//! A run that stopped goes on from its folder, or says why it cannot.

use nix::sys::signal::Signal;

use crate::support::{BINARY, QUICK, Scratch};

/// Stopped during its second candidate.
fn interrupted() -> Scratch {
    let scratch = Scratch::with(QUICK);
    let mut run = scratch.start("run sweep.yaml --out out");
    run.wait_for("seqs-1: one request at a time");
    scratch
        .run("resume out")
        .exits(2)
        .says("in use by another servetune");
    run.end_with(Signal::SIGTERM).exits(143);
    scratch
}

#[test]
fn a_torn_line_loses_nothing_else_and_the_sweep_file_is_not_needed() {
    let scratch = interrupted();
    let before = scratch.events("out", "seqs-4", "trial");
    for journal in ["out/run.jsonl", "out/candidates/seqs-1/journal.jsonl"] {
        scratch.write(journal, scratch.read(journal) + "{\"at\":1,\"event\":\"tri");
    }
    std::fs::remove_file(scratch.path("sweep.yaml")).unwrap();
    scratch.run("resume out").exits(0);
    assert!(
        scratch
            .events("out", "seqs-4", "trial")
            .starts_with(&before)
    );
    assert_eq!(scratch.column("out", "max_num_seqs"), ["4", "1"]);
    scratch.run("resume out").exits(0).omits("starting");
}

#[test]
fn another_release_gpu_or_format_is_refused() {
    let scratch = interrupted().set("SERVETUNE_SIM_VERSION", "9.9+simulated");
    let results = scratch.read("out/results.csv");
    scratch
        .run("resume out")
        .exits(2)
        .says("the server is now 9.9");
    let journal = "out/candidates/seqs-4/journal.jsonl";
    scratch.write(
        journal,
        scratch
            .read(journal)
            .replace("\"gpu_model\":null", "\"gpu_model\":\"NVIDIA H100\""),
    );
    scratch
        .run("resume out")
        .exits(2)
        .says("the run began on NVIDIA H100");
    scratch.write(
        "out/run.jsonl",
        scratch
            .read("out/run.jsonl")
            .replacen("\"format_version\":4", "\"format_version\":99", 1),
    );
    scratch.run("resume out").exits(2).says("upgrade servetune");
    assert_eq!(scratch.read("out/results.csv"), results);
}

#[test]
fn failed_candidates_are_tried_again_only_on_request() {
    let scratch = Scratch::with(&QUICK.replace("simulate: h100-8b", "command: ./serve"));
    scratch.script(
        "serve",
        "[ -e mended ] && exec $SERVETUNE sim serve \"$@\"; exit 1",
    );
    scratch.sweep("--set sweep=null").exits(1);
    scratch.write("mended", "");
    scratch.run("resume out").exits(1);
    scratch.run("resume out --retry-failed").exits(0);
}

#[test]
fn a_full_disk_ends_the_run_cleanly_and_resumably() {
    let scratch = Scratch::with(QUICK);
    // A limit on the size of files stands in for the disk.
    let limited = format!("trap '' XFSZ; ulimit -f 4; exec '{BINARY}' run sweep.yaml --out out");
    scratch
        .launch("bash", &["-c", &limited])
        .wait()
        .exits(1)
        .says("cannot write")
        .says("servetune resume out");
    scratch.assert_clean();
    scratch.run("resume out").exits(0);
    assert_eq!(scratch.column("out", "max_num_seqs"), ["4", "1"]);
}
