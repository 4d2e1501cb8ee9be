//! The settings that servetune reasons about. Any other flag passes through as the user wrote it.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knob {
    Model,
    MaxSeqs,
    MaxTokens,
    LongPrefill,
    /// These two lower the first two without changing buffers, graphs or the key of the compile cache.
    ActiveSeqs,
    ScheduledTokens,
    QueueLimit,
    MaxLen,
    Memory,
    /// SGLang's share for the weights and the KV cache alone.
    StaticMemory,
    KvBytes,
    KvType,
    /// In GiB.
    KvOffload,
    ShutdownTimeout,
    TensorParallel,
    PipelineParallel,
    DataParallel,
    PrefillContextParallel,
    DecodeContextParallel,
    ExpertParallel,
    Eager,
    LargestGraph,
    /// What later releases have in its place.
    PrefillGraph,
    ChunkedPrefill,
    /// Whether SGLang decodes in the steps that prefill.
    MixedSteps,
    AsyncScheduling,
    PrefixCaching,
    Speculation,
    ApiServers,
    StreamInterval,
    Quantization,
    Dtype,
    Revision,
    Tokenizer,
    DownloadDir,
    RemoteCode,
    ServedName,
    ApiKey,
}

use Knob::*;

impl Knob {
    /// Those that can change on a running server.
    pub const LIMITS: [Knob; 3] = [MaxSeqs, MaxTokens, LongPrefill];
    /// Their product is a replica's number of GPUs.
    pub const PARALLELISM: [Knob; 4] = [
        TensorParallel,
        PipelineParallel,
        DataParallel,
        PrefillContextParallel,
    ];
    /// Those that say what is served and on which GPUs, and so hold for today's server on any engine.
    pub const PORTABLE: [Knob; 15] = [
        Model,
        MaxLen,
        TensorParallel,
        PipelineParallel,
        DataParallel,
        ExpertParallel,
        KvType,
        Quantization,
        Dtype,
        Revision,
        Tokenizer,
        DownloadDir,
        RemoteCode,
        ServedName,
        PrefixCaching,
    ];
    /// Those that may be written as `8k` or `8K`.
    pub const SIZES: [Knob; 4] = [MaxTokens, MaxLen, KvBytes, ScheduledTokens];

    /// Its key in a sweep file and in the results, which is vLLM's flag where it has one. Another engine translates it in `Engine::spelled`.
    pub const fn key(self) -> &'static str {
        match self {
            Model => "model",
            MaxSeqs => "max-num-seqs",
            MaxTokens => "max-num-batched-tokens",
            LongPrefill => "long-prefill-token-threshold",
            ActiveSeqs => "max-num-active-seqs",
            ScheduledTokens => "max-num-scheduled-tokens",
            QueueLimit => "max-num-queued-reqs",
            MaxLen => "max-model-len",
            Memory => "gpu-memory-utilization",
            StaticMemory => "mem-fraction-static",
            MixedSteps => "enable-mixed-chunk",
            RemoteCode => "trust-remote-code",
            KvBytes => "kv-cache-memory-bytes",
            KvType => "kv-cache-dtype",
            KvOffload => "kv-offloading-size",
            ShutdownTimeout => "shutdown-timeout",
            TensorParallel => "tensor-parallel-size",
            PipelineParallel => "pipeline-parallel-size",
            DataParallel => "data-parallel-size",
            PrefillContextParallel => "prefill-context-parallel-size",
            DecodeContextParallel => "decode-context-parallel-size",
            ExpertParallel => "enable-expert-parallel",
            Eager => "enforce-eager",
            LargestGraph => "max-cudagraph-capture-size",
            PrefillGraph => "compilation-config.max_prefill_cudagraph_capture_tokens",
            ChunkedPrefill => "enable-chunked-prefill",
            AsyncScheduling => "async-scheduling",
            PrefixCaching => "enable-prefix-caching",
            Speculation => "speculative-config",
            ApiServers => "api-server-count",
            StreamInterval => "stream-interval",
            Quantization => "quantization",
            Dtype => "dtype",
            Revision => "revision",
            Tokenizer => "tokenizer",
            DownloadDir => "download-dir",
            ServedName => "served-model-name",
            ApiKey => "api-key",
        }
    }

    /// For a candidate's name.
    pub fn label(self) -> &'static str {
        match self {
            MaxSeqs => "seqs",
            MaxTokens => "tokens",
            LongPrefill => "chunk",
            Memory | StaticMemory => "memory",
            MixedSteps => "mixed",
            KvType => "kv",
            TensorParallel => "tp",
            PipelineParallel => "pp",
            DataParallel => "dp",
            DecodeContextParallel => "dcp",
            ExpertParallel => "expert-parallel",
            Eager => "compiled",
            LargestGraph | PrefillGraph => "graphs",
            KvOffload => "offload",
            ChunkedPrefill => "chunked",
            AsyncScheduling => "async",
            PrefixCaching => "prefix-cache",
            Speculation => "speculate",
            ApiServers => "api",
            StreamInterval => "stream",
            Quantization => "weights",
            other => other.key(),
        }
    }

    /// The one of `knobs` that has this key.
    pub fn among(knobs: impl IntoIterator<Item = Knob>, key: &str) -> Option<Knob> {
        knobs.into_iter().find(|knob| knob.key() == key)
    }

    /// Whether the key is that of the sequence cap or of the tokens in a step, which the performance model knows.
    pub fn is_batch_limit(key: &str) -> bool {
        Knob::among([MaxSeqs, MaxTokens], key).is_some()
    }
}

impl AsRef<str> for Knob {
    fn as_ref(&self) -> &str {
        self.key()
    }
}

impl fmt::Display for Knob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())
    }
}

/// The flag itself, without the field that a dotted name sets.
pub fn head(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}
