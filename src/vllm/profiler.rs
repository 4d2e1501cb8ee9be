//! Switching the torch profiler on.

use super::version::Version;
use crate::domain::Candidate;

/// Release 0.13 replaced the variable by a flag.
pub fn enable_profiler(candidate: &mut Candidate, version: Option<&str>, dir: String) {
    if Version::of(version).is_before(13) {
        candidate
            .env
            .insert("VLLM_TORCH_PROFILER_DIR".to_owned(), dir);
    } else {
        let config = serde_json::json!({"profiler": "torch", "torch_profiler_dir": dir});
        candidate.flags.insert("profiler-config".to_owned(), config);
    }
}
