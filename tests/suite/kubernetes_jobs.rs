//! Sweeps whose servers are Jobs on a real kubelet, by a user who has only the shipped Role. They run under `.ci/kubernetes`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use crate::support::cluster::{IMAGE, Team};
use crate::support::{BINARY, ONE, QUICK, Running, Scratch, number};

const ON_CLUSTER: &str = "kubernetes: {pod-from: deployment.yaml, lease: 20s}\n";

fn team(name: &str, gpus: u32) -> Team {
    Team::new(name, gpus, &format!("{QUICK}{ON_CLUSTER}"))
}

#[test]
fn a_section_that_cannot_work_is_refused_with_its_cause() {
    let scratch = Scratch::case("kubernetes");
    scratch.write("sweep.yaml", format!("{QUICK}{ON_CLUSTER}"));
    scratch.write("serve.sh", "vllm serve m");
    let manifest = scratch.read("deployment.yaml");
    let other = manifest
        .replace("name: chat", "name: code")
        .replace("v0.35.0", "v0.34.0");
    scratch.write("both.yaml", format!("{manifest}---\n{other}"));
    scratch.write(
        "one.yaml",
        format!("{manifest}---\n{}", other.replace("- m\n", "- m2\n")),
    );
    for (set, cause) in [
        ("kubernetes.pod-from=null", "no image is known"),
        ("kubernetes.pod-from=serve.sh", "has no pod template"),
        (
            "kubernetes.pod-from=both.yaml",
            "vllm in the Deployment code",
        ),
        (
            "kubernetes.labels.tier=inference",
            "the Service chat selects",
        ),
        ("kubernetes.lease=1s", "from 10s to 24h"),
        ("kubernetes.max-job=2", "max-jobs"),
        ("slurm=true", "cannot be combined"),
        ("server.gpus=[0]", "the cluster chooses"),
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set {set}"))
            .exits(2)
            .says(cause);
    }
    scratch
        .run("plan sweep.yaml --set kubernetes.pod-from=one.yaml")
        .exits(0);
    let scratch = scratch.set("PATH", "/nonexistent");
    scratch.sweep("").exits(2).says("cannot run kubectl");
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn alone_four_jobs_at_once_find_what_a_local_run_finds() {
    let sweep = "model: m\nserver: {simulate: h100-8b, args: {sim-start-time: 6}}\nsweep: {max-num-seqs: [1, 2, 3, 6]}\n\
        workload: {input-len: 100, output-len: 24}\nslo: {p90-e2el: 700ms}\nsearch: {max-trial-time: 4s, tolerance: 10%}\n";
    let team = Team::new("four", 4, &format!("{sweep}{ON_CLUSTER}"));
    let scratch = &team.scratch;
    let run = scratch.start("run sweep.yaml --out out --json");
    team.wait_for("four pods", |it| {
        it.names("pods --field-selector status.phase=Running").len() == 4
    });
    scratch.run("status out").exits(0).says("Running");
    let here = "--set kubernetes=false --set 'server.gpus=[0, 1, 2, 3]' --set server.args=null";
    let local = scratch.start(&format!("run sweep.yaml --out local {here}"));
    run.wait().exits(0);
    local.wait().exits(0);
    let [there, here] =
        ["out", "local"].map(|run| scratch.table(&format!("{run}/results.csv")).remove(0));
    let ratio = number(&there, "max_rate") / number(&here, "max_rate");
    println!("Kubernetes against local: {ratio:.3}");
    assert_eq!(there["candidate"], here["candidate"]);
    assert!((0.95..=1.05).contains(&ratio), "{there:?}\n{here:?}");
    assert_eq!(
        scratch.events("out", "seqs-6", "ready")[0]["info"]["host"],
        "node"
    );
    assert!(
        scratch
            .read("out/candidates/seqs-6/server.log")
            .contains("server on")
    );
    team.assert_nothing_left();
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn each_server_runs_in_its_own_image() {
    let servers = format!(
        "servers: {{old: {{}}, new: {{engine: sglang, image: '{IMAGE}'}}, gone: {{image: localhost/missing:1}}}}"
    );
    let team = Team::new("servers", 3, &format!("{QUICK}{ON_CLUSTER}{servers}"));
    let refused = team.scratch.sweep(ONE);
    refused.says("localhost/missing:1");
    team.scratch
        .run(&format!(
            "run sweep.yaml --out two {ONE} --set servers.gone=null"
        ))
        .exits(0)
        .says("new (SGLang) carries")
        .says("against old");
    team.assert_nothing_left();
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn three_commands_lead_from_a_deployment_to_a_patch_that_applies() {
    let team = Team::new("patch", 3, "");
    let scratch = &team.scratch;
    team.admin("apply -f deployment.yaml");
    let starter = scratch
        .run("init --baseline deployment.yaml")
        .exits(0)
        .stdout;
    scratch.write("sweep.yaml", starter);
    let quick = "--set 'workload={input-len: 100, output-len: 4}' --set 'search={max-trial-time: 1s, tolerance: 20%}' --set auto.max-starts=3";
    let mut run = scratch.start(&format!("run sweep.yaml --out out {quick}"));
    run.wait_for("ready after");
    // Production's own pod is the only one that its Service knows, ready or not.
    let slices = Value::from(team.list("endpointslices")).to_string();
    assert!(
        slices.contains("\"name\":\"chat-") && !slices.contains("servetune-"),
        "{slices}"
    );
    run.wait().exits(0);
    scratch
        .launch("git", &["apply", "out/deploy/baseline.patch"])
        .wait()
        .exits(0);
    assert!(!scratch.read("deployment.yaml").contains("- \"1\""));
    team.admin("apply --dry-run=server -f deployment.yaml");
    team.assert_nothing_left();
    team.admin("delete deployment chat");
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn a_pod_gets_the_traffic_the_scripts_and_the_secrets_which_the_cluster_never_sees() {
    const SECRET: &str = "sk-made-up-7f3a9c51";
    let sweep = format!(
        "model: m\nserver: {{command: ./serve, env: {{MY_TOKEN: {SECRET}}}, args: {{api-key: {SECRET}}}}}\n\
         sweep: {{max-num-seqs: [1, 2, 8]}}\nbaseline: false\nworkload: {{dataset: ../lengths.csv, output-len: 4}}\nslo: {{p90-e2el: 400ms}}\n\
         search: {{max-trial-time: 1s, tolerance: 20%, reuse-server: true}}\nprofile: true\n\
         kubernetes: {{pod-from: ../deployment.yaml, max-jobs: 1}}\n"
    );
    let team = Team::new("inputs", 1, "");
    let scratch = &team.scratch;
    scratch.write("sweeps/sweep.yaml", sweep.replace("baseline: false", "quality: {command: sh ./score.sh}\nbaseline: {max-num-seqs: 1, kv-cache-dtype: auto}").replace("[1, 2, 8]", "[1, 2, 8], kv-cache-dtype: [fp8]"));
    scratch.write("lengths.csv", "input_len,output_len\n77,4\n77,4\n");
    scratch.write("sweeps/score.sh", "echo 0.75");
    let check = r#"[ "$HF_TOKEN" = "$(cat /etc/hub/token)" ] || exit 9; echo "key $MY_TOKEN"; exec vllm serve "$@""#;
    scratch.write("sweeps/serve.txt", format!("#!/bin/sh\n{check}\n"));
    scratch
        .launch("install", &["sweeps/serve.txt", "sweeps/serve"])
        .wait()
        .exits(0);
    let mut run = scratch.start("run sweeps/sweep.yaml --out out");
    run.wait_for("ready after");
    let seen = team.admin("get jobs,pods,events,configmaps,secrets -o yaml")
        + &team.admin("logs --selector servetune/run --tail -1");
    assert!(seen.contains("servetune/run") && !seen.contains(SECRET));
    run.wait()
        .exits(0)
        .omits(SECRET)
        .says("quality 0.75")
        .says("sharing the server of")
        .says("saved a profiler trace");
    assert!(!team.admin("get events -o yaml").contains(SECRET));
    assert_eq!(scratch.files_holding("out", SECRET), "");
    assert_ne!(scratch.files_holding("out", "key [secret]"), "");
    assert_ne!(scratch.path("out/profile").read_dir().unwrap().count(), 0);
    let winner = &scratch.column("out", "candidate")[0];
    let records = scratch.read(format!("out/candidates/{winner}/trial-001.csv"));
    assert!(
        records.lines().skip(1).all(|line| line.contains(",77,")),
        "{records}"
    );
    team.assert_nothing_left();
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn ctrl_c_deletes_our_jobs_and_those_of_a_dead_submitter_end_by_themselves() {
    let team = team("ends", 2);
    let start = |out: &str, more: &str| {
        team.scratch.start(&format!(
            "run sweep.yaml --out {out} --set server.args.sim-start-time=600 {more}"
        ))
    };
    let mut other = start("other", ONE);
    other.wait_for(": starting");
    let others = team.names("jobs");
    let mut ours = start("out", "");
    ours.wait_for(": starting");
    ours.wait_for("Insufficient ends.test/gpu");
    ours.end_with(Signal::SIGINT).exits(130);
    assert_eq!((team.names("jobs"), team.names("pods").len()), (others, 1));

    // One of these runs, and one is pending.
    let mut asleep = start("asleep", "--set kubernetes.lease=10s");
    asleep.wait_for(": starting");
    asleep.wait_for("waiting for room");
    asleep.end_with(Signal::SIGKILL);
    team.wait_for("the leases to end", |it| it.names("pods").len() == 1);
    assert!(!other.stderr().contains("submitted again"));
    other.end_with(Signal::SIGTERM).exits(143);
    assert_eq!(team.names("pods"), [""; 0]);
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn the_faults_of_a_cluster_are_named_and_no_candidate_is_blamed() {
    let team = team("faults", 2);
    let scratch = &team.scratch;
    let run =
        |out: &str, set: &str| scratch.start(&format!("run sweep.yaml --out {out} {ONE} {set}"));
    let missing = run("missing", "--set kubernetes.image=local.test/none:1");
    scratch
        .run("doctor sweep.yaml")
        .exits(0)
        .says("starts, and runs servetune")
        .says("none limits");
    let doctor = |set: &str| scratch.run(&format!("doctor sweep.yaml {set}")).exits(1);
    doctor("--set kubernetes.image=local.test/none:1").says("is missing or cannot be pulled");
    doctor("--set kubernetes.namespace=default").says("role.yaml");
    doctor("--set 'server={command: other serve}'").says("has no `other`");
    run("bare", "--set kubernetes.image=local.test/bare:1")
        .wait()
        .exits(1)
        .says("cannot run this servetune");
    missing.wait().exits(1).says("local.test/none:1 is missing");
    for out in ["bare", "missing"] {
        assert_eq!(scratch.files_holding(out, "\"event\":\"failed\""), "");
    }

    scratch.write(
        "hungry.yaml",
        scratch
            .read("deployment.yaml")
            .replace("memory: 1Gi", "memory: 120Mi"),
    );
    let hungry = "--set kubernetes.pod-from=hungry.yaml --set 'server={command: [sh, -c, \"exec tail /dev/zero\"]}'";
    run("hungry", hungry).wait().exits(1).says("OOMKilled");

    team.admin("create quota gpus --hard requests.faults.test/gpu=0");
    doctor("").says("gpus has 0 of 0");
    let patient = run("patient", "");
    run("full", "--set server.wait-for-gpus=1s")
        .wait()
        .exits(1)
        .says("no GPU came free")
        .says("quota is full");
    team.admin("delete quota gpus");
    patient.wait().exits(0).says("quota is full");
    team.admin(
        r#"patch role servetune --type json --patch '[{"op": "remove", "path": "/rules/2"}]'"#,
    );
    run("unable", "")
        .wait()
        .exits(2)
        .says("missing in the namespace: create pods/exec;");
    team.assert_nothing_left();
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn the_cron_job_runs_a_night_and_then_the_gate() {
    let team = team("nightly", 1);
    let scratch = &team.scratch;
    scratch.write(
        "nightly.yaml",
        scratch.read("sweep.yaml").replace("[1, 4]", "[4]"),
    );
    let copy = format!("mkdir bin && cp {BINARY} $(command -v kubectl) bin/");
    scratch.launch("sh", &["-c", &copy]).wait().exits(0);
    let shipped = include_str!("../../examples/kubernetes/cronjob.yaml");
    let on_host = format!("hostPath: {{path: {}}}", scratch.path("").display());
    let local = shipped
        .replace("buildpack-deps:stable-curl", IMAGE)
        .replace("persistentVolumeClaim: {claimName: servetune}", &on_host);
    scratch.write("cronjob.yaml", local);
    team.admin("apply -f cronjob.yaml");
    let night = |name: &str| {
        team.admin(&format!(
            "create job {name} --from cronjob/servetune-nightly"
        ));
        team.wait_for("the night to end", |it| {
            !it.admin(&format!(
                "get job {name} -o jsonpath={{.status.conditions}}"
            ))
            .is_empty()
        });
        team.admin(&format!("logs job/{name}"))
    };
    let first = night("first");
    assert!(
        scratch.path("results/nightly/latest/result.json").exists(),
        "{first}"
    );
    scratch.write(
        "nightly.yaml",
        scratch
            .read("nightly.yaml")
            .replace("h100-8b", "h100x4-70b"),
    );
    let second = night("second");
    let status =
        team.admin("get pods --selector job-name=second -o jsonpath={..terminated.exitCode}");
    assert_eq!(status, "4", "{second}");
    team.assert_nothing_left();
}

/// Adds the trials that this round's pods have journaled, as the node has them, each with whether it is its pod's latest.
fn note_trials(mark: &str, seen: &mut BTreeMap<String, bool>) {
    for pod in std::fs::read_dir("/var/lib/kubelet/pods")
        .unwrap()
        .flatten()
    {
        let candidates = pod
            .path()
            .join("volumes/kubernetes.io~empty-dir/servetune/run/candidates");
        let own = candidates.read_dir().into_iter().flatten().flatten();
        for dir in own.filter(|dir| dir.file_name().to_string_lossy().contains(mark)) {
            let journal =
                std::fs::read_to_string(dir.path().join("journal.jsonl")).unwrap_or_default();
            let lines = journal.split_inclusive('\n');
            let trials: Vec<&str> = lines
                .filter(|line| line.ends_with('\n') && line.contains("\"event\":\"trial\""))
                .collect();
            for (place, trial) in trials.iter().enumerate() {
                *seen.entry((*trial).to_owned()).or_insert(true) &= place + 1 == trials.len();
            }
        }
    }
}

/// Returns how many trials the pods measured, and how many of those had to be measured again.
fn chaos_round(team: &Team, seed: u64) -> (usize, usize) {
    let (scratch, mut dice) = (&team.scratch, ChaCha8Rng::seed_from_u64(seed));
    let (out, mark, mut seen) = (
        format!("out-{seed}"),
        format!("round{seed}x"),
        BTreeMap::new(),
    );
    let resume = || scratch.start(&format!("resume {out}"));
    let mut run = scratch.start(&format!(
        "run sweep.yaml --out {out} --set sweep.label={mark} --set kubernetes.labels.round=ours"
    ));
    run.wait_for("submitted as");
    let mut watch = |run: &mut Running, limit: Duration| {
        let began = Instant::now();
        while began.elapsed() < limit && run.is_alive() {
            note_trials(&mark, &mut seen);
            std::thread::sleep(Duration::from_millis(50));
        }
    };
    let (mut was_apart, mut lost_while_apart) = (false, false);
    for _ in 0..4 {
        watch(
            &mut run,
            Duration::from_millis(dice.random_range(500..6000)),
        );
        match dice.random_range(0..3) {
            0 => {
                run.end_with(Signal::SIGKILL);
                (run, was_apart) = (resume(), true);
            }
            1 => {
                team.admin("delete pods --selector round=ours --wait=false");
                lost_while_apart |= was_apart;
            }
            _ => {
                team.network
                    .cut(Duration::from_millis(dice.random_range(0..4000)));
                was_apart = true;
            }
        }
        lost_while_apart |= was_apart && run.stderr().contains("submitted again");
    }
    watch(&mut run, Duration::from_secs(600));
    let mut ended = run.wait();
    // One that began while the network was down has said so, and touched nothing.
    while ended.code != Some(0)
        && ended.stderr.contains("kubectl: ")
        && !ended.stderr.contains("Job")
    {
        let mut again = resume();
        watch(&mut again, Duration::from_secs(600));
        ended = again.wait();
    }
    lost_while_apart |= was_apart && ended.stderr.contains("submitted again");
    ended.exits(0).omits("damaged");
    assert_eq!(scratch.column(&out, "status"), ["ok"; 2]);
    assert_eq!(team.names("jobs,pods --selector round=ours"), [""; 0]);
    scratch
        .run(&format!("report {out}"))
        .exits(0)
        .omits("damaged");
    let journals: String = scratch
        .column(&out, "candidate")
        .iter()
        .map(|id| scratch.read(format!("{out}/candidates/{id}/journal.jsonl")))
        .collect();
    let kept: BTreeSet<&str> = journals.split_inclusive('\n').collect();
    let missing: Vec<_> = seen
        .iter()
        .filter(|(trial, _)| !kept.contains(trial.as_str()))
        .collect();
    // A pod that ends while nobody is linked to it takes the trial with it that it was waiting to hand over.
    assert!(
        missing
            .iter()
            .all(|(_, is_latest)| **is_latest && lost_while_apart),
        "seed {seed}: {missing:?}"
    );
    assert!(seen.len() > 4);
    (seen.len(), missing.len())
}

fn chaos(name: &str, seeds: std::ops::Range<u64>) {
    let team = team(name, 3);
    // Another run of the same user in the same namespace, by a way to the cluster that is never cut.
    let config = std::env::var("SERVETUNE_TEST_KUBECONFIG").unwrap();
    let beside = Scratch::with(&team.scratch.read("sweep.yaml")).set("KUBECONFIG", config);
    beside.write("deployment.yaml", team.scratch.read("deployment.yaml"));
    let slow = "--set server.args.sim-start-time=3000 --set server.startup-timeout=1h --set kubernetes.lease=5m";
    let mut other = beside.start(&format!(
        "run sweep.yaml --out out {ONE} {slow} --set kubernetes.namespace={name}"
    ));
    other.wait_for(": starting");
    let before = team.names("jobs,pods");
    for seed in seeds {
        let (measured, repeated) = chaos_round(&team, seed);
        println!("seed {seed}: {measured} trials, of which {repeated} did not reach the submitter");
        assert_eq!(team.names("jobs,pods"), before);
    }
    other
        .end_with(Signal::SIGINT)
        .exits(130)
        .omits("submitted again");
    team.assert_nothing_left();
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn kills_deletions_and_cuts_lose_nothing_and_leave_nothing() {
    chaos("chaos", 0..2);
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn long_thirty_rounds_of_chaos() {
    std::thread::scope(|scope| {
        for first in [100, 110, 120] {
            scope.spawn(move || chaos(&format!("chaos-{first}"), first..first + 10));
        }
    });
}
