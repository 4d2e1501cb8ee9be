//! The policy decides from the journals alone, so a run that is resumed goes on as it would have.

use std::path::Path;

use servetune::domain::{Ending, Entry, Event, Launch};
use servetune::policy::{self, Action, Policy, Room};
use servetune::store::{Folder, Run};
use tempfile::TempDir;

use crate::predictions::demands;
use crate::simulated::cases::{CASES, Case};
use crate::simulated::deployments::DEPLOYMENTS;
use servetune::domain::Purpose;
use servetune::domain::{Trial, TrialPlan};
use servetune::rate::{CandidateSearch, Context, Demand, Step};

/// When each job began, its first candidate, and the shared server that it started.
fn jobs(run: &Run) -> Vec<(f64, usize, Option<Launch>)> {
    let mut jobs = Vec::new();
    for (index, candidate) in run.sweep().candidates.iter().enumerate() {
        for Entry { at, event } in run.folder.tail(&candidate.id).read().unwrap() {
            if let Event::Starting {
                joins: None,
                launch,
                ..
            } = event
            {
                jobs.push((at, index, launch));
            }
        }
    }
    jobs
}

fn copy_until(from: &Path, to: &Path, mut is_lost: impl FnMut(&serde_json::Value) -> bool) {
    let text = std::fs::read_to_string(from).unwrap_or_default();
    let kept = text
        .split_inclusive('\n')
        .take_while(|line| !is_lost(&serde_json::from_str(line).unwrap()));
    std::fs::create_dir_all(to.parent().unwrap()).unwrap();
    std::fs::write(to, kept.collect::<String>()).unwrap();
}

/// The run as `resume` finds it after a kill just before the job that began `at`. The policy's own entries for that job
/// are lost too.
fn resumed(run: &Run, at: f64, dir: &Path) -> Run {
    let (from, to) = (&run.folder, Folder::at(dir));
    let [old, new] = [from, &to].map(|folder| folder.path.join(Folder::RUN_JOURNAL));
    copy_until(&old, &new, |line| {
        let is_kept = line["event"] == "created" || line["event"] == "job_ended";
        line["at"].as_f64() > Some(at) || (line["at"] == at && !is_kept)
    });
    for candidate in &run.sweep().candidates {
        let [old, new] = [from, &to].map(|it| {
            it.candidate_dir(&candidate.id)
                .join(Folder::CANDIDATE_JOURNAL)
        });
        copy_until(&old, &new, |line| {
            let is_the_policys = ["starting", "corrected", "set_aside"]
                .iter()
                .any(|it| line["event"] == *it);
            line["at"].as_f64() > Some(at) || (line["at"] == at && is_the_policys)
        });
    }
    let mut run = Run::read(to).unwrap();
    let event = policy::resumption(&run, false);
    run.apply(Entry { at, event });
    run
}

/// The trial with which the run goes on after a kill just after `done`, if it goes on with the same candidate.
fn trial_after(run: &Run, demands: &[Demand], index: usize, done: &Trial) -> Option<TrialPlan> {
    let dir = TempDir::new().unwrap();
    let cut = resumed(run, done.ended_at, dir.path());
    let (state, workload) = (cut.states[index].clone(), done.plan.workload);
    let room = Room {
        now: done.ended_at,
        ..Room::default()
    };
    let Action::Start(again) = Policy::new(&cut, demands).next(cut, room).action else {
        return None;
    };
    let task = again
        .job
        .tasks
        .iter()
        .find(|task| task.workload == workload && again.index == index)?;
    let context = Context {
        settings: run.sweep().search.clone(),
        demand: demands[workload].clone(),
        task: task.clone(),
        limits: state.info()?.limits(),
        startup_s: state.startup_s()?,
        time_left_s: f64::MAX,
    };
    let runs = run
        .folder
        .load_runs(&again.job.candidate.id, &state, workload)
        .unwrap();
    let earlier = state
        .finding(workload)
        .filter(|_| state.found_on(workload) == again.job.launch);
    let mut search = CandidateSearch::new(context, runs, earlier.cloned());
    loop {
        match search.next(f64::MAX, f64::MAX) {
            Step::Trial(plan) => return Some(plan),
            Step::Done => return None,
            _ => {}
        }
    }
}

