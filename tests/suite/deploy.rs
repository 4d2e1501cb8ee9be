//! `deploy/`: what real tools make of it, and how a fleet fares under its rule.

use serde_json::Value;
use servetune::domain::Load;

use crate::contract::parse;
use crate::simulated::cases::{CASES, winner};
use crate::support::{ONE, QUICK, Scratch, number, paced};

const AWKWARD: &str = r#"
server:
  simulate: h100-8b
  env: {HF_TOKEN: made-up-1, VLLM_LOGGING_PREFIX: 'a: $b $(c) "d"', VLLM_USE_DEEP_GEMM: 0}
  args:
    tensor-parallel-size: 2
    api-key: made-up-2
    served-model-name: ['my "model"', 'no']
    chat-template: "{% if a %}: #b $c $(d) $$ {% endif %}\n"
    hf-overrides: {a: {b: [1, 2.5, null, "no", "é"]}}
    revision: '0123'
    enable-prefix-caching: false
capacity: {target-rate: 120, headroom: 0%}
"#;

fn deployed() -> Scratch {
    let scratch = paced::scratch();
    scratch.write(
        "sweep.yaml",
        QUICK.replace("server: {simulate: h100-8b}", AWKWARD),
    );
    scratch.sweep(ONE).exits(0);
    scratch
}

fn documents(scratch: &Scratch, name: &str) -> Vec<Value> {
    scratch
        .read(name)
        .split("\n---\n")
        .map(|text| serde_saphyr::from_str(text).unwrap())
        .collect()
}

/// As the kubelet reads an argument or a value. A reference is spoilt, since none is meant.
fn expanded(text: &Value) -> String {
    let parts = text.as_str().unwrap().split("$$");
    let parts = parts.map(|part| part.replace("$(", "lost"));
    parts.collect::<Vec<_>>().join("$")
}

#[test]
fn the_deployment_is_sized_and_holds_no_secret() {
    let scratch = Scratch::with(&QUICK.replace("server: {simulate: h100-8b}", AWKWARD));
    scratch.sweep(ONE).exits(0);
    assert_eq!(scratch.files_holding("out", "made-up"), "");
    let spec = &documents(&scratch, "out/deploy/kubernetes.yaml")[0]["spec"];
    let container = &spec["template"]["spec"]["containers"][0];
    let recommended = number(&scratch.table("out/results.csv")[0], "recommended_rate");
    assert_eq!(
        spec["replicas"].as_f64(),
        Some((120.0 / recommended).ceil())
    );
    assert_eq!(container["resources"]["limits"]["nvidia.com/gpu"], 2);
    assert_eq!(
        container["env"][0]["valueFrom"]["secretKeyRef"]["key"],
        "HF_TOKEN"
    );
    let trigger = &documents(&scratch, "out/deploy/autoscaler.yaml")[0]["spec"]["triggers"][0];
    assert!(
        trigger["metadata"]["query"]
            .as_str()
            .unwrap()
            .contains(r#"waiting{model_name="my \"model\""}"#)
    );
    assert!(
        scratch
            .read("out/report.md")
            .lines()
            .nth(2)
            .unwrap()
            .contains("To carry 120 req/s")
    );

    scratch
        .run("report out --slo p90-e2el=1ms --out never")
        .exits(3);
    assert!(!scratch.path("never/deploy/kubernetes.yaml").exists());
}

#[test]
#[ignore = "needs paced vLLM, and docker-compose and kubernetes-validate on PATH"]
fn real_tools_accept_it_and_vllm_reads_the_winner_from_it() {
    let scratch = deployed()
        .set("VLLM_API_KEY", "made-up-2")
        .set("HF_TOKEN", "made-up-1");
    let validate = |file| {
        scratch
            .launch("kubernetes-validate", &["--strict", file])
            .wait()
    };
    validate("out/deploy/kubernetes.yaml")
        .exits(0)
        .says("deployment")
        .says("service");
    scratch.write(
        "wrong.yaml",
        scratch
            .read("out/deploy/kubernetes.yaml")
            .replace("startupProbe", "startProbe"),
    );
    validate("wrong.yaml").exits(1);
    let compose = scratch
        .launch(
            "docker-compose",
            &[
                "-f",
                "out/deploy/compose.yaml",
                "config",
                "--format",
                "json",
            ],
        )
        .wait()
        .exits(0)
        .omits("warning")
        .json();
    let (service, pod) = (
        &compose["services"]["vllm-m"],
        &documents(&scratch, "out/deploy/kubernetes.yaml")[0],
    );
    let container = &pod["spec"]["template"]["spec"]["containers"][0];

    // Compose prints a dollar sign doubled, as it would read it again.
    let words = |list: &Value| {
        list.as_array()
            .unwrap()
            .iter()
            .map(expanded)
            .collect::<Vec<_>>()
    };
    let best = ["--config", "out/best.yaml"].map(str::to_owned).into();
    let settings = parse(
        &scratch,
        &[best, words(&container["args"]), words(&service["command"])],
    )["settings"]
        .take();
    assert_eq!(
        settings[0]["hf_overrides"],
        "{'a': {'b': [1, 2.5, None, 'no', 'é']}}"
    );
    for (name, value) in settings[0]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(name, _)| !["config", "shutdown_timeout"].contains(&name.as_str()))
    {
        assert_eq!(
            [&settings[1][name], &settings[2][name]],
            [value; 2],
            "{name}"
        );
    }
    let variable = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "VLLM_LOGGING_PREFIX")
        .unwrap();
    assert_eq!(
        [
            &variable["value"],
            &service["environment"]["VLLM_LOGGING_PREFIX"]
        ]
        .map(expanded),
        [r#"a: $b $(c) "d""#; 2]
    );
    assert_eq!(service["environment"]["HF_TOKEN"], "made-up-1");
}

