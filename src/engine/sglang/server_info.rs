//! SGLang's `/server_info`, which has every flag as it was resolved.

use serde_json::Value;

use super::{command_line, features, names};
use crate::domain::{Candidate, ServerInfo, text};
use crate::engine::Knob;

pub fn read(reply: &Value) -> ServerInfo {
    let whole = |value: &Value| u32::try_from(value.as_u64()?).ok().filter(|it| *it > 0);
    let size = |name: &str| whole(&reply[name]).unwrap_or(1);
    let ranks = size("dp_size").saturating_mul(size("attn_dp_size"));
    let replicas = if reply["enable_dp_attention"] == true {
        1
    } else {
        size("dp_size")
    };
    let of_all = |each: Option<u32>| each?.checked_mul(ranks);
    let cap = &reply["internal_states"][0]["effective_max_running_requests_per_dp"];
    let graphs = &reply["cuda_graph_config"];
    let has_graphs = |phase: &str| {
        graphs[phase]["backend"]
            .as_str()
            .is_some_and(|it| it != "disabled")
    };
    let verified = whole(&reply["speculative_num_draft_tokens"])
        .filter(|_| reply["speculative_algorithm"].is_string());
    let kv_tokens = reply["max_total_num_tokens"].as_u64().filter(|it| *it > 0);
    ServerInfo {
        max_seqs: of_all(whole(cap)).or(whole(&reply["max_running_requests"])),
        max_tokens: of_all(
            whole(&reply["chunked_prefill_size"]).or(whole(&reply["max_prefill_tokens"])),
        ),
        kv_tokens: kv_tokens.map(|each| each.saturating_mul(ranks.into())),
        block_size: whole(&reply["page_size"]),
        ranks,
        replica_gpus: whole(&reply["tp_size"])
            .map(|it| it.saturating_mul(size("pp_size")).saturating_mul(replicas)),
        drafts: verified.map_or(0, |it| (it - 1).min(1 << 10)),
        unusual_graph: whole(&graphs["prefill"]["max_bs"]).filter(|_| has_graphs("prefill")),
        graphless: graphs.is_object() && !has_graphs("prefill") && !has_graphs("decode"),
        // Unless it is told otherwise it serves high values first, and the performance model knows only vLLM's order.
        by_priority: reply["enable_priority_scheduling"] == true
            && reply["schedule_low_priority_values_first"] == true,
        scheduling: reply["enable_mixed_chunk"]
            .as_bool()
            .map(features::scheduling),
        device: reply["device"]
            .as_str()
            .map(|device| text::excerpt(device, 20)),
        ..ServerInfo::default()
    }
}

pub fn ignored_knob(reply: &Value, candidate: &Candidate) -> Option<(Knob, u64, u64)> {
    let given = command_line::spelled(&candidate.flags);
    // Ranks of attention report their part of the tokens.
    let is_divided =
        reply["attn_dp_size"].as_u64() > Some(1) || reply["enable_dp_attention"] == true;
    let knobs = [
        Knob::MaxSeqs,
        Knob::MaxTokens,
        Knob::TensorParallel,
        Knob::PipelineParallel,
        Knob::DataParallel,
    ];
    let mut each = knobs.into_iter().filter_map(|knob| {
        let name = names::own_name(knob.key());
        let usual = Knob::PARALLELISM.contains(&knob).then_some(1);
        let asked = given.get(name).and_then(Value::as_u64).or(usual)?;
        let reported = reply[name.replace('-', "_")].as_u64()?;
        (!is_divided || ![Knob::MaxTokens, Knob::DataParallel].contains(&knob))
            .then_some((knob, asked, reported))
    });
    each.find(|(_, asked, reported)| asked != reported)
}
