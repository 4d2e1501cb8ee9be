//! Cases that are drawn, not chosen: each seed gives a machine, traffic and a budget within a family.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use servetune::domain::{EngineName, Load, Metric, Statistic, mix};

use crate::support::cases::{Case, statistic};
use crate::support::gpu::{LLAMA_8B, LLAMA_70B, Model, SLOW, Spell};
use crate::support::steps::StepTable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Steady,
    Tight,
    Drift,
    SlowSpell,
    TwoLengths,
    PublicTrace,
    ManyPrefixes,
    EarlyStops,
    HiddenLimits,
    StepTables,
    RoomyConversations,
    CrampedConversations,
    Mixes,
    TightElsewhere,
    DriftingLarge,
    SlowWithoutBudget,
    RareSpells,
}

pub const FAMILIES: [(Family, &str); 17] = [
    (Family::Steady, "Steady"),
    (Family::Tight, "A tight budget"),
    (Family::Drift, "Drift"),
    (Family::SlowSpell, "One slow spell"),
    (Family::TwoLengths, "Two very different lengths"),
    (Family::PublicTrace, "A public trace"),
    (Family::ManyPrefixes, "Prefixes beyond the KV cache"),
    (Family::EarlyStops, "Answers that stop early"),
    (Family::HiddenLimits, "Hidden limits"),
    (Family::StepTables, "Measured step tables"),
    (Family::RoomyConversations, "Conversations, a large cache"),
    (Family::CrampedConversations, "Conversations, a small cache"),
    (Family::Mixes, "Mixes"),
    (Family::TightElsewhere, "A tight budget on other machines"),
    (Family::DriftingLarge, "A drifting 70B"),
    (Family::SlowWithoutBudget, "Slow requests, no budget"),
    (Family::RareSpells, "Rare spells at half speed"),
];

fn data_folder() -> Option<PathBuf> {
    Path::new(&std::env::var_os("SERVETUNE_TEST_DATA")?)
        .canonicalize()
        .ok()
}

static TABLES: LazyLock<Vec<StepTable>> = LazyLock::new(|| {
    let entries = data_folder().unwrap().read_dir().unwrap();
    let mut paths: Vec<PathBuf> = entries
        .map(Result::unwrap)
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("steps_"))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths.iter().map(|path| StepTable::read(path)).collect()
});

struct Dice(ChaCha8Rng);

impl Dice {
    /// Uniform in the logarithm.
    fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0.random_range(low.ln()..high.ln()).exp()
    }

    fn whole(&mut self, low: f64, high: f64) -> u32 {
        self.between(low, high) as u32
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).unwrap()
    }

    /// A fixed length or a range, around a middle between `low` and `high`.
    fn length(&mut self, low: f64, high: f64) -> String {
        let middle = self.whole(low, high);
        if self.0.random() {
            middle.to_string()
        } else {
            format!("{}-{}", middle / 2, 3 * middle / 2)
        }
    }
}

impl Family {
    pub fn can_run(self) -> bool {
        data_folder().is_some() || ![Family::PublicTrace, Family::StepTables].contains(&self)
    }

    /// The median error that it may have.
    pub fn allowed_error(self) -> f64 {
        if [
            Family::Tight,
            Family::Drift,
            Family::HiddenLimits,
            Family::TightElsewhere,
            Family::DriftingLarge,
        ]
        .contains(&self)
        {
            0.05
        } else {
            0.03
        }
    }

    pub fn draw(self, engine: EngineName, seed: u64) -> Case {
        let mut dice = Dice(ChaCha8Rng::seed_from_u64(mix(self as u64, seed)));
        let model = Model {
            engine,
            ..self.machine(&mut dice)
        };
        let few_decodes = model.table.is_some_and(|table| table.most_decodes < 256);
        let mut case = Case {
            name: format!("{self:?} {seed}").leak(),
            model,
            workload: self.traffic(&mut dice, &model, seed).leak(),
            slo: "p90-e2el: 1s",
            seqs: if few_decodes {
                "8, 16, 32"
            } else {
                dice.one_of(&["16, 32, 64", "32, 128", "64, 256", "32, 64, 128"])
            },
            tokens: dice.one_of(&[
                "512, 2048, 8192",
                "512, 1024, 2048, 4096",
                "256, 1024, 4096",
            ]),
        };
        if self == Family::Mixes {
            // The first class always has a budget, and the second half of the time.
            let (first, second) = (
                self.budget(&mut dice, &case, 0),
                self.budget(&mut dice, &case, 1),
            );
            let limits = [first, dice.one_of(&[second.as_str(), ""]).to_owned()];
            let filled = |text: String, limits: &String| {
                text.replacen("slo: null", &format!("slo: {{{limits}}}"), 1)
            };
            (case.workload, case.slo) = (
                limits.iter().fold(case.workload.to_owned(), filled).leak(),
                "",
            );
        } else if self == Family::SlowWithoutBudget {
            case.slo = "";
        } else {
            case.slo = self.budget(&mut dice, &case, 0).leak();
        }
        case
    }

