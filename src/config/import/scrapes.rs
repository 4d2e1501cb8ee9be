//! A sweep file for the traffic that one scrape of `/metrics` has counted, or that came between two.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};

use super::footprint;
use crate::config::file::MOST_GROUPS;
use crate::config::node::read_text_up_to;
use crate::config::read_lengths::LONGEST;
use crate::config::yaml_text::{self as yaml, section};
use crate::domain::EngineName;
use crate::domain::{EngineLimits, text};
use crate::engine::scrape::{Lengths, OUTPUTS, PROMPTS, Scrape, as_page};
use crate::workload::{Length, Prefix, WorkloadSpec};

/// One engine's page has about 60 kB.
const MOST_MIB: u64 = 64;

const UNKNOWN: &str = "\
# What histograms cannot tell, and what is assumed in its place:
# - Lengths within a bucket: they are spread evenly, over the part of it that gives the true mean.
# - Whether long prompts get long answers: they are drawn independently.
# - Bursts and peaks: arrivals are Poisson, and a rate is the mean between two scrapes.
# - What the cache hits come from: shared prefixes stand for them, so a larger cache gains little. If they are
#   conversations, use `conversations`.
";

pub fn page(path: &Path) -> Result<String> {
    as_page(read_text_up_to(path, MOST_MIB)?).with_context(|| path.display().to_string())
}

fn read(path: &Path) -> Result<Scrape> {
    let text = page(path)?;
    ensure!(
        Scrape::is_one(&text),
        "{} has none of vLLM's metrics; save them with `curl URL/metrics`",
        path.display()
    );
    Scrape::parse(&text).with_context(|| path.display().to_string())
}

/// With the source of the figure. It is negative if the second came first.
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
    Some((times[1] - times[0], source)).filter(|(seconds, _)| seconds.abs() >= 1.0)
}

/// What was counted between two scrapes, and the seconds that this took.
fn between(
    files: [&Path; 2],
    scrapes: [&Scrape; 2],
) -> Result<(Scrape, Option<(f64, &'static str)>)> {
    let (span, [first, second]) = (seconds_between(files, scrapes), scrapes);
    let is_reversed = span.is_some_and(|(seconds, _)| seconds < 0.0);
    // Counts alone cannot give the order, because a restart looks like two scrapes that were swapped.
    let counted = match first.is_of_same_start(second) {
        Some(false) => None,
        Some(true) => second.since(first).or(first.since(second)),
        None if is_reversed => first.since(second),
        None => second.since(first),
    };
    let counted = counted.with_context(|| {
        format!(
            "{} does not go on from {}, so a server was restarted, added or replaced; import the later one alone. \
             If they are only in the wrong order, `touch` the later one",
            files[usize::from(!is_reversed)].display(),
            files[usize::from(is_reversed)].display()
        )
    })?;
    Ok((
        counted,
        span.map(|(seconds, source)| (seconds.abs(), source)),
    ))
}

/// `interval_s` is the time between two scrapes.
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
    let (counted, span) = match &scrapes[..] {
        [(first_file, first), (second_file, second)] => {
            let (counted, span) = between([first_file, second_file], [first, second])?;
            let given = interval_s.map(|seconds| (seconds, "as given"));
            (counted, Some(given.or(span)))
        }
        _ => (scrapes.remove(0).1, None),
    };
    let [prompts, outputs] = [PROMPTS, OUTPUTS].map(|name| counted.lengths(name).with_context(|| match counted.engine {
        EngineName::Vllm => format!("the histogram vllm:{name} is missing or cut short; save the whole page, from a server without --disable-log-stats"),
        EngineName::Sglang => "a histogram of the requests' lengths is missing or cut short; save the whole page, after the server has had traffic".to_owned(),
    }));
    let (prompts, outputs) = (prompts?, outputs?);
    ensure!(
        prompts.requests > 0.0 && outputs.requests > 0.0,
        "no request was counted; scrape again after the server has had traffic"
    );

    // A page is not written in one instant, so the two may differ by a few.
    ensure!(
        (prompts.requests - outputs.requests).abs() <= 20.0 + 0.02 * prompts.requests,
        "the metrics count {} prompts and {} answers, so a page is cut short; save it again",
        prompts.requests,
        outputs.requests
    );
    let mean = |lengths: &Lengths| lengths.tokens / lengths.requests;
    let line = |key: &str, lengths: &Lengths, ranges: &[Range]| {
        format!(
            "{key}: {} # mean {}",
            shares(ranges),
            text::figure(mean(lengths))
        )
    };
    let answers = ranges(&outputs, mean(&prompts));
    let longest_answer = answers.last().map_or(0.0, |range| range.high);
    let questions = ranges(&prompts, longest_answer);
    let mut workload = vec![line("input-len", &prompts, &questions)];
    workload.push(if outputs.tokens > 0.0 {
        line("output-len", &outputs, &answers)
    } else {
        "api: embeddings # nothing was generated; or rerank".to_owned()
    });
    let spec = WorkloadSpec {
        input: Some(length(&questions)),
        output: Some(length(&answers)),
        ..WorkloadSpec::default()
    };
    workload.extend(cache_lines(&counted, spec, mean(&prompts)));
    let capacity = match span {
        Some(Some((seconds, source))) => section("capacity", &[format!("target-rate: {} # over {}, {source}", text::significant(prompts.requests / seconds, 4), text::duration(seconds))]),
        Some(None) => "# The files do not show the time between them, so there is no rate; give --interval, as in --interval 10m.\n".to_owned(),
        None => "# One scrape gives no rate. Import two, for the traffic between them.\n".to_owned(),
    };
    let engine = counted.engine;
    let server = section(
        "server",
        &Vec::from_iter((!engine.is_default()).then(|| format!("engine: {}", engine.key()))),
    );
    Ok(format!(
        "# From {} in {engine}'s metrics.\n{UNKNOWN}model: {}\n{server}{}{capacity}# Add your budget, as in `slo: {{p95-e2el: 5s}}`, and `sweep: auto` to tune the flags.\n",
        text::count(prompts.requests as usize, "request"),
        model.or(served).map_or(
            "MODEL # the metrics name no model: put yours here".to_owned(),
            yaml::text
        ),
        section("workload", &workload)
    ))
}

