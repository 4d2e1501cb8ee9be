//! A sweep file for the traffic that one scrape of `/metrics` has counted, or that came between two.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};

use super::node::read_text_up_to;
use super::read_lengths::LONGEST;
use super::yaml_text::{self as yaml, section};
use crate::domain::text;
use crate::vllm::scrape::{Lengths, OUTPUTS, PROMPTS, Scrape};

/// One engine's page has about 60 kB.
pub const MOST_MIB: u64 = 64;

const UNKNOWN: &str = "\
# What histograms cannot tell, and what is assumed in its place:
# - Lengths within a bucket: they are spread evenly, over the part of it that gives the true mean.
# - Whether long prompts get long answers: they are drawn independently.
# - Bursts and peaks: arrivals are Poisson, and a rate is the mean between two scrapes.
# - What the cache hits come from: one shared prefix stands for them. If they are conversations, use `conversations`,
#   whose hits end when the cache is full.
";

fn read(path: &Path) -> Result<Scrape> {
    let text = read_text_up_to(path, MOST_MIB)?;
    ensure!(
        Scrape::is_one(&text),
        "{} has none of vLLM's metrics; save them with `curl URL/metrics`",
        path.display()
    );
    Scrape::parse(&text).with_context(|| path.display().to_string())
}

/// With the source of the figure.
fn seconds_between(files: [&Path; 2], scrapes: [&Scrape; 2]) -> Option<(f64, &'static str)> {
    let saved = |file: &Path| {
        Some(
            file.metadata()
                .ok()?
                .modified()
                .ok()?
                .duration_since(UNIX_EPOCH)
                .ok()?
                .as_secs_f64(),
        )
    };
    let (times, source) = match scrapes.map(|scrape| scrape.at_s) {
        [Some(earlier), Some(later)] => ([earlier, later], "by the samples' times"),
        _ => (
            [saved(files[0])?, saved(files[1])?],
            "by the files' dates; if they were copied, give --interval",
        ),
    };
    // Files that were copied together are less than a second apart.
    Some((times[1] - times[0], source)).filter(|(seconds, _)| *seconds >= 1.0)
}

