//! The environment variables of the engines, and of the libraries under them.

/// They choose a server's GPUs. On ROCm, vLLM refuses to start if the two differ.
pub const DEVICES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];

/// How the variables of the libraries begin that decide a server's speed or memory.
const LIBRARIES: &str = "NCCL_ RCCL_ NVSHMEM_ UCX_ GLOO_ FI_EFA_ FI_PROVIDER PYTORCH_ TORCH_ TORCHINDUCTOR_ TORCHDYNAMO_ TRITON_ \
    CUDA_ CUBLAS_ CUDNN_ HIP_ HSA_ AITER_ MIOPEN_ FLASHINFER_ DG_ OMP_ KMP_ MKL_ OPENBLAS_ TOKENIZERS_ RAYON_ SAFETENSORS_ LMCACHE_ \
    XLA_ LIBTPU_ MALLOC_ LD_PRELOAD NVIDIA_TF32_OVERRIDE";
/// How the names end that describe a machine or an installation, and are no setting to take to another.
const LOCAL: &str = "_VISIBLE_DEVICES _DEVICE_ORDER _VERSION _HOME CUDA_PATH CUDA_ROOT HIP_PATH _ARCH_LIST VLLM_PORT SGLANG_PORT _HOST_IP \
    _SERVER_DEV_MODE _API_KEY _USAGE_SOURCE _IMAGE_TAG _BUILD_COMMIT _BUILD_PIPELINE _BUILD_URL";
/// How the names of an engine's own variables end where the value is a word or a path.
const TEXT_ENDINGS: &str = "_BACKEND _LEVEL _METHOD _PATH _ROOT _DIR _CACHE _FOLDER _PARTITION _BIND _DEVICE _PRECISION _PLUGINS \
    _TRANSPORT _KERNEL _KERNELS _DTYPE _QUANT _REQUANT _QUANTIZATION _STRATEGY _CONFIG _TYPE _WARMUP _OPS _LAYOUT _FORMAT _MODE _IP \
    _HOST _STREAM _COLOR _PADDING _LOGGING_PREFIX";
/// Other variables that only say where files are.
const PLACES: &str = "PATH LD_LIBRARY_PATH PYTHONPATH HOME TMPDIR XDG_CACHE_HOME CUDA_HOME HF_HOME HF_HUB_CACHE \
    HUGGINGFACE_HUB_CACHE TRANSFORMERS_CACHE HF_ENDPOINT TIKTOKEN_ENCODINGS_BASE TZ LANG LC_ALL CUDA_VISIBLE_DEVICES";

pub fn is_own(name: &str) -> bool {
    name.starts_with("VLLM_") || name.starts_with("SGLANG_")
}

/// The variables that hold a server's keys. The engine itself reads only the `first`.
pub fn api_keys(first: &str, count: usize) -> impl Iterator<Item = String> {
    (1..=count).map(move |place| {
        if place == 1 {
            first.to_owned()
        } else {
            format!("{first}_{place}")
        }
    })
}

fn is_of_library(name: &str) -> bool {
    LIBRARIES.split(' ').any(|start| name.starts_with(start))
}

/// Whether the engine reads it, so that it belongs to what was measured.
pub fn affects_engine(name: &str) -> bool {
    (is_own(name) || is_of_library(name)) && !LOCAL.split(' ').any(|end| name.ends_with(end))
}

/// Whether it is known to hold a setting's name or a path.
pub fn holds_plain_text(name: &str) -> bool {
    is_of_library(name)
        || PLACES.split(' ').any(|known| known == name)
        || (is_own(name) && TEXT_ENDINGS.split(' ').any(|end| name.ends_with(end)))
}

/// Whether it names files of the machine on which it was set, which another machine or a container lacks.
pub fn names_a_place(name: &str, value: &str) -> bool {
    let is_place = PLACES.split(' ').any(|known| known == name)
        && !["HF_ENDPOINT", "TZ", "LANG", "LC_ALL"].contains(&name);
    is_place || value.starts_with(['/', '~']) || value.starts_with("./")
}
