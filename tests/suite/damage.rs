//! Run folders from which something has gone missing.

use crate::support::{QUICK, Scratch};

#[test]
fn damage_is_named_and_resume_measures_again() {
    let scratch = Scratch::with(QUICK);
    scratch.sweep("--set search.strategy=guided").exits(0);
    scratch.run("report out").exits(0).omits("damaged");
    for (name, harm, damage) in [
        (
            "moved",
            "cd ..; mv seqs-4 ../elsewhere",
            "its journal is missing",
        ),
        (
            "cut",
            "sed -i '4,$d' journal.jsonl",
            "its journal is cut short",
        ),
        ("empty", "truncate -s 0 trial-*.csv", "the records of trial"),
        (
            "untallied",
            "sed -i '4,$d' journal.jsonl; rm ../../journals.json",
            "its journal is cut short",
        ),
    ] {
        scratch
            .launch(
                "bash",
                &[
                    "-ec",
                    &format!("cp -r out {name}; cd {name}/candidates/seqs-4; {harm}"),
                ],
            )
            .wait()
            .exits(0);
        let damage = format!("candidates/seqs-4 is damaged: {damage}");
        scratch.run(&format!("report {name}")).says(&damage);
        scratch.run(&format!("compare {name} out")).says(&damage);
        assert!(
            scratch
                .read(format!("{name}/result.json"))
                .contains(&damage)
        );
        scratch
            .run(&format!("resume {name}"))
            .exits(0)
            .says(&damage)
            .says("vllm serve m --max-num-seqs 4");
        scratch
            .run(&format!("report {name}"))
            .exits(0)
            .omits("damaged");
    }
}
