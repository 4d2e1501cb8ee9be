//! `quality.command`: what may change answers wins only if the user's evaluation agrees.

use crate::support::{LLAMA_8B, QUICK, Scratch};

/// The FP8 cache is far ahead of the baseline. `script` sees the flags of the server in `$flags`.
fn scored_by(script: &str) -> Scratch {
    let sweep = "[{max-num-seqs: 8, kv-cache-dtype: fp8}, {max-num-seqs: 2}]\nbaseline: {max-num-seqs: 1}\nquality: {command: './score {url} {model}'}";
    let scratch = Scratch::with(&QUICK.replace("{max-num-seqs: [1, 4]}", sweep));
    write_script(&scratch, script);
    scratch
}

fn write_script(scratch: &Scratch, script: &str) {
    let find = r#"flags=$(grep -lsa -- "--port.${1##*:}" /proc/[0-9]*/cmdline | xargs cat 2>/dev/null | tr '\0' ' ')"#;
    scratch.script("score", &format!("echo \"$2\" >> asked\n{find}\n{script}"));
}

#[test]
fn a_small_drop_wins_with_the_best_lossless_beside_it() {
    let scratch = scored_by(
        "echo working; case $flags in *fp8*) echo 0.792;; *) echo 0.8;; esac; echo late warning >&2",
    );
    scratch
        .sweep("")
        .exits(0)
        .says("Best lossless: seqs-2")
        .says("0.792, against the baseline's 0.8")
        .omits("accuracy was not measured");
    assert_eq!(scratch.column("out", "quality"), ["0.792", "", "0.8"]);
    assert_eq!(scratch.read("asked"), "m\nm\n");
    assert!(scratch.read("out/best.yaml").contains("fp8"));
}

#[test]
fn a_large_drop_a_failure_or_no_number_cannot_win() {
    for (answer, reason) in [
        ("echo 0.7", "more than 1% below the baseline's 0.8"),
        (
            "echo 0.9; echo broken >&2; exit 3",
            "it exited with status 3: broken",
        ),
        ("echo done", "`done`, and should be a number"),
        ("sleep 600", "raise quality.timeout"),
    ] {
        let scratch = scored_by(&format!(
            "case $flags in *fp8*) {answer};; *) echo 0.8;; esac"
        ));
        scratch
            .sweep("--set quality.timeout=5s")
            .exits(0)
            .says(reason);
        assert_eq!(scratch.column("out", "status"), ["ok", "ok", "low_quality"]);
        assert!(!scratch.read("out/best.yaml").contains("fp8"));
        scratch.assert_clean();
    }
    let scratch = scored_by("exit 1");
    scratch
        .sweep("")
        .exits(0)
        .says("the baseline has no quality score");
    assert!(!scratch.read("out/best.yaml").contains("fp8"));
    write_script(&scratch, "echo 1");
    scratch.run("resume out --retry-failed").exits(0);
    assert!(scratch.read("out/best.yaml").contains("fp8"));
}

#[test]
fn auto_builds_nothing_on_a_change_that_scores_too_low() {
    let scratch = Scratch::with(
        "model: m\nserver: {simulate: auto, args: {sim-speed: 3}}\nsweep: auto\nauto: {allow: weights-fp8, max-starts: 6}\n\
         quality: {command: './score {url} {model}'}\nworkload: {input-len: 1000, output-len: 4}\nslo: {p90-e2el: 200ms}\n\
         search: {max-trial-time: 2s, tolerance: 20%}",
    );
    scratch.write("m/config.json", LLAMA_8B);
    write_script(
        &scratch,
        "case $flags in *fp8*) echo 10;; *) echo 20;; esac",
    );
    scratch.sweep("").exits(0).says("cannot win");
    let rows = scratch.table("out/results.csv");
    assert!(
        rows.iter()
            .all(|row| (row["lossy"] == "true") == (row["status"] == "low_quality")),
        "{rows:?}"
    );
    assert_eq!(scratch.read("asked").lines().count(), 2);
}
