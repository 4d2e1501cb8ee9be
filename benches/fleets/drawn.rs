//! The advised number of replicas against the least that meets the budget in a simulated fleet.

use std::fmt::Write;

use servetune::conclude::{Operation, Summary};
use servetune::domain::{Routing, mix, uniform};
use tempfile::TempDir;

use crate::simulated::cases::Case;
use crate::simulated::fleet::{Fleet, calls};
use crate::simulated::gpu::{LLAMA_8B, Model};
use crate::simulated::{expect, in_parallel, is_chosen, median, percent, setting};

const KINDS: [&str; 4] = ["conversations", "prefix groups", "unshared", "bursts"];
/// Longer than nearly all conversations last.
const WARM_S: f64 = 150.0;
/// The log's bursts come this often.
const PERIOD_S: f64 = 400.0;

struct Drawn {
    case: Case,
    /// The factor on the usual rate, and for how long.
    burst: Option<(f64, f64)>,
    /// The target, in replicas that are measured alone.
    size: f64,
    _log: TempDir,
}

/// The time at which a rate of 1 has brought as many requests as the usual rate with a burst at each period's end.
fn bent(even_s: f64, (factor, length_s): (f64, f64), period_s: f64) -> f64 {
    let (calm_s, each) = (period_s - length_s, period_s + (factor - 1.0) * length_s);
    let within = even_s % each;
    (even_s / each).floor() * period_s + within.min(calm_s) + (within - calm_s).max(0.0) / factor
}

fn draw(kind: usize, routing: Routing, seed: u64) -> Drawn {
    let between = |place, low: f64, high: f64| {
        low * (high / low).powf(uniform(mix(seed, kind as u64), place))
    };
    let whole = |place, low, high| between(place, low, high) as u32;
    let (input, output, log) = (
        whole(0, 800.0, 3000.0),
        whole(1, 30.0, 200.0),
        TempDir::new().unwrap(),
    );
    let burst = (kind == 3).then(|| (between(2, 1.5, 3.0), between(3, 20.0, 50.0)));
    let lengths = format!(
        "input-len: {}-{}, output-len: {}-{}",
        input / 2,
        input * 3 / 2,
        output / 2,
        output * 3 / 2
    );
    let workload = match burst {
        Some(burst) => {
            let (mut rows, mut even_s) = ("timestamp,input_tokens,output_tokens\n".to_owned(), 0.0);
            for row in 0..40_000 {
                even_s -= (1.0 - uniform(mix(seed, 10), row)).ln() / 10.0;
                let [input, output] = [(input, 11), (output, 12)].map(|(mean, stream)| {
                    (f64::from(mean) * (0.5 + uniform(mix(seed, stream), row))) as u32
                });
                writeln!(
                    rows,
                    "{:.3},{input},{output}",
                    bent(even_s, burst, PERIOD_S)
                )
                .unwrap();
            }
            std::fs::write(log.path().join("log.csv"), rows).unwrap();
            format!("dataset: {}", log.path().join("log.csv").display())
        }
        None if kind == 0 => format!(
            "{lengths}, conversations: {{turns: 2-{}, turn-len: 50-300, think-time: {}s}}",
            whole(2, 4.0, 14.0),
            whole(3, 2.0, 8.0)
        ),
        None if kind == 1 => format!(
            "input-len: {input}, output-len: {output}, cache-hit-pct: {}, prefix-groups: {}",
            whole(2, 50.0, 90.0),
            whole(3, 100.0, 2000.0)
        ),
        None => lengths,
    };
    let slo = format!(
        "p95-ttft: {}ms, p95-tpot: {}ms",
        whole(4, 400.0, 1500.0),
        whole(5, 20.0, 50.0)
    );
    let case = Case {
        name: KINDS[kind],
        model: Model {
            kv_tokens: whole(6, 200_000.0, 470_000.0).into(),
            ..LLAMA_8B
        },
        workload: workload.leak(),
        slo: slo.leak(),
        seqs: "128",
        tokens: "2048",
    };
    let loss = if kind == 0 && routing == Routing::Random {
        2.0
    } else {
        burst.map_or(1.0, |it| it.0)
    };
    Drawn {
        case,
        burst,
        size: between(7, 1.5, 28.0 / loss),
        _log: log,
    }
}

