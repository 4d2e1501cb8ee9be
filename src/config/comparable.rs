//! Whether two sweeps ask the same question.

use anyhow::{Result, ensure};
use serde_json::json;

use super::sweep::{NamedWorkload, Sweep};
use crate::domain::text;
use crate::workload::{Conversations, Length, Prompts, WorkloadSpec};

type Traits = Vec<(&'static str, String)>;

/// What makes a workload's rates what they are. A dataset counts by its rows, wherever it lies.
fn traffic_traits(workload: &NamedWorkload) -> Traits {
    let spec = &workload.spec;
    let length = |length: &Option<Length>| {
        length
            .as_ref()
            .map_or("unset".to_owned(), Length::to_string)
    };
    let room = workload
        .context
        .filter(|_| spec.fills_context())
        .map_or(String::new(), |context| format!(" of {context}"));
    // What `max-pause` cut shows in the dataset's rows.
    let turns = |spec: &WorkloadSpec| {
        let turns = spec.conversations.clone()?;
        Some(Conversations {
            max_pause_s: None,
            ..turns
        })
    };
    let classes = spec.mix.iter().map(|class| {
        (
            &class.name,
            class.share,
            WorkloadSpec {
                dataset: None,
                prompts: None,
                conversations: turns(&class.spec),
                ..class.spec.clone()
            },
        )
    });
    let kinds = json!({"conversations": turns(spec), "images": spec.images, "adapters": spec.adapters, "documents": spec.documents, "mix": classes.collect::<Vec<_>>()});
    let [body, kinds] = [json!(spec.extra_body), kinds].map(|mut value| {
        value.sort_all_objects();
        value
    });
    vec![
        ("input-len", length(&spec.input) + &room),
        ("output-len", length(&spec.output)),
        ("the kinds of request", kinds.to_string()),
        (
            "cache-hit-pct",
            format!(
                "{}% in {}",
                spec.asked_hit_pct(),
                text::count(spec.prefix_groups as usize, "group")
            ),
        ),
        (
            "dataset",
            workload
                .fingerprint
                .as_ref()
                .map_or("none".to_owned(), |rows| format!("rows {rows}")),
        ),
        (
            "api",
            spec.api
                .unwrap_or(crate::workload::Api::Completions)
                .route()
                .to_owned(),
        ),
        ("arrivals", spec.arrivals.to_string()),
        (
            "the fleet",
            workload
                .fleet
                .map_or("one replica alone".to_owned(), |fleet| {
                    format!(
                        "{} req/s under {} routing",
                        text::figure(fleet.rate),
                        fleet.routing.name()
                    )
                }),
        ),
        (
            "ignore-eos and extra-body",
            format!("{} and {body}", spec.ignore_eos),
        ),
    ]
}

fn all_traits(workload: &NamedWorkload) -> Traits {
    let mut traits = traffic_traits(workload);
    traits.extend([
        ("the budget", workload.slo.to_string()),
        (
            "error-rate",
            format!("{}%", text::figure(100.0 * workload.slo.error_rate)),
        ),
    ]);
    traits
}

/// The place in `new` of a workload of `old`. Where each has only one, its name does not matter.
pub fn counterpart(old: &Sweep, new: &Sweep, index: usize) -> Option<usize> {
    let alone = old.workloads.len() == 1 && new.workloads.len() == 1;
    new.workloads
        .iter()
        .position(|workload| alone || workload.name == old.workloads[index].name)
}

/// Where the sweep file leaves it open, has `new` make its prompts as `old` did, since the form changes the rate.
pub fn adopt_prompts(old: &Sweep, new: &mut Sweep) {
    for (index, was) in old.workloads.iter().enumerate() {
        let Some(now) = counterpart(old, new, index) else {
            continue;
        };
        let prompts = &mut new.workloads[now].spec.prompts;
        if let (None, Some(form)) = (*prompts, was.spec.prompts.filter(|it| *it != Prompts::Text)) {
            *prompts = Some(form);
            new.warnings.push(format!(
                "made-up prompts are `{}`, as in the earlier run; to measure with text, begin with a run that builds on none",
                form.name()
            ));
        }
    }
}

/// Has `new` measure a replica in the fleet in which `old` did, so that their rates compare. Sizing allows for that.
pub fn adopt_fleets(old: &Sweep, new: &mut Sweep) {
    for (index, was) in old.workloads.iter().enumerate() {
        if let Some(now) = counterpart(old, new, index) {
            new.workloads[now].fleet = was.fleet;
        }
    }
}

fn workload_differences(
    old: &Sweep,
    new: &Sweep,
    traits: fn(&NamedWorkload) -> Traits,
) -> Vec<String> {
    let mut differences = Vec::new();
    for (index, was) in old.workloads.iter().enumerate() {
        let Some(now) = counterpart(old, new, index) else {
            differences.push(format!("the new run has no workload `{}`", was.name));
            continue;
        };
        let place = if old.workloads.len() > 1 {
            format!("{}: ", was.name)
        } else {
            String::new()
        };
        let now = &new.workloads[now];
        let prompts = |of: &NamedWorkload| {
            (
                "prompts",
                of.spec.prompts.unwrap_or_default().name().to_owned(),
            )
        };
        let made_up =
            (!was.has_own_text && !now.has_own_text).then(|| (prompts(was), prompts(now)));
        let changed = traits(was)
            .into_iter()
            .zip(traits(now))
            .chain(made_up)
            .filter(|(was, now)| was != now);
        differences
            .extend(changed.map(|((name, was), (_, now))| {
                format!("{place}{name} was {was} and is now {now}")
            }));
    }
    let added = (0..new.workloads.len()).filter(|index| counterpart(new, old, *index).is_none());
    differences.extend(added.map(|index| {
        format!(
            "the old run has no workload `{}`",
            new.workloads[index].name
        )
    }));
    differences
}

pub fn traffic_differences(old: &Sweep, new: &Sweep) -> Vec<String> {
    workload_differences(old, new, traffic_traits)
}

/// Fails, with the differences, unless both have the same workloads and budgets.
pub fn check_comparable(old: &Sweep, new: &Sweep) -> Result<()> {
    let differences = workload_differences(old, new, all_traits);
    let rows = |sweep: &Sweep| {
        sweep
            .workloads
            .iter()
            .map(|it| it.fingerprint.clone())
            .collect::<Vec<_>>()
    };
    let cure = if differences.iter().all(|it| it.contains("prompts was ")) {
        "Run with --compare-to and without `prompts`, which then follows the reference, or make a new reference"
    } else if rows(old) == rows(new) {
        "For another budget, first make a what-if with `servetune report --slo`"
    } else {
        "The datasets' rows differ, so make a new reference"
    };
    ensure!(
        differences.is_empty(),
        "the runs cannot be compared: {}. {cure}",
        differences.join("; ")
    );
    Ok(())
}
