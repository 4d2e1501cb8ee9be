//! The `slo` sections.

use anyhow::{Result, bail};
use serde_json::Value;

use super::node::{Node, canonical_key};
use super::units;
use crate::domain::{Class, Limit, Metric, Slo, Statistic, text};
use crate::workload::{Length, WorkloadSpec};

/// Adds the limits to `slo`, for `class` or for the class that stands before a key, as in `chat.p95-ttft`.
pub fn slo(node: &Node, mut slo: Slo, class: Option<Class>) -> Result<Slo> {
    let mut seen = Vec::new();
    for (typed, node) in node.entries()? {
        let named = slo
            .classes
            .iter()
            .find_map(|class| Some((*class, typed.strip_prefix(&class.qualify(""))?)));
        let (class, key) = named.map_or((class, canonical_key(typed)), |(class, key)| {
            (Some(class), canonical_key(key))
        });
        if key == "error-rate" && class.is_some() {
            return Err(node.error(
                "the error rate is that of all requests; move it to the `slo` above the mix",
            ));
        } else if key == "error-rate" {
            slo.error_rate = if node.is_null() {
                Slo::default().error_rate
            } else {
                node.share(0.0005..=0.2)?.min(1.0)
            };
            continue;
        }
        let parts = key.trim_end_matches("-ms").split_once('-');
        let Some((statistic, metric)) = parts
            .and_then(|(statistic, metric)| Statistic::parse(statistic).zip(Metric::parse(metric)))
        else {
            let usual = [
                "p99-e2el",
                "p95-ttft",
                "p99-ttft",
                "p99-tpot",
                "p99-itl",
                "median-ttft",
                "mean-tpot",
                "error-rate",
            ];
            let nearest = text::nearest(&key, usual)
                .map(|key| format!("did you mean `{key}`? "))
                .unwrap_or_default();
            return Err(node.error(format!(
                "unknown key; {nearest}A limit is (pNN, median or mean)-(ttft, tpot, itl or e2el)"
            )));
        };
        let mut limit = Limit {
            statistic,
            metric,
            max_ms: 0.0,
            class,
        };
        if seen.contains(&limit.key()) {
            return Err(node.error("this limit is given twice; keep one"));
        }
        seen.push(limit.key());
        slo.limits.retain(|other| other.key() != limit.key());
        if !node.is_null() {
            let seconds = node.read("a time such as 500ms or 1.5s", |text| {
                units::seconds(text, 1e-3).filter(|seconds| *seconds > 0.0)
            })?;
            limit.max_ms = text::significant(seconds * 1e3, 9);
            slo.set(limit);
        }
    }
    Ok(slo)
}

/// A warning for each limit under `node` that has no unit, and would be too short in milliseconds.
pub fn bare_seconds(node: &Node) -> Vec<String> {
    let doubt = |(key, limit): &(String, Node)| {
        let too_short_ms = match Metric::parse(canonical_key(key).rsplit('-').next()?)? {
            Metric::E2el => 30.0,
            Metric::Ttft => 5.0,
            Metric::Tpot | Metric::Itl => 1.0,
        };
        let number = units::number(&limit.text().ok()?).filter(|number| *number <= too_short_ms)?;
        Some(
            limit
                .error(format!(
                    "{number} is read as {number} ms; if you mean seconds, write {number}s"
                ))
                .to_string(),
        )
    };
    let within = |(key, child): &(String, Node)| match child.entries() {
        Ok(limits) if canonical_key(key) == "slo" => limits.iter().filter_map(doubt).collect(),
        _ => bare_seconds(child),
    };
    node.entries()
        .unwrap_or_default()
        .iter()
        .flat_map(within)
        .collect()
}

/// Applies `--slo KEY=VALUE` options to a budget. The value `null` removes a limit.
pub fn override_slo(spec: &WorkloadSpec, budget: &Slo, assignments: &[String]) -> Result<Slo> {
    let budget = assignments
        .iter()
        .try_fold(budget.clone(), |budget, assignment| {
            let (key, value) = assignment.split_once(['=', ':']).ok_or_else(|| {
                anyhow::anyhow!("--slo takes KEY=VALUE, such as --slo p99-e2el=300ms")
            })?;
            slo(
                &Node::parse(&format!("{}: {value}", Value::from(key)), "--slo")?,
                budget,
                None,
            )
        })?;
    match unmeasurable(spec, &budget) {
        Some(problem) => bail!("--slo: {problem}"),
        None => Ok(budget),
    }
}

/// Why one of the limits could never be judged.
pub fn unmeasurable(spec: &WorkloadSpec, slo: &Slo) -> Option<String> {
    slo.limits.iter().find_map(|limit| {
        let covered = || spec.classes().zip(0..).filter(|(_, index)| limit.covers(*index)).map(|(class, _)| class);
        let is_between_tokens = matches!(limit.metric, Metric::Tpot | Metric::Itl);
        if limit.metric != Metric::E2el && covered().any(|class| !class.generates()) {
            Some(format!("embeddings and scores come whole, so there is no {} to judge; limit e2el instead", limit.key()))
        } else if is_between_tokens && covered().all(|class| class.output == Some(Length::Between(1, 1))) {
            Some(format!("with one output token there is no {} to judge; raise output-len or drop that limit", limit.key()))
        } else {
            None
        }
    })
}
