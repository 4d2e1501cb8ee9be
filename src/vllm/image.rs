//! vLLM's container images, and what a deployment of one needs to know.

use super::version::Version;

pub const PORT: u16 = 8000;
pub const LOAD_GAUGES: [&str; 2] = ["vllm:num_requests_running", "vllm:num_requests_waiting"];
pub const KV_GAUGE: &str = "vllm:kv_cache_usage_perc";
/// The flag that turns requests away, and the first minor version that has it.
pub const QUEUE_LIMIT: (&str, u32) = ("max-num-queued-reqs", 35);

pub struct Image {
    pub name: String,
    /// Whether the version is that of a release, and so has a tag.
    pub is_exact: bool,
    /// Kubernetes' name for its GPUs.
    pub resource: Option<&'static str>,
}

fn repository(image: &str) -> &str {
    let last = image.rsplit('/').next().unwrap_or(image);
    last.split([':', '@']).next().unwrap_or(last)
}

/// Whether an image is one of vLLM's own, or a copy, whose entry point is `vllm serve`.
pub fn starts_vllm(image: &str) -> bool {
    let name = repository(image);
    name.starts_with("vllm-openai") || name.starts_with("vllm-cpu")
}

/// Whether it is vLLM's own, and not a copy or a build of someone's.
pub fn is_official(image: &str) -> bool {
    image
        .trim_start_matches("docker.io/")
        .starts_with("vllm/vllm-openai")
}

impl Image {
    pub fn of(version: Option<&str>, device: Option<&str>) -> Image {
        let version = Version::of(version);
        let (suffix, resource) = match device {
            Some("cpu") => ("-cpu", None),
            _ if version.build.contains("rocm") => ("-rocm", Some("amd.com/gpu")),
            _ => ("", Some("nvidia.com/gpu")),
        };
        let is_exact = version.is_release();
        let tag = if is_exact {
            format!("v{}", version.public)
        } else {
            "latest".to_owned()
        };
        Image {
            name: format!("vllm/vllm-openai{suffix}:{tag}"),
            is_exact,
            resource,
        }
    }
}
