//! What is expected of candidates that have not been measured, and of work that is still to come.

use servetune::rate::Demand;
use servetune::store::Run;

use crate::simulated::cases::{CASES, Case, winner};
use servetune::policy::Planner;

const GUIDED: &str = "search.strategy=guided";

pub fn demands(run: &Run) -> [Demand; 1] {
    [run.demand(0).unwrap()]
}

#[test]
fn the_rate_of_other_traffic_is_no_prediction() {
    let (old, dir) = CASES[0].run(0, &["search.reuse-server=true"]);
    let warm = format!("search.warm-start={}", dir.path().display());
    let (new, _dir) = CASES[0].run(1, &[GUIDED, &warm, "workload.input-len=3600"]);
    assert!(!new.predictions.is_empty());
    for ((index, _), rate) in &new.predictions {
        assert!(*rate < 0.7 * old.states[*index].ranked(0).unwrap().rate);
    }
}

#[test]
fn a_prediction_follows_a_candidate_that_is_measured_again() {
    let case = Case {
        seqs: "4, 256",
        tokens: "2048",
        ..CASES[2]
    };
    let (mut run, _dir) = case.run(0, &[]);
    run.states[0] = Default::default();
    let planner = || Planner::new(&run.header, &demands(&run));
    let (used, mut states) = (planner(), run.states.clone());
    let before = used.predict(&states, 0, 0).unwrap();

    let finding = states[1].workloads.get_mut(&0).unwrap().finding.as_mut();
    finding.unwrap().fit.as_mut().unwrap().cost.per_decode *= 10.0;
    states[1].entries += 1;
    let after = used.predict(&states, 0, 0).unwrap();
    assert!(after != before && Some(after) == planner().predict(&states, 0, 0));
}

#[test]
fn a_rare_class_is_given_the_time_that_its_confirmation_takes() {
    let case = Case {
        workload: "mix: {usual: {share: 90%, input-len: 200, output-len: 10}, rare: {share: 10%, input-len: 400, output-len: 10, slo: {p99-e2el: 300ms}}}",
        slo: "",
        seqs: "64",
        tokens: "512",
        ..CASES[0]
    };
    let (run, _dir) = case.run(0, &[]);
    let state = &run.states[winner(&run).unwrap().0];
    let expected_s = state.finding(0).unwrap().confirm_s.unwrap();
    let confirmation = state.trials.last().unwrap();
    let plan = confirmation.plan;
    assert!(plan.max_requests > 9000 && confirmation.completed > 4500);
    let longest_s = plan.max_requests as f64 / plan.load.rate().unwrap();
    assert!((0.67..1.1).contains(&(expected_s / longest_s)));
}
