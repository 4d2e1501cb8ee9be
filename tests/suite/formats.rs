//! A run folder of each released format opens whole. Never regenerate a fixture: add one for each new version.

use crate::support::Scratch;

#[test]
fn a_folder_of_format_1_reports_resumes_warm_starts_and_compares() {
    let scratch = Scratch::new();
    scratch
        .launch(
            "cp",
            &[
                "-r",
                concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1"),
                "old",
            ],
        )
        .wait()
        .exits(0);
    let released = ["results", "trials"].map(|name| scratch.table(&format!("old/{name}.csv")));
    scratch.run("report old").exits(0);
    for (name, released) in ["results", "trials"].into_iter().zip(released) {
        let now = scratch.table(&format!("old/{name}.csv"));
        assert_eq!(now.len(), released.len());
        for (now, released) in now.iter().zip(&released) {
            assert!(
                released
                    .iter()
                    .all(|(column, value)| column == "note" || now[column] == *value),
                "{now:?} was {released:?}"
            );
        }
    }
    scratch
        .run("report old --slo p90-e2el=600ms --out what-if")
        .exits(0);
    scratch.run("resume old").exits(0);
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
    let scratch = Scratch::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-2");
    scratch
        .launch("cp", &["-r", fixture, "old"])
        .wait()
        .exits(0);
    let released = scratch.table("old/results.csv");
    scratch.run("resume old").exits(0).omits(": starting");
    assert_eq!(
        scratch.column("old", "measured_on"),
        ["own_start", "shared_start"]
    );
    for (now, released) in scratch.table("old/results.csv").iter().zip(&released) {
        assert!(
            released
                .iter()
                .all(|(column, value)| column == "note" || now[column] == *value),
            "{now:?} was {released:?}"
        );
    }
}
