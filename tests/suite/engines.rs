//! Real Podman and Apptainer, from PATH. The image is a folder that holds the simulator.

use std::io::Write;

use nix::sys::signal::Signal;

use crate::support::{BINARY, QUICK, Scratch, wait_until};

const PODMAN: &str = "podman --root ${STORE}/root --runroot ${STORE}/run --storage-driver vfs --cgroup-manager cgroupfs --events-backend file";

/// `None` where `probe` shows that the engine cannot run.
fn with_image(server: &str, probe: &str) -> Option<Scratch> {
    let sweep = QUICK.replace("{simulate: h100-8b}", server).replace(
        "max-num-seqs: [1, 4]",
        "max-num-seqs: [1, 4], env.SERVETUNE_SIM_VERSION: [one, two]",
    );
    let scratch = Scratch::with(&sweep);
    let store = scratch.path("").canonicalize().unwrap();
    let scratch = scratch.set("STORE", store.display());
    let build = format!(
        "mkdir -p shared image/{{tmp,proc,sys,dev}}; cp '{BINARY}' image/servetune; cp -L --parents $(ldd '{BINARY}' | grep -o '/[^ ]*') image"
    );
    scratch.launch("bash", &["-ec", &build]).wait().exits(0);
    let tried = scratch
        .launch("bash", &["-c", &format!("{probe} /servetune --version")])
        .wait();
    if tried.code != Some(0) {
        // Past the test harness, which would hide it.
        let reason = format!(
            "skipped, because the engine cannot run here: {}",
            tried.stderr
        );
        std::io::stderr().write_all(reason.as_bytes()).unwrap();
        return None;
    }
    Some(scratch)
}

/// A container has another working folder, so its server is known by the name that it serves.
fn servers_left(scratch: &Scratch) -> Vec<String> {
    let marker = scratch.path("").display().to_string();
    let processes = procfs::process::all_processes().unwrap().flatten();
    let lines = processes.filter_map(|process| Some(process.cmdline().ok()?.join(" ")));
    lines.filter(|line| line.contains(&marker)).collect()
}

fn assert_shares_starts(scratch: &Scratch) {
    scratch.run("run sweep.yaml --out shared --set search.reuse-server=true --set 'sweep={max-num-seqs: [1, 4]}'").exits(0);
    assert_eq!(
        scratch.column("shared", "measured_on"),
        ["own_start", "shared_start"]
    );
}

fn sweep_and_kill(scratch: &Scratch, containers: impl Fn() -> String) {
    let marked = format!(
        "--set server.args.download-dir={}",
        scratch.path("marker").display()
    );
    let is_clean = || {
        containers().is_empty()
            && servers_left(scratch).is_empty()
            && scratch.processes().is_empty()
    };
    scratch
        .sweep(&marked)
        .exits(0)
        .says("vllm serve m")
        .says("--max-num-seqs 4");
    for version in ["one", "two"] {
        let ready = scratch.events(
            "out",
            &format!("seqs-4_SERVETUNE_SIM_VERSION-{version}"),
            "ready",
        );
        assert_eq!(ready[0]["info"]["version"], version);
    }
    wait_until("nothing to be left", is_clean);

    let mut run = scratch.start(&format!("run sweep.yaml --out killed {marked}"));
    run.wait_for("one request at a time");
    assert!(
        servers_left(scratch)
            .iter()
            .any(|line| line.starts_with("/servetune sim serve"))
    );
    run.end_with(Signal::SIGKILL);
    wait_until("nothing to be left after the kill", is_clean);
}

#[test]
#[ignore = "needs Podman"]
fn podman_passes_swept_variables_and_leaves_nothing() {
    // The server is process 1 there and may ignore SIGTERM, and detached it is not in the command's process group.
    for detach in ["", "--detach"] {
        let server = format!(
            "\n  command: {PODMAN} run {detach} --rm --name {{id}} --network host {{env}} -v ${{STORE}}/shared:${{STORE}}/shared --rootfs ${{STORE}}/image /servetune sim serve\
             \n  stop-command: {PODMAN} rm --force --time 0 {{id}}"
        );
        let Some(scratch) = with_image(
            &server,
            &format!("{PODMAN} run --rm --network host --rootfs $STORE/image"),
        ) else {
            return;
        };
        scratch.run("doctor sweep.yaml").says("podman answers");
        assert_shares_starts(&scratch);
        sweep_and_kill(&scratch, || {
            scratch
                .launch("bash", &["-c", &format!("{PODMAN} ps --all --quiet")])
                .wait()
                .exits(0)
                .stdout
        });
    }
}

#[test]
#[ignore = "needs Apptainer"]
fn apptainer_passes_swept_variables_and_leaves_nothing() {
    const EXEC: &str = "apptainer exec --no-privs image";
    if let Some(scratch) = with_image(&format!("{{command: {EXEC} /servetune sim serve}}"), EXEC) {
        scratch
            .run("doctor sweep.yaml")
            .exits(0)
            .says("the parser accepts 4 candidates");
        assert_shares_starts(&scratch);
        sweep_and_kill(&scratch, String::new);
    }
}
