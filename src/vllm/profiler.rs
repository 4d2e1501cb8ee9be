//! Switching the torch profiler on.

use crate::domain::Candidate;

/// Release 0.13 replaced the variable by a flag.
pub fn enable_profiler(candidate: &mut Candidate, version: Option<&str>, dir: String) {
    let parts = version.into_iter().flat_map(|version| version.split('.'));
    let release: Vec<u32> = parts.map_while(|part| part.parse().ok()).collect();
    if matches!(release[..], [0, 2..13, ..]) {
        candidate
            .env
            .insert("VLLM_TORCH_PROFILER_DIR".to_owned(), dir);
    } else {
        let config = serde_json::json!({"profiler": "torch", "torch_profiler_dir": dir});
        candidate.flags.insert("profiler-config".to_owned(), config);
    }
}