fn cache_lines(counted: &Scrape, spec: WorkloadSpec, mean_prompt: f64) -> Vec<String> {
    let Some((local, external)) = counted.hit_shares() else {
        return vec!["# The metrics have no hit rate of the prefix cache; add cache-hit-pct if prompts share text.".to_owned()];
    };
    if local + external < 0.005 {
        return Vec::new();
    }
    let (block_size, kv_tokens) = counted
        .cache()
        .map_or((None, None), |cache| (cache.block_size, cache.tokens));
    let block_size = block_size.unwrap_or(16).max(1);
    let held = kv_tokens.map_or(1.0, |_| footprint::HELD);
    // Only whole blocks hit, so a prefix loses half of one.
    let percent =
        100.0 * ((local + external) / held + f64::from(block_size) / 2.0 / mean_prompt).min(1.0);
    let mut hit = format!("{:.1}% hit, in whole blocks", 100.0 * local);
    hit.extend(
        (external > 0.0)
            .then(|| format!(", and {:.1}% more in an external cache", 100.0 * external)),
    );
    let groups = match kv_tokens {
        Some(tokens) => {
            let limits = EngineLimits { kv_tokens: Some(tokens), block_size, ..EngineLimits::default() };
            let spec = WorkloadSpec { prefix: Prefix::Percent(percent), ..spec };
            let groups = footprint::prefix_groups(&spec, limits, local, MOST_GROUPS);
            format!("prefix-groups: {groups} # as many as give those hits in its KV cache of {tokens} tokens")
        }
        None => "# The metrics lack the size of the KV cache, so this is one prefix, which no cache loses; set prefix-groups.".to_owned(),
    };
    vec![format!("cache-hit-pct: {percent:.1}% # {hit}"), groups]
}

fn length(ranges: &[Range]) -> Length {
    let share = |range: &Range| ((range.low as u32, range.high as u32), range.share);
    Length::Shares(ranges.iter().map(share).collect())
}

struct Range {
    low: f64,
    high: f64,
    share: f64,
}

/// The buckets as ranges, all narrowed towards the same end by as much as gives the true mean. `reserved` tokens of
/// the context are for the other side of the request.
fn ranges(lengths: &Lengths, reserved: f64) -> Vec<Range> {
    let (mut ranges, mut low) = (Vec::<Range>::new(), 1.0f64);
    let mean = lengths.tokens / lengths.requests;
    for (end, requests) in &lengths.buckets {
        let share = requests / lengths.requests;
        let high = if end.is_finite() {
            end.floor()
        } else {
            // The open bucket ends at the context. That is taken to be the next power of two, so that the workload fits
            // it, unless the mean calls for more. It is below the next of 1, 2, 5.
            let others: f64 = ranges
                .iter()
                .map(|it| it.share * it.low.midpoint(it.high))
                .sum();
            let needed = 2.0 * (mean - others) / share - low;
            (low.log2().ceil().exp2() - reserved)
                .max(needed)
                .min(2.5 * low)
        }
        .clamp(low, LONGEST.into());
        ranges.extend((share > 0.0).then_some(Range { low, high, share }));
        low = (end.floor() + 1.0).min(LONGEST.into());
    }
    let least: f64 = ranges.iter().map(|it| it.low * it.share).sum();
    let most: f64 = ranges.iter().map(|it| it.high * it.share).sum();
    let place = ((mean - least) / (most - least).max(1e-9)).clamp(0.0, 1.0);
    for range in &mut ranges {
        [range.low, range.high] = [2.0 * place - 1.0, 2.0 * place]
            .map(|part| (range.low + part.clamp(0.0, 1.0) * (range.high - range.low)).round());
    }
    ranges
}

fn shares(ranges: &[Range]) -> String {
    let entry = |range: &Range| {
        format!(
            "{}: {}%",
            Length::Between(range.low as u32, range.high as u32),
            text::significant(100.0 * range.share, 4)
        )
    };
    format!(
        "{{{}}}",
        ranges.iter().map(entry).collect::<Vec<_>>().join(", ")
    )
}
