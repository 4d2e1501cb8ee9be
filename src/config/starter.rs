//! A first sweep file for a model on this machine.

use super::yaml_text as yaml;
use crate::workload::model_files::ModelConfig;

/// `gpu_bytes` is the memory of one of the `gpus` GPUs.
pub fn starter(model: &str, config: &ModelConfig, gpus: usize, gpu_bytes: Option<u64>) -> String {
    let context = config.context.unwrap_or(2048).min(4096);
    let (input, output) = ((context / 2).clamp(1, 1024), (context / 4).clamp(1, 128));
    let known = config.context.map_or(
        "the model's own limit could not be read".to_owned(),
        |limit| format!("the model allows {limit}"),
    );
    let (seqs, tokens) = if gpus == 0 {
        ("[8, 32]", "[256, 1024]")
    } else {
        ("[64, 128, 256]", "[1024, 2048, 4096, 8192]")
    };
    let possible: Vec<u64> = [1, 2, 4, 8]
        .into_iter()
        .filter(|size| {
            *size <= gpus.max(1) as u64
                && config.attention_heads.is_none_or(|heads| heads % size == 0)
        })
        .collect();
    // A quarter of the memory is left for activations and the KV cache.
    let holds = |size: &u64| {
        config
            .weight_bytes
            .zip(gpu_bytes)
            .is_none_or(|(weights, each)| weights < 0.75 * (each * size) as f64)
    };
    let sizes: Vec<u64> = possible.iter().copied().filter(holds).take(2).collect();
    let parallelism = match sizes[..] {
        [1] => String::new(),
        [] => format!(
            "  tensor-parallel-size: {} # the weights may not fit these GPUs\n",
            yaml::list(possible.last())
        ),
        _ => {
            format!(
                "  tensor-parallel-size: {} # this machine has {gpus} GPUs; ranks are per GPU\n",
                yaml::list(sizes)
            )
        }
    };
    format!(
        "\
# Check this file with `servetune plan FILE`, then measure with `servetune run FILE`.
model: {model}

server:
  args: # flags for every candidate
    max-model-len: {context} # {known}

sweep: # every combination is a candidate; any flag of `vllm serve` can stand here
  max-num-seqs: {seqs}
  max-num-batched-tokens: {tokens}
{parallelism}
workload: # the answer holds for this traffic only; `dataset: FILE` replays yours
  input-len: {input}
  output-len: {output}
  cache-hit-pct: 0 # the share of each prompt that is a common prefix

slo: # all must hold; remove the section to maximise throughput
  p95-ttft: {ttft}
  p95-tpot: {tpot}

search:
  strategy: guided # `grid` measures every candidate
",
        model = yaml::text(model),
        ttft = if gpus == 0 { "10s" } else { "1s" },
        tpot = if gpus == 0 { "500ms" } else { "50ms" },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_model_gets_enough_gpus() {
        let config = ModelConfig {
            attention_heads: Some(64),
            weight_bytes: Some(140e9),
            ..ModelConfig::default()
        };
        assert!(starter("m", &config, 8, Some(80 << 30)).contains("tensor-parallel-size: [4, 8]"));
        assert!(starter("m", &config, 2, Some(80 << 30)).contains("may not fit"));
    }
}
