//! Real SGLang on a CPU, as `examples/cpu/install-sglang.sh` installs it into the folder that `SERVETUNE_TEST_SGLANG` names.

use super::{Running, Scratch, free_port, page, vllm, wait_until};

pub const FLAGS: &str = "--load-format dummy --dtype float32 --context-length 1024 --device cpu \
     --attention-backend torch_native --max-total-tokens 16384 --sleep-on-idle";

pub fn installation() -> String {
    std::env::var("SERVETUNE_TEST_SGLANG")
        .expect("SERVETUNE_TEST_SGLANG names the folder that install-sglang.sh filled")
}

/// With both engines on PATH, and the example that compares them as sweep.yaml.
pub fn scratch() -> Scratch {
    let scratch = vllm::scratch();
    let example = include_str!("../../../examples/cpu/engines.yaml");
    scratch.write(
        "sweep.yaml",
        example.replace("../../target/vllm-cpu/tiny-llama", &vllm::model()),
    );
    let (_, path) = scratch.env.iter().find(|it| it.0 == "PATH").unwrap();
    let path = format!("{}/bin:{path}", installation());
    scratch.set("PATH", path)
}

/// `arguments` follow `sglang serve`. Returns once the server is ready, with its URL.
pub fn serve(scratch: &Scratch, arguments: &str) -> (Running, String) {
    let (port, meeting) = (free_port(), scratch.path("meeting"));
    let _ = std::fs::remove_file(&meeting);
    let line = format!(
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://{} GLOO_SOCKET_IFNAME=lo \
         sglang serve {arguments} --host 127.0.0.1 --port {port}",
        meeting.display()
    );
    let mut server = scratch.launch("env", &shlex::split(&line).unwrap());
    let url = format!("http://127.0.0.1:{port}");
    wait_until("SGLang to start", || {
        assert!(server.is_alive(), "{}", server.stderr());
        page(&url, "/ready").is_ok_and(|answer| answer.contains(" 200 "))
    });
    (server, url)
}
