//! Properties of the pure folders, tested without a run.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use servetune::conclude::ranking;
use servetune::domain::{
    Candidate, CandidateState, Entry, Estimate, Event, Finding, Launch, Sharing, Status,
};
use servetune::engine::{DEFAULT, Knob};
use servetune::share::group;
use servetune::space::neighbours::neighbours;

fn candidates() -> impl Strategy<Value = Candidate> {
    let keys = [
        "max-num-seqs",
        "max-num-batched-tokens",
        "tensor-parallel-size",
        "block-size",
        "env.A",
        "env.B",
    ];
    let setting = (
        prop::sample::select(keys.to_vec()),
        prop::sample::select(vec![1u64, 2]),
    );
    prop::collection::vec(setting, 0..5).prop_map(|settings| {
        let mut candidate = Candidate::default();
        settings
            .into_iter()
            .for_each(|(key, value)| candidate.set(key, value));
        candidate
    })
}

fn grid(seqs: &[u64], tokens: &[u64]) -> Vec<Candidate> {
    let yaml = json!({
        "model": "m",
        "sweep": {"max-num-seqs": seqs, "max-num-batched-tokens": tokens},
        "workload": {"input-len": 8, "output-len": 8},
    });
    servetune::config::parse(&yaml.to_string(), "test", "", ".".as_ref(), &[])
        .unwrap()
        .candidates
}

fn found(finding: Finding) -> CandidateState {
    let mut state = CandidateState::default();
    let event = Event::Found {
        workload: 0,
        finding: Box::new(finding),
    };
    state.apply(Entry { at: 0.0, event });
    state
}

fn carrying(rate: f64) -> CandidateState {
    found(Finding::capacity(
        Estimate {
            rate,
            ..Estimate::default()
        },
        Vec::new(),
    ))
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 200, ..Config::default() })]

    #[test]
    fn every_way_to_tell_two_candidates_apart_agrees(a in candidates(), b in candidates()) {
        prop_assert_eq!(a.is_same(&b), a.identity(|_| false) == b.identity(|_| false));
        prop_assert_eq!(a.is_same(&b), a.changes_from(&b).is_empty());
        prop_assert_eq!(a.is_variant_of(&b), a.launch_key() == b.launch_key());
    }

    #[test]
    fn a_candidates_changes_turn_the_other_into_it(a in candidates(), mut b in candidates()) {
        for (key, value) in a.changes_from(&b) {
            b.set(key, value);
        }
        prop_assert!(a.is_same(&b));
    }

    #[test]
    fn the_engine_reads_back_the_command_line_that_it_wrote(candidate in candidates()) {
        let (leading, groups) = servetune::engine::split(&DEFAULT.words(&candidate.flags));
        let read = groups.iter().map(|(typed, words)| (DEFAULT.setting_name(typed), words[0].parse::<Value>().unwrap()));
        prop_assert!(leading.is_empty() && read.eq(candidate.flags));
    }

    #[test]
    fn the_winner_does_not_depend_on_the_order_of_the_sweep_and_is_within_a_tie_of_the_best(
        rates in prop::collection::vec(9.0..10.0f64, 6),
        order in Just(Vec::from_iter(0..6usize)).prop_shuffle(),
    ) {
        let listed = grid(&[16, 64, 256], &[512, 2048]);
        let winner = |order: &[usize]| {
            let (candidates, states): (Vec<_>, Vec<_>) = order.iter().map(|it| (listed[*it].clone(), carrying(rates[*it]))).unzip();
            order[ranking(&candidates, &states, 0)[0]]
        };
        prop_assert_eq!(winner(&order), winner(&[0, 1, 2, 3, 4, 5]));
        prop_assert!(rates.iter().all(|rate| rates[winner(&order)] >= (1.0 - servetune::rate::TIE) * rate));
    }

    #[test]
    fn a_shared_server_has_room_for_each_of_its_candidates(lead in 0..9usize, barred in 0..9usize) {
        let (listed, states) = (grid(&[16, 64, 256], &[512, 1024, 2048]), vec![CandidateState::default(); 9]);
        let shared = group(&listed, &states, lead, Sharing::Start, |index| index != barred);
        prop_assert_eq!(shared.is_none(), lead == barred);
        for (Launch { seqs, tokens, .. }, members) in shared.iter() {
            prop_assert!(members.len() == 8 && !members.contains(&barred));
            prop_assert!(members.iter().all(|it| listed[*it].variant().seqs <= *seqs && listed[*it].variant().tokens <= *tokens));
        }
    }
}

#[test]
fn neighbours_are_mutual_and_one_step_apart() {
    let listed = grid(&[256, 16, 64], &[512, 2048, 1024]);
    let counts: Vec<usize> = (0..9)
        .map(|index| neighbours(&listed, index).len())
        .collect();
    assert_eq!(counts, [2, 2, 3, 2, 2, 3, 3, 3, 4]);
    for index in 0..9 {
        assert!(
            neighbours(&listed, index)
                .iter()
                .all(|other| neighbours(&listed, *other).contains(&index))
        );
    }
}

#[test]
fn rates_are_ranked_per_gpu_and_only_with_the_status_ok() {
    let mut listed = grid(&[16, 64, 256], &[512]);
    listed[0].set(Knob::TensorParallel, 2);
    let pruned = Finding {
        status: Status::Pruned,
        ..carrying(99.0).finding(0).unwrap().clone()
    };
    assert_eq!(
        ranking(&listed, &[carrying(15.0), carrying(10.0), found(pruned)], 0),
        [1, 0]
    );
}
