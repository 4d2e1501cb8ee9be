//! A run folder of each released format opens whole. Never regenerate a fixture: add one for each new version.

use crate::support::Scratch;

#[test]
fn a_folder_of_format_1_reports_and_resumes() {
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
}
