//! Live progress: bars on a terminal, and timestamped lines anywhere else.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::console;
use crate::domain::{Clock, Event, Purpose, Sharing, Trial, text};
use crate::engine::Knob::Memory;
use crate::report::Standing;
use crate::run::Update;
use crate::store::{Folder, Run};

pub struct Progress {
    bars: MultiProgress,
    overall: ProgressBar,
    by_candidate: RefCell<HashMap<String, ProgressBar>>,
    warned: RefCell<HashSet<String>>,
    /// Candidates on a server that is up already, for which being ready is no news.
    joining: RefCell<HashSet<String>>,
    latest_line: Cell<Instant>,
}

/// Away from a terminal, a line comes after this long a silence. The journals are read at most as far apart.
const LONGEST_SILENCE: Duration = Duration::from_secs(25);

/// Whether the reader of a log needs it. The other steps of a search are in `trials.csv`.
fn is_news(event: &Event) -> bool {
    match event {
        Event::Trial { trial } => {
            matches!(trial.plan.purpose, Purpose::Alone | Purpose::Confirm)
                || trial.failed > 0
                || trial.client_limited
        }
        _ => true,
    }
}

pub fn bar_style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}

fn trial_line(trial: &Trial) -> String {
    let judgement = &trial.judgement;
    let load = match trial.plan.purpose {
        Purpose::Alone => "one request at a time".to_owned(),
        Purpose::Confirm => format!("confirming {}", trial.plan.load),
        _ => trial.plan.load.to_string(),
    };
    let figure = match judgement.binding.as_ref().zip(judgement.budget_share) {
        Some((key, budget_share)) if !judgement.erring && budget_share < 1e3 => {
            format!(", {key} at {:.0}% of its limit", 100.0 * budget_share)
        }
        _ if trial.completed > 0 => {
            format!(", {} req/s answered", text::figure(judgement.throughput))
        }
        _ => String::new(),
    };
    let note = match &trial.note {
        Some(note) if trial.plan.purpose != Purpose::Alone || trial.failed > 0 => {
            format!("; {note}")
        }
        _ => String::new(),
    };
    let (verdict, requests) = (
        judgement.verdict.name(),
        text::count(trial.completed, "request"),
    );
    format!(
        "{load}: {verdict}{figure} ({requests} in {}{})",
        text::duration(trial.duration_s),
        note
    )
}

fn event_line(event: &Event) -> Option<String> {
    Some(match event {
        Event::Starting {
            joins: Some(lead), ..
        } => format!("sharing the server of {lead}"),
        Event::Starting {
            launch: Some(launch),
            memory_utilization,
            ..
        } if launch.sharing == Sharing::Start => {
            let memory = memory_utilization.map(|share| format!(" at {Memory} {share}"));
            format!("starting a shared server{}", memory.unwrap_or_default())
        }
        Event::Starting {
            memory_utilization: Some(share),
            ..
        } => format!("starting at {Memory} {share}"),
        Event::Starting { .. } => "starting".to_owned(),
        Event::Ready { info, startup_s } => {
            format!(
                "ready after {}{}",
                text::duration(*startup_s),
                info.host
                    .as_ref()
                    .map(|host| format!(" on {host}"))
                    .unwrap_or_default()
            )
        }
        Event::Trial { trial } => trial_line(trial),
        Event::Found { finding, .. } => {
            let rate = finding
                .estimate
                .as_ref()
                .map(|estimate| format!(", {} req/s", text::figure(estimate.rate)));
            format!(
                "{}{} ({})",
                finding.status.name(),
                rate.unwrap_or_default(),
                finding.notes.join("; ")
            )
        }
        Event::Confirmed { rate, .. } => format!("confirmed at {} req/s", text::figure(*rate)),
        Event::Scored { score: Some(score) } => format!("quality {score}"),
        Event::SetAside { reason, .. } => format!("cannot win: {reason}"),
        Event::Fault { fault } => fault.message.clone(),
        Event::Failed { .. } => "failed".to_owned(),
        Event::Recheck => {
            "measuring it again, to check that the machine is as fast as it was".to_owned()
        }
        Event::Profiled { saved: true } => "saved a profiler trace".to_owned(),
        _ => return None,
    })
}

impl Progress {
    pub fn new() -> Rc<Progress> {
        let bars = MultiProgress::new();
        let overall =
            bars.add(ProgressBar::new(0).with_style(bar_style("{bar:20} {elapsed} {wide_msg}")));
        Rc::new(Progress {
            bars,
            overall,
            by_candidate: RefCell::default(),
            warned: RefCell::default(),
            joining: RefCell::default(),
            latest_line: Cell::new(Instant::now()),
        })
    }

