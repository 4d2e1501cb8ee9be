//! Paced vLLM, as `tests/paced-vllm/install.sh` installs it into the folder that `SERVETUNE_TEST_PACED` names.

use super::Scratch;

pub const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/paced-vllm/bin/vllm");

pub fn installation() -> String {
    std::env::var("SERVETUNE_TEST_PACED")
        .expect("SERVETUNE_TEST_PACED names the folder that install.sh filled")
}

pub fn model() -> String {
    format!("{}/models/llama-8b", installation())
}

pub fn scratch() -> Scratch {
    Scratch::new().set("PACED_VENV", format!("{}/venv", installation()))
}