    fn machine(self, dice: &mut Dice) -> Model {
        let size = dice.between(0.6, 3.0);
        let model = Model {
            start_s: dice.between(45.0, 180.0),
            weights_ms: size * dice.between(5.0, 9.0),
            per_token_ms: size * dice.between(0.014, 0.03),
            knee: dice.between(1.2, 5.0),
            per_context_token_ms: dice.between(2e-5, 9e-5),
            per_attention_pair_ms: size * dice.between(3e-7, 1.2e-6),
            per_sampled_ms: dice.between(0.008, 0.04),
            eager_ms: size * dice.between(0.5, 12.0),
            kv_tokens: dice.whole(100_000.0, 700_000.0).into(),
            step_noise: dice.between(0.02, 0.08),
            ..LLAMA_8B
        };
        match self {
            Family::Drift => Model {
                drift: 0.03,
                start_noise: 0.015,
                ..model
            },
            Family::TightElsewhere => {
                let base = dice.one_of(&[model, LLAMA_70B, SLOW]);
                Model {
                    weights_ms: base.weights_ms * dice.between(0.7, 2.0),
                    knee: dice.between(1.0, 10.0),
                    eager_ms: base.weights_ms * dice.between(0.1, 3.0),
                    kv_tokens: model.kv_tokens,
                    active_experts: dice.one_of(&[1.0, 1.0, 0.06, 0.25]),
                    host_ms_per_sequence: dice.one_of(&[0.0, 0.0, 0.15]),
                    tile: dice.one_of(&[16, 64, 256]),
                    step_noise: dice.between(0.01, 0.12),
                    start_noise: dice.between(0.002, 0.01),
                    stall_every_s: dice.between(30.0, 600.0),
                    ..base
                }
            }
            Family::DriftingLarge => Model {
                knee: model.knee,
                drift: dice.between(0.02, 0.05),
                drift_s: dice.between(30.0, 300.0),
                start_noise: dice.between(0.01, 0.03),
                ..LLAMA_70B
            },
            Family::SlowWithoutBudget => Model {
                knee: model.knee,
                kv_tokens: dice.whole(40_000.0, 300_000.0).into(),
                ..dice.one_of(&[LLAMA_70B, SLOW])
            },
            Family::RareSpells => {
                let length_s = dice.between(2.0, 15.0);
                Model {
                    half_speed: Some((length_s, length_s / dice.between(0.002, 0.005))),
                    ..model
                }
            }
            Family::SlowSpell => {
                // A sweep may well need no more than two starts, and screens on the first.
                let server = dice.one_of(&[0, 1]);
                let spell = Spell {
                    server,
                    from_s: dice.between(3.0, if server == 0 { 90.0 } else { 30.0 }),
                    length_s: 10.0,
                    slowdown: 5.0,
                };
                Model {
                    spell: Some(spell),
                    ..model
                }
            }
            Family::EarlyStops => Model {
                stops_at: Some((dice.between(30.0, 120.0), dice.between(0.3, 0.8))),
                ..model
            },
            Family::HiddenLimits => Model {
                transparent: false,
                ..model
            },
            Family::RoomyConversations => Model {
                kv_tokens: dice.whole(6e6, 12e6).into(),
                ..model
            },
            Family::CrampedConversations => Model {
                kv_tokens: dice.whole(80_000.0, 300_000.0).into(),
                ..model
            },
            Family::Mixes => Model {
                by_priority: dice.0.random(),
                ..model
            },
            Family::StepTables => Model {
                table: TABLES.choose(&mut dice.0),
                ..model
            },
            _ => model,
        }
    }