    pub fn observer(self: &Rc<Self>) -> Box<dyn Fn(Update)> {
        let progress = Rc::clone(self);
        Box::new(move |update| progress.show(update))
    }

    pub fn notes(self: &Rc<Self>) -> Box<dyn Fn(&str)> {
        let progress = Rc::clone(self);
        Box::new(move |text| progress.line(text))
    }

    fn line(&self, text: &str) {
        self.latest_line.set(Instant::now());
        self.bars.suspend(|| {
            console::note(format!(
                "{} {text}",
                jiff::ZonedDateTime::now().strftime("%Y-%m-%d %H:%M:%S")
            ))
        });
    }

    /// Keeps the overall bar up to date from the journals. Away from a terminal, it breaks a silence with what is under way.
    pub async fn follow(&self, folder: Folder) -> Infallible {
        loop {
            let (began, folder) = (Instant::now(), folder.clone());
            let read = move || {
                Some(Standing::of(
                    &Run::read(folder).ok()?,
                    true,
                    Clock::default().now(),
                ))
            };
            if let Ok(Some(standing)) = tokio::task::spawn_blocking(read).await {
                if self.bars.is_hidden() && self.latest_line.get().elapsed() >= LONGEST_SILENCE {
                    let activities = self.activities();
                    self.line(&[vec![standing.line()], activities].concat().join("; "));
                }
                self.overall.set_length(standing.total as u64);
                self.overall.set_position(standing.done as u64);
                self.overall.set_message(standing.line());
            }
            // The client needs the CPU more, however large the journals are.
            tokio::time::sleep(
                (100 * began.elapsed()).clamp(Duration::from_secs(2), LONGEST_SILENCE),
            )
            .await;
        }
    }

    fn activities(&self) -> Vec<String> {
        let activity = |(id, bar): (&String, &ProgressBar)| {
            let done = (bar.position() > 0).then(|| {
                format!(
                    ", {} completed",
                    text::count(bar.position() as usize, "request")
                )
            });
            format!(
                "{id}: {} for {}{}",
                bar.message(),
                text::duration(bar.elapsed().as_secs_f64()),
                done.unwrap_or_default()
            )
        };
        self.by_candidate.borrow().iter().map(activity).collect()
    }

    /// Each warning is shown once, whatever its figures.
    pub fn warn(&self, text: &str) {
        if self.warned.borrow_mut().insert(text::gist(text)) {
            self.line(&format!("warning: {text}"));
        }
    }

    pub fn clear(&self) {
        self.by_candidate
            .take()
            .into_values()
            .chain([self.overall.clone()])
            .for_each(|bar| bar.finish_and_clear());
    }

    fn activity(&self, id: &str, template: &str, what: String) {
        let mut by_candidate = self.by_candidate.borrow_mut();
        let bar = by_candidate.entry(id.to_owned()).or_insert_with(|| {
            self.bars
                .add(ProgressBar::no_length().with_prefix(id.to_owned()))
        });
        bar.set_style(bar_style(template));
        bar.reset();
        bar.set_message(what);
        if !self.bars.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(250));
        }
    }

    fn show(&self, update: Update) {
        const WAITING: &str = "{spinner} {prefix}: {msg}, {elapsed}";
        match update {
            Update::Event(id, event) => {
                match event {
                    Event::Warning { text } => self.warn(text),
                    Event::Starting { joins: Some(_), .. } => {
                        self.joining.borrow_mut().insert(id.to_owned());
                    }
                    Event::Starting { .. } => self.activity(id, WAITING, "starting".to_owned()),
                    Event::Ready { .. } if self.joining.borrow_mut().remove(id) => return,
                    Event::Ready { .. } => self.activity(id, WAITING, "warming up".to_owned()),
                    Event::Trial { .. } if self.bars.is_hidden() => {
                        self.activity(id, WAITING, "between trials".to_owned())
                    }
                    Event::Stopped { .. } => self
                        .by_candidate
                        .borrow_mut()
                        .remove(id)
                        .iter()
                        .for_each(ProgressBar::finish_and_clear),
                    _ => {}
                }
                event_line(event)
                    .filter(|_| !self.bars.is_hidden() || is_news(event))
                    .iter()
                    .for_each(|line| self.line(&format!("{id}: {line}")));
            }
            Update::TrialBegan(id, plan) => self.activity(
                id,
                "{spinner} {prefix}: {msg}, {pos} requests completed, {elapsed}",
                plan.load.to_string(),
            ),
            Update::Completed(id, count) => self
                .by_candidate
                .borrow()
                .get(id)
                .iter()
                .for_each(|bar| bar.set_position(count as u64)),
            Update::Note(text) => self.line(text),
        }
    }
}
