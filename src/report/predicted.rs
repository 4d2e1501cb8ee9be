//! What `predict` prints and writes.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::cells::{Cells, number};
use super::fleet::money;
use super::prose::plain_table;
use super::{charts, tables};
use crate::conclude::predicted::{Choice, Predicted, Setup};
use crate::config::{Sweep, slug};
use crate::domain::Load;
use crate::domain::text::{self, count, figure};
use crate::performance::Served;
use crate::store::write_atomically;

pub const LABEL: &str = "PREDICTED: not measured on a GPU";

pub struct Predictions<'a> {
    pub sweep: &'a Sweep,
    pub workloads: Vec<Predicted<'a>>,
}

fn label(setup: &Setup) -> String {
    format!("{} ({})", setup.device.name, setup.candidate.id)
}

fn command(setup: &Setup) -> String {
    let (it, engine) = (&setup.candidate, setup.candidate.engine());
    let program = engine.contract().program.map(str::to_owned);
    let words = [program.into(), it.arguments(&engine.deployable(it))].concat();
    text::shell_line(words.iter().map(String::as_str))
}

/// A figure that falls as the rate rises, with the low and the high end of its interval.
fn with_ends(choice: &Choice, of: impl Fn(f64) -> Option<f64>) -> [Option<f64>; 3] {
    [choice.rate.value, choice.rate.high, choice.rate.low].map(of)
}

fn rounded(value: Option<f64>) -> Value {
    number(value.map(|it| text::significant(it, 4)))
}

fn load_json(choice: &Choice, (load, served): &(Load, Option<Served>)) -> Value {
    let ms = |of: fn(&Served) -> Option<f64>, slowness: f64| {
        rounded(
            served
                .as_ref()
                .and_then(of)
                .map(|it| 1e3 * it * slowness.exp()),
        )
    };
    json!({
        "request_rate": if let Load::Saturate(_) = load { "inf".into() } else { number(load.rate()) },
        "concurrency": load.in_flight(),
        "is_overloaded": served.is_none(),
        "request_throughput": rounded(served.map(|it| it.requests)),
        "median_ttft_ms": ms(|it| Some(it.median_ttft), 0.0),
        "mean_ttft_ms": ms(|it| Some(it.mean_ttft), 0.0),
        "median_tpot_ms": ms(|it| it.median_tpot, 0.0),
        "median_tpot_ms_low": ms(|it| it.median_tpot, -choice.error),
        "median_tpot_ms_high": ms(|it| it.median_tpot, choice.error),
    })
}

fn cells(workload: &str, (place, choice): (usize, &Choice)) -> Cells {
    let (setup, rate) = (choice.setup, choice.rate);
    let leading = [
        ("rank", json!(place + 1)),
        ("basis", json!("predicted")),
        ("workload", json!(workload)),
        ("gpu", json!(setup.device.name)),
        ("candidate", json!(setup.candidate.id)),
        ("gpus", json!(setup.candidate.gpus())),
    ];
    let figures = [
        ("max_rate", [rate.value, rate.low, rate.high].map(Some)),
        ("replicas", with_ends(choice, |rate| choice.replicas(rate))),
        (
            "fleet_gpus",
            with_ends(choice, |rate| Some(choice.replicas(rate)? * setup.gpus())),
        ),
        (
            "cost_per_hour",
            with_ends(choice, |rate| choice.cost_per_hour(rate)),
        ),
        (
            "cost_per_million_tokens",
            with_ends(choice, |rate| choice.cost_per_million_tokens(rate)),
        ),
    ];
    let closing = [
        ("too_close_to_call", json!(choice.is_close)),
        ("lossy", json!(setup.candidate.is_lossy())),
        ("unseen", json!(setup.speed().unseen().join("; "))),
        ("command", json!(command(setup))),
    ];
    let mut all: Cells = leading.map(|(name, value)| (name.to_owned(), value)).into();
    for (name, values) in figures {
        all.extend(
            ["", "_low", "_high"]
                .into_iter()
                .zip(values)
                .map(|(end, value)| (format!("{name}{end}"), rounded(value))),
        );
    }
    all.extend(closing.map(|(name, value)| (name.to_owned(), value)));
    all
}