/// The advice that ignores the fleet, the advice, and the least count that meets the budget.
fn counts(drawn: &Drawn, routing: Routing, seed: u64) -> Option<[usize; 3]> {
    let case = &drawn.case;
    let alone = case.run(seed, &[]).0.states[0].confirmed(0)?;
    let target = drawn.size * alone;
    let capacity = format!(
        "capacity={{target-rate: {target}, routing: {}}}",
        routing.name()
    );
    let (run, _dir) = case.run(seed, &[&capacity]);
    let summary = Summary::of(&run);
    let advised = summary.fleet()?.replicas? as usize;
    // As in the router of deploy/kubernetes.yaml.
    let spread = (4.0 * Operation::of(&summary)?.mean_requests.sqrt())
        .ceil()
        .max(4.0) as usize;

    let (workload, seconds) = (case.workload(), WARM_S + (12_000.0 / target).max(100.0));
    let mut calls = calls(&workload, target, seconds);
    // The calm between bursts is cut short, since only the bursts are judged.
    let period_s = drawn.burst.map_or(0.0, |(_, length_s)| 2.0 * length_s);
    if let Some((factor, length_s)) = drawn.burst {
        let usual = target * PERIOD_S / (PERIOD_S + (factor - 1.0) * length_s);
        calls = crate::simulated::fleet::calls(&workload, usual, seconds * factor);
        calls
            .iter_mut()
            .for_each(|call| call.0 = bent(call.0, (factor, length_s), period_s));
    }
    let is_judged = |at_s: f64| {
        drawn.burst.map_or(at_s > WARM_S, |(_, length_s)| {
            at_s % period_s > period_s - length_s
        })
    };
    let meets = |replicas: usize| {
        let fleet = Fleet {
            model: case.model,
            replicas,
            routing,
            spread,
        };
        let served = fleet.serve(&run.sweep().candidates[0], &calls, WARM_S);
        served.meets(&run.sweep().workloads[0].slo, is_judged)
    };
    let (mut too_few, mut enough) = (advised / 2, advised);
    while !meets(enough) {
        (too_few, enough) = (enough, enough + enough.div_ceil(4));
    }
    while too_few > 0 && too_few < advised && meets(too_few) {
        (too_few, enough) = (too_few / 2, too_few);
    }
    while enough > too_few + 1 {
        let middle = (too_few + enough).div_ceil(2);
        *(if meets(middle) {
            &mut enough
        } else {
            &mut too_few
        }) = middle;
    }
    let all = [drawn.size.ceil() as usize, advised, enough];
    if setting("VERBOSE", 0) > 0 {
        println!(
            "{seed} {all:?} {} | {} {:?}",
            case.workload, case.slo, drawn.burst
        );
    }
    Some(all)
}

pub fn drawn() {
    println!(
        "| Traffic | Routing | Enough | Median excess | Most excess | Most lacking | Measured alone: enough | Median excess | Most lacking |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    let families = (0..KINDS.len())
        .flat_map(|kind| [Routing::Random, Routing::Sticky].map(|routing| (kind, routing)));
    let mut all = Vec::new();
    let show = |name: &str, runs: &[[usize; 3]]| {
        let excess = |of: usize| {
            runs.iter()
                .map(move |it| 100.0 * (it[of] as f64 / it[2] as f64 - 1.0))
        };
        let enough = |of: usize| percent(excess(of).map(|it| it >= 0.0));
        let lacking = |of: usize| -excess(of).fold(-0.0, f64::min);
        let most = excess(1).fold(0.0, f64::max);
        println!(
            "| {name} | {:.0}% | {:+.0}% | {most:+.0}% | {:.0}% | {:.0}% | {:+.0}% | {:.0}% |",
            enough(1),
            median(excess(1)),
            lacking(1),
            enough(0),
            median(excess(0)),
            lacking(0)
        );
    };
    for (_, (kind, routing)) in families.enumerate().filter(|(index, _)| is_chosen(*index)) {
        let runs = in_parallel(setting("SEEDS", 10), |place| {
            let seed = (setting("FIRST_SEED", 0) + place) as u64;
            counts(&draw(kind, routing, seed), routing, seed)
        });
        expect(
            runs.iter().all(Option::is_some),
            format!("{}: a run gave no count", KINDS[kind]),
        );
        let runs: Vec<[usize; 3]> = runs.into_iter().flatten().collect();
        show(&format!("{} | {}", KINDS[kind], routing.name()), &runs);
        all.extend(runs);
    }
    show("**All** |", &all);
    let is_close = |[_, advised, least]: &[usize; 3]| {
        *advised <= least + 1 || *advised as f64 <= 1.15 * *least as f64
    };
    let close = percent(all.iter().map(is_close));
    println!("\nWithin 15%, or one replica, of the least: {close:.0}% of runs");
    expect(
        percent(all.iter().map(|it| it[1] >= it[2])) >= 95.0,
        "the advised count is enough",
    );
    expect(close >= 50.0, "the median excess");
}