/// A kill inside a job loses the trial under way, which must then be the next.
fn assert_resumes_inside_jobs(run: &Run) {
    let (demands, mut cuts) = (demands(run), 0);
    for (index, state) in run.states.iter().enumerate() {
        for pair in state
            .trials
            .windows(2)
            .filter(|pair| pair[0].start == pair[1].start)
        {
            let (lost, again) = (pair[1].plan, trial_after(run, &demands, index, &pair[0]));
            let again = again.expect("the same candidate goes on");
            assert_eq!((again.purpose, again.seed), (lost.purpose, lost.seed));
            // A finalist's own fit replaces that of its shared server as the prior, which moves a confirmation a little.
            let allowed = if lost.purpose == Purpose::Confirm {
                0.02
            } else {
                0.0
            };
            let ratio = again.load.rate().unwrap() / lost.load.rate().unwrap();
            assert!((ratio - 1.0).abs() <= allowed, "{again:?} for {lost:?}");
            cuts += 1;
        }
    }
    assert!(cuts > 3);
}

/// Each decision is asked of a new planner, with no forecast that the unbroken run had kept.
fn assert_resumes_alike(run: &Run) {
    assert_resumes_inside_jobs(run);
    let demands = demands(run);
    let next = |at: f64| {
        let dir = TempDir::new().unwrap();
        let run = resumed(run, at, dir.path());
        Policy::new(&run, &demands)
            .next(
                run,
                Room {
                    now: at,
                    ..Room::default()
                },
            )
            .action
    };
    let jobs = jobs(run);
    assert!(jobs.len() >= 2);
    for (at, index, launch) in jobs {
        let Action::Start(again) = next(at) else {
            panic!("no job for candidate {index}");
        };
        assert_eq!((again.index, again.job.launch), (index, launch));
        assert_eq!(again.job.candidate, run.sweep().candidates[index]);
    }
    assert_eq!(
        Some(next(run.updated_at)),
        run.ending.clone().map(Action::End)
    );
}

#[test]
fn a_listed_sweep_resumed_after_any_trial_or_job_decides_as_the_unbroken_one() {
    let case = Case {
        seqs: "32, 256",
        tokens: "512, 2048",
        ..CASES[0]
    };
    for seed in 0..2 {
        for strategy in ["search.strategy=grid", "search.strategy=guided"] {
            let (run, _dir) = case.run(seed, &[strategy, "sweep.kv-cache-dtype=[auto, fp8]"]);
            assert_resumes_alike(&run);
        }
    }
}

#[test]
fn auto_resumed_after_any_trial_or_job_decides_as_the_unbroken_one() {
    for (deployment, seed) in [(0, 0), (1, 1)] {
        let (run, _dir) = DEPLOYMENTS[deployment]
            .draw(seed)
            .run(&["server.parallel=1"]);
        assert_resumes_alike(&run);
    }
}

#[test]
fn candidates_on_two_models_of_gpu_end_the_run() {
    let (run, _dir) = Case {
        seqs: "32, 256",
        tokens: "512",
        ..CASES[0]
    }
    .run(0, &[]);
    let on = |models: [&str; 2]| {
        let mut run = run.clone();
        for (state, model) in run.states.iter_mut().zip(models) {
            state.ready[0].0.gpu_model = Some(model.to_owned());
        }
        Policy::new(&run, &demands(&run))
            .next(run, Room::default())
            .action
    };
    assert_eq!(on(["H100", "H100"]), Action::End(Ending::Complete));
    assert!(matches!(
        on(["H100", "A100"]),
        Action::End(Ending::Refused(_))
    ));
}
