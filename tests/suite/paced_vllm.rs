//! vLLM's own scheduler and front end, with a clock for a GPU.

use crate::support::{number, paced};

#[test]
#[ignore = "needs paced vLLM"]
fn a_short_sweep_finds_the_cap_that_binds_and_a_rate_near_the_roofline() {
    let scratch = paced::scratch();
    scratch.write("sweep.yaml", format!(
        "model: {}\nserver: {{command: '{} serve', args: {{max-model-len: 2048}}}}\n\
         workload: {{input-len: 1000, output-len: 16}}\nslo: {{p90-e2el: 800ms}}\n\
         sweep: {{max-num-seqs: [2, 64], max-num-batched-tokens: [2048]}}\nsearch: {{max-trial-time: 20s, tolerance: 10%}}",
        paced::model(), paced::PROGRAM));
    let ended = scratch.sweep("").exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    scratch.assert_clean();
    let rows = scratch.table("out/results.csv");
    assert_eq!(
        (&*rows[0]["max_num_seqs"], &*rows[1]["limited_by"]),
        ("64", "max_num_seqs")
    );
    // The roofline takes 21 ms for a prompt alone, which bounds the rate at 47 req/s.
    let rate = number(&rows[0], "max_rate");
    assert!(
        (22.0..47.0).contains(&rate) && number(&rows[0], "recommended_rate") < rate,
        "{rows:?}"
    );
    assert!(rows.iter().all(|row| row["basis"] == "calibrated"));
}
