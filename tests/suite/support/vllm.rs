//! Real vLLM on a CPU, as `examples/cpu/install-vllm.sh` installs it into the folder that `SERVETUNE_TEST_VLLM` names.

use super::{Running, Scratch, free_port, page, wait_until};

pub const FLAGS: &str = "--load-format dummy --dtype float32 --enforce-eager --max-model-len 1024 \
     --kv-cache-memory-bytes 268435456 --distributed-executor-backend uni";

fn installation() -> String {
    std::env::var("SERVETUNE_TEST_VLLM")
        .expect("SERVETUNE_TEST_VLLM names the folder that install-vllm.sh filled")
}

pub fn model() -> String {
    format!("{}/tiny-llama", installation())
}

/// A folder with a model's weights, its tokenizer and `more` of its files. They are fetched one
/// by one, since a mirror of the hub may list one revision and serve another.
pub fn download(model: &str, more: &str) -> String {
    let folder = format!("{}/models/{model}", installation());
    let common = "config.json model.safetensors tokenizer.json tokenizer_config.json special_tokens_map.json";
    for file in common.split(' ').chain(more.split_whitespace()) {
        let path = format!("{folder}/{file}");
        if !std::path::Path::new(&path).exists() {
            let fetched = std::process::Command::new("curl")
                .args([
                    "-fsSL",
                    "--retry",
                    "3",
                    "--create-dirs",
                    "--remove-on-error",
                    "-o",
                    &path,
                ])
                .arg(format!(
                    "https://huggingface.co/{model}/resolve/main/{file}"
                ))
                .status();
            assert!(fetched.unwrap().success(), "cannot fetch {file} of {model}");
        }
    }
    folder
}

pub fn program() -> String {
    format!("{}/bin/vllm", installation())
}

/// With `vllm` on PATH, and the example for the tiny model as sweep.yaml.
pub fn scratch() -> Scratch {
    let example = include_str!("../../../examples/cpu/tiny.yaml")
        .replace("../../target/vllm-cpu", &installation());
    Scratch::with(&example).set(
        "PATH",
        format!("{}/bin:{}", installation(), std::env::var("PATH").unwrap()),
    )
}

/// `arguments` follow `vllm serve`. Returns once the server is healthy, with its URL.
pub fn serve(scratch: &Scratch, arguments: &str) -> (Running, String) {
    serve_with(&program(), scratch, arguments)
}

pub fn serve_with(program: &str, scratch: &Scratch, arguments: &str) -> (Running, String) {
    let port = free_port();
    let mut server = scratch.launch(
        program,
        &shlex::split(&format!("serve {arguments} --host 127.0.0.1 --port {port}")).unwrap(),
    );
    let url = format!("http://127.0.0.1:{port}");
    wait_until("vLLM to start", || {
        assert!(server.is_alive(), "{}", server.stderr());
        page(&url, "/health").is_ok_and(|answer| answer.contains(" 200 "))
    });
    (server, url)
}