    fn traffic(self, dice: &mut Dice, model: &Model, seed: u64) -> String {
        let (input, output) = (dice.length(150.0, 3000.0), dice.length(16.0, 200.0));
        match self {
            Family::TwoLengths => {
                let (long_rows, long_answers) = (dice.whole(40.0, 160.0), dice.0.random_bool(0.3));
                let (short, answer) = (dice.between(100.0, 500.0), dice.between(16.0, 100.0));
                let factor = dice.between(20.0, 50.0);
                let mut table = "input_tokens,output_tokens\n".to_owned();
                for row in 0..2000 {
                    let (input, output) = match (row < long_rows, long_answers) {
                        (true, true) => (short, factor * answer),
                        (true, false) => (factor * short, answer),
                        (false, _) => (short, answer),
                    };
                    table += &format!(
                        "{},{}\n",
                        dice.whole(0.8 * input, 1.2 * input),
                        dice.whole(0.8 * output, 1.2 * output)
                    );
                }
                let path = format!("{}/two-lengths-{seed}.csv", env!("CARGO_TARGET_TMPDIR"));
                std::fs::write(&path, table).unwrap();
                format!("dataset: {path}")
            }
            Family::PublicTrace => format!(
                "dataset: {}, arrivals: {}",
                data_folder().unwrap().join("azure_2023_conv.csv").display(),
                dice.one_of(&["poisson", "trace"])
            ),
            Family::ManyPrefixes => {
                let (input, shared) = (dice.whole(1000.0, 4000.0), dice.whole(50.0, 90.0));
                let groups = dice.between(1.0, 4.0) * model.kv_tokens as f64
                    / f64::from(input * shared / 100);
                format!(
                    "input-len: {input}, output-len: {output}, cache-hit-pct: {shared}, prefix-groups: {groups:.0}"
                )
            }
            Family::RoomyConversations | Family::CrampedConversations => format!(
                "input-len: {input}, output-len: {output}, cache-hit-pct: {}, conversations: {{turns: 2-{}, turn-len: {}, think-time: {:.1}s}}",
                dice.one_of(&[0, 30, 60]),
                dice.whole(5.0, 16.0),
                dice.length(30.0, 400.0),
                dice.between(2.0, 15.0)
            ),
            Family::Mixes => {
                let share = dice.whole(50.0, 95.0);
                format!(
                    "mix: {{chat: {{share: {share}%, input-len: {}, output-len: {output}, cache-hit-pct: {}, slo: null}}, \
                     batch: {{share: {}%, input-len: {}, output-len: {}, extra-body: {{priority: 1}}, slo: null}}}}",
                    dice.length(150.0, 1500.0),
                    dice.one_of(&[0, 60]),
                    100 - share,
                    dice.length(2000.0, 10_000.0),
                    dice.length(16.0, 300.0)
                )
            }
            Family::DriftingLarge | Family::SlowWithoutBudget => format!(
                "input-len: {}, output-len: {}",
                dice.length(1000.0, 5000.0),
                dice.length(150.0, 600.0)
            ),
            Family::EarlyStops => format!(
                "input-len: {input}, output-len: {}, ignore-eos: false",
                dice.one_of(&[256, 512, 1024])
            ),
            _ => format!(
                "input-len: {input}, output-len: {output}, cache-hit-pct: {}",
                dice.one_of(&[0, 0, 30, 60])
            ),
        }
    }

    /// Multiples of what the requests of a class take when they are sent one at a time to the largest candidate.
    fn budget(self, dice: &mut Dice, case: &Case, class: u8) -> String {
        let largest = case.sweep(&[]).candidates.pop().unwrap();
        let alone = case.load(&largest, Load::Users(1), 2000, 1);
        let percent = match self {
            Family::RareSpells => dice.one_of(&[95.0, 99.0, 99.0]),
            _ => dice.one_of(&[90.0, 95.0, 99.0]),
        };
        let limit = |metric: Metric, factor: f64| {
            let alone_s = statistic(
                alone.records.iter().filter(|record| record.class == class),
                metric,
                Statistic::Percentile(percent),
            );
            format!(
                "p{percent}-{}: {:.2}ms",
                metric.name(),
                1e3 * factor * alone_s
            )
        };
        if matches!(self, Family::Tight | Family::TightElsewhere) {
            limit(Metric::E2el, dice.between(1.15, 1.5))
        } else if dice.0.random_bool(0.3) {
            format!(
                "{}, {}",
                limit(Metric::Ttft, dice.between(4.0, 15.0)),
                limit(Metric::Tpot, dice.between(2.0, 4.0))
            )
        } else {
            limit(Metric::E2el, dice.between(2.0, 5.0))
        }
    }
}
