//! The page in a real browser, as wide as a phone and as a desktop.

use serde_json::{Value, json};

use crate::reports::{HOPELESS, SWEEP, WORKLOADS, night};
use crate::support::chromium::{Medium, look};
use crate::support::{QUICK, Scratch, number};

const GRID: &str = "model: m\nserver: {simulate: h100-8b}\nbaseline: {max-num-seqs: 2}\n\
    sweep: {max-num-seqs: [4, 16], max-num-batched-tokens: [512, 2048], enforce-eager: [true, false]}\n\
    workload: {input-len: 900, output-len: 20}\nslo: {p99-e2el: 500ms, p95-ttft: 200ms}\n\
    capacity: {target-rate: 200, gpu-hour-cost: 2.50 EUR}";

fn reported(yaml: &str) -> Scratch {
    let scratch = Scratch::new();
    night(&scratch, "run", yaml, 0, 1.0);
    scratch.run("report run");
    scratch
}

#[track_caller]
fn assert_holds(seen: &Value, texts: &[&str]) {
    for text in texts {
        assert!(seen.to_string().contains(text), "no `{text}` in {seen}");
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn the_answer_comes_with_its_proof_its_cost_and_a_button() {
    let scratch = reported(GRID);
    let script = r#"
        const before = read(".ranking .trials").length;
        click(".ranking summary", "");
        click(".copy", "Copy");
        await new Promise((done) => setTimeout(done, 500));
        return {before, headings: read("h2"), confirmation: read(".confirmation p, .confirmation tr"), cost: read(".cost dd"),
            trials: read(".ranking .trials tr td:first-child"), copied: String(getSelection()).trim(), button: read(".copy")[0],
            lists: all(".ranking .trials").length};"#;
    let winner = scratch.column("run", "candidate").remove(0);
    let trials = scratch.table("run/trials.csv");
    let own: Vec<_> = trials
        .iter()
        .filter(|trial| trial["candidate"] == winner)
        .collect();
    let tried: std::collections::HashSet<_> =
        trials.iter().map(|trial| &trial["candidate"]).collect();
    let confirmation = own.last().unwrap();
    for seen in look(&scratch, "run", Medium::Light, script) {
        assert_eq!(
            seen["headings"],
            json!([
                "What to run",
                "What you gain over today",
                "Why to believe it",
                "What it costs",
                "What else was tried",
                "This run"
            ])
        );
        let p99 = format!(
            r"p99-e2el\t{:.0} ms\t500 ms",
            number(confirmation, "p99_e2el_ms")
        );
        assert_holds(
            &seen["confirmation"],
            &[
                &format!("trial {}", confirmation["trial"]),
                " requests in ",
                &p99,
                "p95-ttft",
                "errors",
            ],
        );
        assert_eq!(
            (
                &seen["before"],
                seen["trials"].as_array().unwrap().len(),
                &seen["lists"]
            ),
            (&json!(0), own.len(), &json!(tried.len()))
        );
        assert_holds(&seen["cost"], &["€", " an hour", "saves"]);
        assert_eq!(
            seen["copied"],
            scratch.json("run/result.json")["best"]["command"]
        );
        assert_ne!(seen["button"], "Copy");
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn the_line_crosses_the_budget_at_the_capacity_and_dots_are_the_trials() {
    let scratch = reported(GRID);
    let script = r#"
        const spots = (group) => [...group.querySelector("polyline").points];
        const panels = all(".latency .panel").filter(isSeen).map((panel) => {
            const [[origin], line] = [spots(panel.querySelector(".budget")), all(".line", panel).at(-1)];
            const [points, unit] = [spots(line), spots(panel.querySelector(".recommended"))[0].x - origin.x];
            const above = points.findIndex((point) => point.y < origin.y);
            const [from, to] = [points[above - 1], points[above]];
            const x = from && from.x + (to.x - from.x) * (from.y - origin.y) / (from.y - to.y);
            const trials = all(".trial", panel).filter((trial) => trial.dataset.series == line.dataset.series);
            return {crossing: from ? (x - origin.x) / unit : 99, band: box(panel.querySelector(".band")).width, words: all("text", panel).map((text) => text.textContent),
                dots: trials.map((trial) => [trial.dataset.tip.match(/trial (\d+)/)[1], (trial.querySelector("circle").cx.baseVal.value - origin.x) / unit])};
        });
        all(".latency .trial circle").at(-1).dispatchEvent(new Event("pointerover", {bubbles: true}));
        const drawn = () => all(".latency .line").filter((line) => box(line).width > 0).length;
        const before = drawn();
        document.querySelector(".latency input:checked").click();
        return {panels, tip: read('#tip'), hidden: before - drawn(), listed: read(".first td:first-child").map((text) => String(parseInt(text)))};"#;
    let (best, trials) = (
        scratch.table("run/results.csv").remove(0),
        scratch.table("run/trials.csv"),
    );
    let recommended = number(&best, "recommended_rate");
    for seen in look(&scratch, "run", Medium::Light, script) {
        let panels = seen["panels"].as_array().unwrap();
        assert_holds(
            &seen["panels"],
            &[
                "p99-e2el (ms)",
                "budget: 500 ms",
                "p95-ttft (ms)",
                "budget: 200 ms",
                "recommended: ",
            ],
        );
        let first = panels
            .iter()
            .map(|panel| panel["crossing"].as_f64().unwrap())
            .fold(f64::MAX, f64::min);
        assert!(
            (first * recommended / number(&best, "max_rate") - 1.0).abs() < 0.01,
            "{first} of {best:?}"
        );
        for panel in panels {
            assert!(
                panel["band"].as_f64() > Some(20.0) && panel["dots"].as_array().unwrap().len() > 1,
                "{panel}"
            );
            for dot in panel["dots"].as_array().unwrap() {
                let trial = trials
                    .iter()
                    .find(|trial| {
                        trial["candidate"] == best["candidate"] && dot[0] == trial["trial"]
                    })
                    .unwrap();
                assert!(seen["listed"].as_array().unwrap().contains(&dot[0]));
                if let Ok(asked) = trial["request_rate"].parse::<f64>() {
                    assert!(
                        (dot[1].as_f64().unwrap() * recommended / asked - 1.0).abs() < 0.01,
                        "{dot} for {trial:?}"
                    );
                }
            }
        }
        assert_holds(&seen["tip"], &[", trial "]);
        assert_eq!(seen["hidden"], 2);
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn a_cell_of_the_heat_map_is_the_best_of_its_candidates() {
    let scratch = reported(&format!("{GRID}\nsearch: {{strategy: grid}}"));
    let script = r#"return {caption: read(".heat figcaption"), cells: all(".heat [data-tip]").map((cell) => cell.dataset.tip), figures: all(".heat .cell").map((cell) => cell.textContent)};"#;
    let rows = scratch.table("run/results.csv");
    for seen in look(&scratch, "run", Medium::Light, script) {
        assert_holds(&seen["caption"], &["the best of its candidates"]);
        assert_eq!(seen["figures"].as_array().unwrap().len(), 4);
        for tip in seen["cells"].as_array().unwrap() {
            let id = tip
                .as_str()
                .unwrap()
                .strip_suffix(", the best of 2")
                .unwrap();
            let shown = rows.iter().find(|row| row["candidate"] == id).unwrap();
            let rivals = rows.iter().filter(|row| {
                ["max_num_seqs", "max_num_batched_tokens"]
                    .iter()
                    .all(|key| row[*key] == shown[*key])
            });
            assert!(
                rivals
                    .filter(|row| row["basis"] != "predicted")
                    .all(
                        |row| row["max_rate"].parse::<f64>().ok() <= shown["max_rate"].parse().ok()
                    ),
                "{tip}"
            );
        }
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn a_failure_is_told_beside_its_row_which_sorts_last() {
    let scratch = Scratch::with(
        &QUICK
            .replace("simulate: h100-8b", "command: ./serve")
            .replace("[1, 4]", "[1, 3, 4]"),
    );
    scratch.script("serve", "[ $3 != 3 ] && exec $SERVETUNE sim serve \"$@\"; echo 'ValueError: three is odd'; echo last words; exit 1");
    scratch.sweep("").exits(0);
    let script = r#"
        const orders = ["rank", "rank", "max req/s", "max req/s"].map((heading) => (click("th button", heading), read("td.id").join(" ")));
        const reasons = read(".ranking summary");
        click(".ranking summary", "failed");
        return {orders, reasons, log: read(".log")};"#;
    for seen in look(&scratch, "out", Medium::Light, script) {
        assert_eq!(
            seen["orders"],
            json!([
                "seqs-4 seqs-1 seqs-3",
                "seqs-1 seqs-4 seqs-3",
                "seqs-1 seqs-4 seqs-3",
                "seqs-4 seqs-1 seqs-3"
            ])
        );
        assert_holds(&seen["reasons"][1], &["%"]);
        assert_holds(&seen["reasons"][2], &["three is odd"]);
        assert_holds(&seen["log"], &["last words"]);
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn without_a_winner_the_page_gives_the_next_step() {
    let scratch = reported(HOPELESS);
    for seen in look(
        &scratch,
        "run",
        Medium::Light,
        r#"return {answer: read(".lost p, .lost pre, .lost button")};"#,
    ) {
        assert_holds(
            &seen["answer"],
            &[
                "closest is tokens-4096",
                "% over the limit",
                "It would meet",
                "slo.p90-e2el=",
                "Copy",
            ],
        );
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn the_shared_setting_has_a_confirmed_rate_for_each_workload() {
    let scratch = reported(WORKLOADS);
    let script = r#"return {shared: read(".shared .headline"), confirmed: read(".confirmation p").filter((text) => text.includes("seqs-64_tokens-256")).length};"#;
    let rows = scratch.table("run/results.csv");
    let rates: Vec<String> = rows
        .iter()
        .filter(|row| row["candidate"] == "seqs-64_tokens-256")
        .map(|row| {
            format!(
                "{} req/s",
                servetune::domain::text::figure(number(row, "recommended_rate"))
            )
        })
        .collect();
    for seen in look(&scratch, "run", Medium::Light, script) {
        assert_holds(&seen["shared"], &[&rates[0], &rates[1]]);
        assert_eq!(seen["confirmed"], 2);
    }
}

#[test]
#[ignore = "needs chromium on PATH"]
fn a_phone_a_dark_theme_and_paper_lose_nothing() {
    let script = r#"
        const light = (colour) => colour.match(/\d+/g).slice(0, 3).reduce((sum, part) => sum + Number(part), 0) / 765;
        const [paper, labels] = [light(getComputedStyle(document.body).backgroundColor), all("figure text:not(.cell text)").filter((text) => box(text).width > 0)];
        const scrolls = (element) => element.scrollHeight > element.clientHeight + 1 && getComputedStyle(element).overflowY != "visible";
        return {paper, overflow: document.documentElement.scrollWidth - innerWidth, rows: read("td.id").length,
            cut: [...labels.filter((text) => !isSeen(text) || box(text).height < 12), ...all("body *").filter(scrolls)].map((it) => it.outerHTML.slice(0, 200)),
            faint: labels.filter((text) => Math.abs(light(getComputedStyle(text).fill) - paper) < 0.3).length, labels: labels.length};"#;
    let chat = SWEEP.replace(
        "output-len: 10",
        "output-len: 10, conversations: {turns: 3, turn-len: 50, think-time: 1s}",
    );
    for yaml in [GRID, WORKLOADS, &chat] {
        let scratch = reported(yaml);
        for (medium, is_dark) in [
            (Medium::Light, false),
            (Medium::Dark, true),
            (Medium::Paper, false),
        ] {
            for seen in look(&scratch, "run", medium, script) {
                assert_eq!(seen["paper"].as_f64() < Some(0.2), is_dark);
                assert_eq!(seen["rows"], scratch.table("run/results.csv").len());
                assert!(
                    seen["overflow"] == 0
                        && seen["faint"] == 0
                        && seen["cut"] == json!([])
                        && seen["labels"].as_u64() > Some(20),
                    "{seen}"
                );
            }
        }
    }
}