impl Predictions<'_> {
    pub fn json(&self, settling: &[String]) -> Value {
        let (mut candidates, mut left_out) = (Vec::new(), Vec::new());
        for predicted in &self.workloads {
            for (place, choice) in predicted.choices.iter().enumerate() {
                let mut all = cells(predicted.name, (place, choice));
                all.insert("args".to_owned(), json!(choice.setup.candidate.flags));
                all.insert(
                    "loads".to_owned(),
                    choice
                        .loads
                        .iter()
                        .map(|it| load_json(choice, it))
                        .collect(),
                );
                candidates.push(all);
            }
            left_out.extend(predicted.left_out.iter().map(|(setup, reason)| {
                json!({"workload": predicted.name, "gpu": setup.device.name, "candidate": setup.candidate.id, "reason": reason})
            }));
        }
        json!({
            "basis": "predicted",
            "model": self.sweep.model,
            "currency": self.sweep.capacity.as_ref().map(|it| it.prices.currency()),
            "candidates": candidates,
            "left_out": left_out,
            "sweeps_to_settle": settling,
            "warnings": self.sweep.warnings,
        })
    }

    /// Each GPU's best layout, and any other that may be the best of all.
    fn table(&self, predicted: &Predicted) -> String {
        let choices = &predicted.choices;
        let currency = self
            .sweep
            .capacity
            .as_ref()
            .map_or("", |it| it.prices.currency());
        let span = |[value, low, high]: [Option<f64>; 3], word: &dyn Fn(f64) -> String| {
            let [low, high] = [low, high].map(|end| end.map_or("no limit".to_owned(), word));
            value.map_or(String::new(), |value| {
                if low == high {
                    word(value)
                } else {
                    format!("{} ({low} to {high})", word(value))
                }
            })
        };
        let is_shown = |(place, it): &(usize, &Choice)| {
            let is_same_gpu = |other: &Choice| other.setup.device == it.setup.device;
            it.is_close
                || choices.iter().all(is_same_gpu)
                || !choices[..*place].iter().any(is_same_gpu)
        };
        let row = |(place, it): (usize, &Choice)| {
            vec![
                format!(
                    "{}{}",
                    place + 1,
                    if it.is_close && place > 0 { "=" } else { "" }
                ),
                it.setup.device.name.clone(),
                it.setup.candidate.id.clone(),
                span(
                    [it.rate.value, it.rate.low, it.rate.high].map(Some),
                    &figure,
                ),
                span(with_ends(it, |rate| it.replicas(rate)), &figure),
                span(
                    [it.replicas(it.rate.value)
                        .map(|count| count * it.setup.gpus()); 3],
                    &figure,
                ),
                span(with_ends(it, |rate| it.cost_per_hour(rate)), &|cost| {
                    money(cost, currency)
                }),
                span([it.cost_per_million_tokens(it.rate.value); 3], &|cost| {
                    money(cost, currency)
                }),
            ]
        };
        let rows: Vec<Vec<String>> = choices
            .iter()
            .enumerate()
            .filter(is_shown)
            .map(row)
            .collect();
        let header = [
            "#",
            "GPU",
            "Set-up",
            "req/s per replica",
            "Replicas",
            "GPUs",
            "An hour",
            "1M tokens",
        ];
        let filled: Vec<usize> = (0..header.len())
            .filter(|column| rows.iter().any(|it| !it[*column].is_empty()))
            .collect();
        plain_table(
            &filled
                .iter()
                .map(|column| header[*column])
                .collect::<Vec<_>>(),
            rows.iter()
                .map(|it| filled.iter().map(|column| it[*column].clone()).collect()),
        )
    }

    fn loads_table(choice: &Choice) -> Option<String> {
        let row = |at: &(Load, Option<Served>)| {
            let [ttft, tpot, low, high] = ["ttft_ms", "tpot_ms", "tpot_ms_low", "tpot_ms_high"]
                .map(|key| {
                    load_json(choice, at)[format!("median_{key}")]
                        .as_f64()
                        .map_or("-".to_owned(), figure)
                });
            match at.1 {
                Some(_) => vec![at.0.to_string(), ttft, format!("{tpot} ({low} to {high})")],
                None => vec![at.0.to_string(), "overloaded".to_owned()],
            }
        };
        (!choice.loads.is_empty()).then(|| {
            plain_table(
                &["Load", "Median TTFT, ms", "Median TPOT, ms"],
                choice.loads.iter().map(row),
            )
        })
    }

    fn section(&self, predicted: &Predicted, conditions: String) -> Vec<String> {
        let mut lines = vec![String::new(), conditions, self.table(predicted)];
        let mut unfit: IndexMap<&str, &str> = predicted
            .left_out
            .iter()
            .map(|(it, reason)| (it.device.name.as_str(), reason.as_str()))
            .collect();
        unfit.retain(|gpu, _| {
            predicted
                .choices
                .iter()
                .all(|it| it.setup.device.name != *gpu)
        });
        if let Some((gpu, reason)) = unfit.first() {
            let names: Vec<&str> = unfit.keys().copied().collect();
            lines.push(format!(
                "Nothing can run on: {}. On the {gpu}, {reason}.",
                names.join(", ")
            ));
        }
        let Some(best) = predicted.best() else {
            lines.push("No set-up is predicted to meet the budget.".to_owned());
            return lines;
        };
        lines.push(format!(
            "\nPredicted best: {}\n  {}",
            label(best.setup),
            command(best.setup)
        ));
        lines.extend(Predictions::loads_table(best));
        let unseen = best.setup.speed().unseen();
        lines.extend((!unseen.is_empty()).then(|| {
            format!(
                "Its interval is wider, because no run behind the prediction had {}.",
                unseen.join(" or ")
            )
        }));
        let close: Vec<String> = predicted.choices[1..]
            .iter()
            .filter(|it| it.is_close)
            .map(|it| label(it.setup))
            .collect();
        lines.push(match close.len() {
            0 => "No other set-up's interval reaches it.".to_owned(),
            1..=3 => format!("Too close to call: {}.", close.join(", ")),
            many => format!("Too close to call: the {} marked =.", count(many, "other")),
        });
        lines
    }

    pub fn terminal(&self, out: &Path, settling: &[String]) -> String {
        let mut lines = vec![format!(
            "{LABEL}. {}; 90% intervals are in brackets.",
            self.sweep.model
        )];
        for (predicted, named) in self.workloads.iter().zip(&self.sweep.workloads) {
            let name = (self.workloads.len() > 1).then(|| format!("{}: ", named.name));
            lines.extend(self.section(
                predicted,
                format!("{}{}; {}", name.unwrap_or_default(), named.spec, named.slo),
            ));
        }
        let choices = || self.workloads.iter().flat_map(|it| &it.choices);
        if choices().any(|it| it.price.is_none()) {
            lines.push(
                "A GPU without a price in capacity.gpu-hour-cost ranks by the number of GPUs."
                    .to_owned(),
            );
        }
        if let Some(first) = settling.first() {
            let more = (settling.len() > 1).then(|| {
                format!(
                    "; beside it are those for {}",
                    count(settling.len() - 1, "other GPU")
                )
            });
            lines.push(format!(
                "To measure it: {}{}",
                text::shell_line(["servetune", "run", first]),
                more.unwrap_or_default()
            ));
        }
        lines.push(format!(
            "All figures and the chart are in {}",
            out.display()
        ));
        lines.join("\n")
    }

    pub fn write(&self, out: &Path, settling: &[String]) -> Result<()> {
        let (mut rows, mut points) = (Vec::new(), Vec::new());
        for (place, predicted) in self.workloads.iter().enumerate() {
            let frontier = predicted.frontier();
            rows.extend(
                predicted
                    .choices
                    .iter()
                    .enumerate()
                    .map(|it| cells(predicted.name, it)),
            );
            points.extend(tables::frontier(&frontier, predicted.name));
            let stem = match self.workloads.len() {
                1 => "frontier".to_owned(),
                _ => format!("frontier-{}-{}", place + 1, slug(predicted.name)),
            };
            if let Some(chart) = charts::frontier::chart(&frontier, self.sweep) {
                let subtitle = format!("{LABEL}. {}", self.sweep.workloads[place].spec);
                charts::save(
                    &chart,
                    (&self.sweep.name, &subtitle),
                    &out.join("charts"),
                    &stem,
                )?;
            }
        }
        for point in &mut points {
            point.insert("basis".to_owned(), "predicted".into());
        }
        let files = [
            ("predictions.csv", tables::if_any(&rows)?),
            ("frontier.csv", tables::if_any(&points)?),
            (
                "predictions.json",
                Some(format!("{:#}\n", self.json(settling))),
            ),
        ];
        files.into_iter().try_for_each(|(name, text)| {
            write_atomically(&out.join(name), false, |file| {
                Ok(file.write_all(text.unwrap_or_default().as_bytes())?)
            })
        })
    }
}
