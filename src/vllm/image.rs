//! vLLM's container images, and what a deployment of one needs to know.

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

impl Image {
    pub fn of(version: Option<&str>, device: Option<&str>) -> Image {
        let (release, build) = version.map_or(("", ""), |version| {
            version.split_once('+').unwrap_or((version, ""))
        });
        let (suffix, resource) = match device {
            Some("cpu") => ("-cpu", None),
            _ if build.contains("rocm") => ("-rocm", Some("amd.com/gpu")),
            _ => ("", Some("nvidia.com/gpu")),
        };
        let is_exact = release.split('.').all(|part| part.parse::<u32>().is_ok());
        let tag = if is_exact {
            format!("v{release}")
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