/// `interval_s` is the time between two scrapes, which may come in either order.
pub fn sweep_file(
    files: &[PathBuf],
    model: Option<&str>,
    interval_s: Option<f64>,
) -> Result<String> {
    let mut scrapes = files
        .iter()
        .map(|file| Ok((file.as_path(), read(file)?)))
        .collect::<Result<Vec<_>>>()?;
    let models: Vec<String> = scrapes[0]
        .1
        .models()
        .into_iter()
        .map(str::to_owned)
        .collect();
    let served = match &models[..] {
        [] | [_] => models.first().map(String::as_str),
        _ if model.is_some_and(|model| models.iter().any(|name| name == model)) => model,
        _ => bail!(
            "the metrics are of several models; choose one with --model: {}",
            text::excerpt(&models.join(", "), 400)
        ),
    };
    scrapes
        .iter_mut()
        .for_each(|(_, scrape)| scrape.keep_model(served.unwrap_or_default()));
    let requests = |scrape: &Scrape| {
        scrape
            .lengths(PROMPTS)
            .map_or(0.0, |lengths| lengths.requests)
    };
    scrapes.sort_by(|a, b| requests(&a.1).total_cmp(&requests(&b.1)));
    let (counted, span) = match &scrapes[..] {
        [(earlier_file, earlier), (later_file, later)] => {
            let (dated, restarted) = (
                [*earlier_file, *later_file],
                "a counter is lower in the later scrape, so a server was restarted or replaced; import the later one alone",
            );
            let is_reversed = earlier.at_s > later.at_s && later.at_s.is_some();
            let counted = later
                .since(earlier)
                .filter(|_| !is_reversed)
                .context(restarted)?;
            (
                counted,
                Some(
                    interval_s
                        .map(|seconds| (seconds, "as given"))
                        .or(seconds_between(dated, [earlier, later])),
                ),
            )
        }
        _ => (scrapes.remove(0).1, None),
    };
    let [prompts, outputs] = [PROMPTS, OUTPUTS].map(|name| counted.lengths(name).with_context(|| format!("the histogram vllm:{name} is missing or cut short; save the whole page, from a server without --disable-log-stats")));
    let (prompts, outputs) = (prompts?, outputs?);
    ensure!(
        prompts.requests > 0.0 && outputs.requests > 0.0,
        "no request was counted; scrape again after the server has had traffic"
    );

    let mean = |lengths: &Lengths| lengths.tokens / lengths.requests;
    let line = |key: &str, lengths: &Lengths| {
        format!(
            "{key}: {} # mean {}",
            shares(lengths),
            text::figure(mean(lengths))
        )
    };
    let mut workload = vec![line("input-len", &prompts)];
    workload.push(if outputs.tokens > 0.0 {
        line("output-len", &outputs)
    } else {
        "api: embeddings # nothing was generated; or rerank".to_owned()
    });
    if let Some(hits) = counted.hit_share().filter(|hits| *hits >= 0.005) {
        // Only whole blocks hit, so a prefix loses half of one.
        let prefix = (hits + counted.block_size.unwrap_or(16.0) / 2.0 / mean(&prompts)).min(1.0);
        workload.push(format!(
            "cache-hit-pct: {:.1}% # {:.1}% hit, in whole blocks",
            100.0 * prefix,
            100.0 * hits
        ));
    }
    let capacity = match span {
        Some(Some((seconds, source))) => section("capacity", &[format!("target-rate: {} # over {}, {source}", text::significant(prompts.requests / seconds, 4), text::duration(seconds))]),
        Some(None) => "# The files do not show the time between them, so there is no rate; give --interval, as in --interval 10m.\n".to_owned(),
        None => "# One scrape gives no rate. Import two, for the traffic between them.\n".to_owned(),
    };
    Ok(format!(
        "# From {} in vLLM's metrics.\n{UNKNOWN}model: {}\n{}{capacity}# Add your budget, as in `slo: {{p95-e2el: 5s}}`, and `sweep: auto` to tune the flags.\n",
        text::count(prompts.requests as usize, "request"),
        model.or(served).map_or(
            "MODEL # the metrics name no model: put yours here".to_owned(),
            yaml::text
        ),
        section("workload", &workload)
    ))
}

/// The buckets as ranges, all narrowed towards the same end by as much as gives the true mean.
fn shares(lengths: &Lengths) -> String {
    let (mut ranges, mut low) = (Vec::new(), 1.0f64);
    for (end, requests) in &lengths.buckets {
        // The last bucket ends at the context, which is below the next of 1, 2, 5.
        let high = if end.is_finite() {
            end.floor()
        } else {
            2.5 * low
        }
        .clamp(low, LONGEST.into());
        ranges.extend((*requests > 0.0).then_some((low, high, requests / lengths.requests)));
        low = (end.floor() + 1.0).min(LONGEST.into());
    }
    let least: f64 = ranges.iter().map(|(low, _, share)| low * share).sum();
    let most: f64 = ranges.iter().map(|(_, high, share)| high * share).sum();
    let place =
        ((lengths.tokens / lengths.requests - least) / (most - least).max(1e-9)).clamp(0.0, 1.0);
    let range = |(low, high, share): &(f64, f64, f64)| {
        let [from, to] = [2.0 * place - 1.0, 2.0 * place]
            .map(|part| (low + part.clamp(0.0, 1.0) * (high - low)).round() as u32);
        format!(
            "{}: {}%",
            crate::workload::Length::Between(from, to),
            text::significant(100.0 * share, 4)
        )
    };
    format!(
        "{{{}}}",
        ranges.iter().map(range).collect::<Vec<_>>().join(", ")
    )
}
