//! A run folder of each released format opens whole. Never regenerate a fixture: add one for each new version.

use crate::support::Scratch;

/// Runs `command` on a copy of the fixture, which its last word names, and checks that it starts nothing and changes no cell of `tables`.
fn reopened(version: u32, command: &str, tables: &[&str]) -> Scratch {
    let (scratch, dir) = (Scratch::new(), command.rsplit(' ').next().unwrap());
    let fixture = format!(
        "{}/tests/fixtures/format-{version}",
        env!("CARGO_MANIFEST_DIR")
    );
    scratch.launch("cp", &["-r", &fixture, dir]).wait().exits(0);
    let read = || {
        tables
            .iter()
            .flat_map(|name| scratch.table(&format!("{dir}/{name}.csv")))
            .collect::<Vec<_>>()
    };
    let released = read();
    scratch.run(command).exits(0).omits(": starting");
    assert_eq!(read().len(), released.len());
    for (now, released) in read().iter().zip(&released) {
        assert!(
            released
                .iter()
                .all(|(column, value)| column == "note" || now[column] == *value),
            "{now:?} was {released:?}"
        );
    }
    scratch
}

#[test]
fn a_folder_of_format_1_reports_resumes_warm_starts_and_compares() {
    let scratch = reopened(1, "report old", &["results", "trials"]);
    scratch
        .run("report old --slo p90-e2el=600ms --out what-if")
        .exits(0);
    let version = || scratch.json("old/result.json")["format_version"].as_u64();
    assert_eq!(version(), Some(1));
    scratch.run("resume old").exits(0);
    // It now holds lines that the release which wrote it would misread.
    scratch.run("report old").exits(0);
    assert_eq!(version(), Some(servetune::store::FORMAT_VERSION));
    assert_eq!(scratch.column("old", "status"), ["ok", "ok", "failed"]);
    scratch
        .run("compare old old --threshold 20%")
        .exits(0)
        .says("No regression");
    scratch
        .run("compare old old --threshold 1%")
        .exits(0)
        .says("Inconclusive");
    scratch
        .run("compare old old --threshold 1% --fail-inconclusive")
        .exits(4);
    scratch.write("sweep.yaml", "model: m\nserver: {simulate: h100-8b}\nworkload: {input-len: 100, output-len: 4}\nslo: {p90-e2el: 400ms}\n\
    sweep: {max-num-seqs: [1, 4]}\nsearch: {strategy: guided, warm-start: old, tolerance: 20%, max-trial-time: 1s}");
    scratch
        .sweep("--compare-to old --threshold 50%")
        .exits(0)
        .says("No regression: the old winner seqs-4");
}

#[test]
fn a_folder_of_format_2_reports_its_shared_starts_unchanged() {
    let scratch = reopened(2, "resume old", &["results"]);
    assert_eq!(
        scratch.column("old", "measured_on"),
        ["own_start", "shared_start"]
    );
}

#[test]
fn a_folder_of_format_3_keeps_its_classes_its_chosen_candidates_and_what_it_carried_over() {
    reopened(3, "resume new", &["results", "classes"]);
}

#[test]
fn a_folder_of_format_4_keeps_its_address_and_its_variables() {
    let scratch = reopened(4, "resume out", &["results", "trials"]);
    assert!(scratch.read("out/best.yaml").contains("port: 8001"));
    assert!(
        scratch
            .read("out/best.env")
            .contains("VLLM_LOGGING_LEVEL=INFO")
    );
}
