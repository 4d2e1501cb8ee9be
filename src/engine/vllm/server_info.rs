//! vLLM's `/server_info`.

use serde_json::Value;

use crate::domain::{Candidate, ServerInfo, largest_graph, text};
use crate::engine::Knob;

pub fn read(reply: &Value) -> ServerInfo {
    let config = &reply["vllm_config"];
    let ranks = config["parallel_config"]["data_parallel_size"]
        .as_u64()
        .unwrap_or(1);
    let limit = |names: [&str; 2]| {
        let value = names
            .iter()
            .find_map(|name| config["scheduler_config"][name].as_u64())?;
        u32::try_from(value.checked_mul(ranks)?)
            .ok()
            .filter(|limit| *limit > 0)
    };
    let whole = |value: &Value| u32::try_from(value.as_u64()?).ok();
    let drafts = whole(&config["speculative_config"]["num_speculative_tokens"])
        .unwrap_or(0)
        .min(1 << 10);
    let (graphs, scheduler) = (&config["compilation_config"], &config["scheduler_config"]);
    let sizes = graphs["cudagraph_capture_sizes"]
        .as_array()
        .into_iter()
        .flatten();
    let largest = whole(&graphs["max_cudagraph_capture_size"]).or(sizes.filter_map(whole).max());
    let own = |name: &str| scheduler[name].as_u64().unwrap_or(u64::MAX);
    let usual = largest_graph(own("max_num_seqs"), drafts, None).min(own("max_num_batched_tokens"));
    let sizes = Knob::PARALLELISM
        .iter()
        .filter_map(|flag| whole(&config["parallel_config"][flag.key().replace('-', "_")]));
    ServerInfo {
        drafts,
        replica_gpus: sizes.reduce(u32::saturating_mul).filter(|gpus| *gpus > 0),
        // Sizes go in steps of up to 16. A server without graphs has no cliff to place.
        unusual_graph: largest
            .filter(|largest| *largest > 0 && u64::from(*largest).abs_diff(usual) >= 16),
        graphless: largest == Some(0)
            || graphs["cudagraph_mode"] == 0
            || graphs["cudagraph_mode"] == "NONE",
        can_share_compilation: graphs["mode"].as_u64() > Some(0)
            && scheduler.get("max_num_active_seqs").is_some(),
        by_priority: scheduler["policy"] == "priority",
        device: config["device_config"]["device"]
            .as_str()
            .map(|device| text::excerpt(device, 20)),
        max_seqs: limit(["max_num_active_seqs", "max_num_seqs"]),
        max_tokens: limit(["max_num_scheduled_tokens", "max_num_batched_tokens"]),
        ..ServerInfo::default()
    }
}

pub fn ignored_knob(reply: &Value, candidate: &Candidate) -> Option<(Knob, u64, u64)> {
    let reported = |section: &str, flag: Knob| {
        reply["vllm_config"][section][flag.key().replace('-', "_")].as_u64()
    };
    let limits = [Knob::MaxSeqs, Knob::MaxTokens].map(|flag| {
        Some((
            flag,
            candidate.number(flag)?,
            reported("scheduler_config", flag)?,
        ))
    });
    let layout = Knob::PARALLELISM.map(|flag| {
        Some((
            flag,
            candidate.number(flag).unwrap_or(1),
            reported("parallel_config", flag)?,
        ))
    });
    // Each engine of a dense model may take itself for the only one.
    let is_ignored = |&(flag, asked, reported): &(Knob, u64, u64)| {
        asked != reported && (flag, reported) != (Knob::DataParallel, 1)
    };
    limits.into_iter().chain(layout).flatten().find(is_ignored)
}
