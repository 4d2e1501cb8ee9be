//! What `plan` says of a workload.

use serde_json::json;

use crate::config::NamedWorkload;
use crate::domain::text;
use crate::stats::sample::{mean, quantile};
use crate::workload::dataset::{Dataset, Row};
use crate::workload::{Workload, WorkloadSpec};

const AT_START: &str = "checked at start";

fn distribution(dataset: &Dataset, length: fn(&Row) -> u32) -> String {
    let mut lengths: Vec<f32> = dataset.rows.iter().map(|row| length(row) as f32).collect();
    let average = mean(lengths.iter().map(|length| f64::from(*length))).unwrap_or(0.0);
    let marks = [
        ("min", 0.0),
        ("median", 0.5),
        ("p90", 0.9),
        ("p99", 0.99),
        ("max", 1.0),
    ];
    let marks = marks
        .map(|(name, share)| format!("{name} {:.0}", quantile(&mut lengths, share).unwrap_or(0.0)));
    format!("{}; mean {average:.1}", marks.join(", "))
}

fn recorded(dataset: &Dataset) -> Option<String> {
    if dataset.drawn_from.is_some() {
        return None;
    }
    let span_s = dataset.rows.last()?.at_s - dataset.rows.first()?.at_s;
    let rate = (dataset.rows.len() - 1) as f64 / span_s;
    (span_s > 0.0).then(|| {
        format!(
            "over {}, at {} req/s",
            text::duration(span_s),
            text::figure(rate)
        )
    })
}

/// If a cache were large enough to keep everything.
fn implied_hit_pct(workload: &Workload) -> f64 {
    let shapes = workload.long_run().shapes;
    let (hits, prompts) = shapes.iter().fold((0.0, 0.0), |sum, shape| {
        (
            sum.0 + f64::from(shape.shared.max(shape.history)),
            sum.1 + f64::from(shape.input),
        )
    });
    100.0 * hits / prompts
}

fn class_settings(spec: &WorkloadSpec, workload: Option<&Workload>) -> Vec<(&'static str, String)> {
    let (dataset, budget) = (
        workload.and_then(Workload::dataset),
        workload.and_then(Workload::budget),
    );
    let mut settings = match (dataset, budget) {
        (Some(dataset), _) => vec![
            ("dataset", dataset.summary()),
            ("input tokens", distribution(dataset, |row| row.input)),
            ("output tokens", distribution(dataset, |row| row.output)),
        ],
        (_, Some(budget)) => vec![("token budget", format!("{budget} = {}", budget.longest()))],
        _ => vec![("token budget", format!("{spec}; {AT_START}"))],
    };
    let groups = text::count(spec.prefix_groups as usize, "prefix group");
    let asked =
        (spec.asked_hit_pct() > 0.0).then(|| format!("{}%, in {groups}", spec.asked_hit_pct()));
    let implied = workload.filter(|it| {
        it.has_conversations()
            || dataset.is_some_and(|dataset| {
                dataset.has_text() || dataset.has_bare_blocks() || dataset.most_cached() > 0
            })
    });
    let adapters = spec
        .adapters
        .iter()
        .map(|(name, share)| format!("{name} {}%", text::figure(100.0 * share)));
    let optional = [
        ("recorded", dataset.and_then(recorded)),
        ("requests", Some(spec.to_string())),
        ("adapters", adapters.reduce(|a, b| format!("{a}, {b}"))),
        ("cache hits", asked),
        (
            "reusable",
            implied.map(|it| {
                format!(
                    "{:.1}% of the prompt tokens, if the cache keeps them",
                    implied_hit_pct(it)
                )
            }),
        ),
        (
            "api",
            workload.map(|workload| workload.api().route().to_owned()),
        ),
        (
            "ignore-eos",
            spec.generates().then(|| spec.ignore_eos.to_string()),
        ),
        (
            "extra body",
            (!spec.extra_body.is_empty()).then(|| json!(spec.extra_body).to_string()),
        ),
    ];
    settings.extend(
        optional
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    settings
}

pub fn settings(named: &NamedWorkload, workload: Option<&Workload>) -> Vec<(String, String)> {
    let mut settings = Vec::new();
    for (index, spec) in named.spec.classes().enumerate() {
        let class = named.spec.mix.get(index);
        let share = class.map(|class| ("share", format!("{}%", text::figure(100.0 * class.share))));
        let own = share.into_iter().chain(class_settings(
            spec,
            workload.map(|workload| &workload.classes()[index]),
        ));
        settings.extend(own.map(|(name, value)| {
            (
                class.map_or(name.to_owned(), |class| format!("{} {name}", class.name)),
                value,
            )
        }));
    }
    let common = [
        (
            "context",
            named
                .context
                .map_or(AT_START.to_owned(), |context| context.to_string()),
        ),
        ("arrivals", named.spec.arrivals.to_string()),
        (
            "budget",
            format!(
                "{}; at most {}% errors",
                named.slo,
                text::figure(100.0 * named.slo.error_rate)
            ),
        ),
    ];
    settings.extend(common.map(|(name, value)| (name.to_owned(), value)));
    settings
}
