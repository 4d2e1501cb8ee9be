//! `deploy/kubernetes.yaml` on a real node, whose image of vLLM is the simulator. They run under `.ci/kubernetes`.

use crate::support::cluster::kubectl;
use crate::support::{ONE, QUICK, Scratch, wait_until};

#[test]
#[ignore = "needs .ci/kubernetes"]
fn the_api_server_accepts_a_fleet_with_a_router_a_key_and_a_policy() {
    let scratch = Scratch::with(QUICK);
    let sets = "--set 'capacity={target-rate: 200, routing: sticky}' --set 'server.args={host: 127.0.0.1, api-key: made-up}'";
    scratch.sweep(&format!("{ONE} {sets}")).exits(0);
    let said = kubectl(
        &scratch,
        "apply --dry-run=server --validate=strict -f out/deploy/kubernetes.yaml",
    )
    .exits(0);
    assert_eq!(
        (said.stdout.lines().count(), said.stderr.as_str()),
        (7, ""),
        "{said:?}"
    );
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn an_update_with_no_free_gpu_goes_through_and_cuts_no_stream() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep(&format!("{ONE} --set capacity.target-rate=100"))
        .exits(0);
    // The node has two GPUs for the two replicas, but not their cores and memory.
    let manifest = scratch
        .read("out/deploy/kubernetes.yaml")
        .replace("{cpu: 3, memory: 12Gi}", "{cpu: 100m, memory: 100Mi}");
    let apply = |manifest: &str| {
        scratch.write("applied.yaml", manifest);
        kubectl(&scratch, "apply -f applied.yaml").exits(0);
    };
    let await_rollout =
        || kubectl(&scratch, "rollout status deployment/vllm-m --timeout 200s").exits(0);
    apply(&manifest);
    await_rollout();
    let address = kubectl(&scratch, "get service vllm-m -o jsonpath={.spec.clusterIP}")
        .exits(0)
        .stdout;
    let url = format!("http://{address}:8000");
    wait_until("the Service", || {
        scratch
            .run(&format!(
                "bench --base-url {url} --num-prompts 1 --ready-check-timeout-sec 5"
            ))
            .code
            == Some(0)
    });

    // Each stream lasts about 16 s, which is longer than the preStop sleep. A kept connection would pass the Service by.
    let load = |count: u32| {
        let lengths = "--input-len 16 --output-len 2200 --request-rate 1 --header Connection=close";
        scratch.start(&format!(
            "bench --base-url {url} --num-prompts {count} {lengths} --json"
        ))
    };
    let (mut streams, abrupt) = (load(45), manifest.replace(r#"- "30""#, r#"- "0""#));
    assert_ne!(abrupt, manifest);
    std::thread::sleep(std::time::Duration::from_secs(5));
    apply(&abrupt);
    await_rollout();
    assert!(streams.is_alive());
    assert_eq!(streams.wait().exits(0).json()["failed"], 0);

    // The same is not so for pods that do not wait for their requests.
    let streams = load(8);
    std::thread::sleep(std::time::Duration::from_secs(8));
    kubectl(&scratch, "delete deployment vllm-m --wait=false").exits(0);
    assert!(streams.wait().json()["failed"].as_u64() > Some(0));
}