/// A balancer that picks at random gives each replica Poisson arrivals, so one stands for all.
#[test]
fn a_fleet_scaled_by_the_rule_meets_the_budget() {
    for case in [&CASES[0], &CASES[3], &CASES[8]] {
        let ((run, dir), scratch) = (case.run(1, &[]), Scratch::new());
        scratch
            .run(&format!("report {} --out out", dir.path().display()))
            .exits(0);
        let rule = &documents(&scratch, "out/deploy/autoscaler.yaml")[0]["spec"];
        let target: f64 = rule["triggers"][0]["metadata"]["threshold"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap();
        let recommended = number(&scratch.table("out/results.csv")[0], "recommended_rate");
        let (candidate, slo) = (
            &run.sweep().candidates[winner(&run).unwrap().0],
            &run.sweep().workloads[0].slo,
        );
        let gauge = |rate: f64| {
            let measured = case.load(candidate, Load::Rate(rate), 3000, 7);
            measured
                .records
                .iter()
                .map(|record| f64::from(record.e2el_s))
                .sum::<f64>()
                / measured.elapsed_s
        };
        let most = rule["maxReplicaCount"].as_f64().unwrap();
        let fewer =
            rule["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]["scaleDown"]["policies"]
                [0]["value"]
                .as_f64()
                .unwrap();
        for (worth, mut replicas) in [
            (1.0, 1.0),
            (1.0, most),
            (3.0, 1.0),
            (3.0, most),
            (10.0, 1.0),
            (10.0, most),
        ] {
            // Kubernetes' algorithm within the rule's policies, without the delay that only slows its way down.
            let mut fewest = most;
            for step in 0..24 {
                let ratio = gauge(worth * recommended / replicas) / target;
                if (ratio - 1.0).abs() > 0.1 {
                    replicas = (replicas * ratio)
                        .ceil()
                        .clamp(replicas - fewer, 2.0 * replicas)
                        .min(most);
                }
                fewest = if step > 16 {
                    fewest.min(replicas)
                } else {
                    replicas
                };
            }
            println!(
                "{}: {worth} replicas' worth on {fewest} to {replicas}",
                case.name
            );
            assert!(
                case.carries(candidate, slo)(worth * recommended / fewest, 20_000),
                "{}: {worth} on {fewest}",
                case.name
            );
            assert!(
                replicas <= 1.2 * worth + 1.0,
                "{}: {worth} on {replicas}",
                case.name
            );
        }
    }
}

#[test]
fn a_variable_of_the_shell_stays_a_reference() {
    let scratch = Scratch::with(QUICK).set("SCRATCH", "/made-up");
    scratch
        .sweep(&format!(
            "{ONE} --set 'server.env.VLLM_LOGGING_PREFIX=${{SCRATCH}}/hf'"
        ))
        .exits(0);
    let manifest = scratch.read("out/deploy/kubernetes.yaml");
    assert!(
        manifest.contains(r#"key: "SCRATCH""#) && manifest.contains(r#""$(SCRATCH)/hf""#),
        "{manifest}"
    );
    assert!(
        scratch
            .read("out/deploy/compose.yaml")
            .contains(r#""${SCRATCH:?}/hf""#)
    );
}

#[test]
fn the_manifests_survive_production() {
    let scratch = Scratch::with(QUICK);
    let capacity = "--set 'capacity={target-rate: 100, headroom: 25%, spare-replicas: 2}'";
    let server =
        "--set server.env.HF_HOME=/home/someone/hf --set server.args.kv-offloading-size=40";
    scratch
        .sweep(&format!("{ONE} {capacity} {server}"))
        .exits(0);
    let [deployment, rule, monitor, compose] = ["kubernetes", "autoscaler", "monitor", "compose"]
        .map(|name| documents(&scratch, &format!("out/deploy/{name}.yaml")).remove(0));
    let pod = &deployment["spec"]["template"];
    let (container, number) = (&pod["spec"]["containers"][0], |it: &Value| {
        it.as_str().unwrap().parse::<f64>().unwrap()
    });

    let words = container["args"].as_array().unwrap();
    let drain_s = number(
        &words[1 + words
            .iter()
            .position(|it| it == "--shutdown-timeout")
            .unwrap()],
    );
    let sleep_s = number(&container["lifecycle"]["preStop"]["exec"]["command"][1]);
    assert!(pod["spec"]["terminationGracePeriodSeconds"].as_f64() > Some(sleep_s + drain_s));
    assert!(compose["services"]["vllm-m"]["stop_grace_period"].is_string());
    assert_eq!(
        deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"],
        1
    );
    assert_eq!(pod["spec"]["volumes"][0]["emptyDir"]["sizeLimit"], "42Gi");
    assert_eq!(container["resources"]["requests"]["memory"], "52Gi");
    assert_eq!(container["volumeMounts"][1]["mountPath"], "/root/.cache");
    assert_eq!(scratch.files_holding("out/deploy", "/home/someone"), "");
    assert!(
        scratch
            .read("out/deploy/kubernetes.yaml")
            .contains("are left out: HF_HOME.")
    );
    assert_eq!(
        monitor["spec"]["selector"]["matchLabels"],
        pod["metadata"]["labels"]
    );

    let (rule, operation) = (&rule["spec"], &scratch.json("out/result.json")["operation"]);
    assert_eq!(
        [&rule["minReplicaCount"], &rule["fallback"]["replicas"]],
        [3, 5]
    );
    assert_eq!(rule["triggers"][0]["metadata"]["ignoreNullValues"], "false");
    let room = operation["mean_requests"].as_f64().unwrap()
        / number(&rule["triggers"][0]["metadata"]["threshold"]);
    assert!((room / (1.1 * 1.25) - 1.0).abs() < 0.02, "{room}");
}

#[test]
#[ignore = "needs the models of KEDA's and the Prometheus Operator's schemas beside vllm-router"]
fn the_custom_resources_follow_their_published_schemas() {
    let scratch = Scratch::with(QUICK);
    scratch.sweep(ONE).exits(0);
    let router = std::path::PathBuf::from(std::env::var("SERVETUNE_TEST_ROUTER").unwrap());
    let python = router.with_file_name("python").display().to_string();
    let resources = [
        (
            "autoscaler",
            "keda.v1alpha1",
            "ScaledObject",
            "failureThreshold",
        ),
        (
            "monitor",
            "prometheus_operator.v1",
            "PodMonitor",
            "interval",
        ),
    ];
    for (file, module, kind, key) in resources {
        let script = format!(
            "import sys; from cloudcoil.models.{module} import {kind}; {kind}.model_validate_json(sys.argv[1], extra='forbid')"
        );
        let check = |object: String| scratch.launch(&python, &["-c", &script, &object]).wait();
        let object = documents(&scratch, &format!("out/deploy/{file}.yaml"))[0].to_string();
        check(object.replace(key, "misspelt"))
            .exits(1)
            .says("misspelt");
        check(object).exits(0);
    }
}
