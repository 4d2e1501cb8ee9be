//! The one loop that sends load: a schedule, an optional cap, and a caller who says when to stop.
//!
//! It runs on a thread of its own, so that nothing else in the process can delay a request or a timestamp.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use reqwest::{Client, Url};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};

use super::connection::Connection;
use super::request::{Failure, send};
use super::stream::{Keep, StreamReader};
use super::tally::{Batch, Detail, Extras, Open, Tally};
use crate::domain::mask;
use crate::domain::{Measurement, Outcome, Record, Watch, text};
use crate::workload::{Bodies, Caller, Keys};

const HEARTBEAT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// Callers come on a schedule fixed in advance. The rate may be infinite.
    Open { rate: f64, cap: Option<usize> },
    /// Each of this many users calls again as soon as its last call has ended.
    Closed(usize),
}

pub struct LoadRun {
    pub connection: Connection,
    /// One for each class.
    pub bodies: Arc<[Bodies]>,
    pub callers: Box<dyn Iterator<Item = Caller> + Send>,
    /// No more requests than this are sent.
    pub most: usize,
    pub pace: Pace,
    pub keys: Keys,
    /// Gaps between chunks count only after this.
    pub ramp_s: f64,
    pub stall_timeout_s: f64,
    pub keep_details: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Breakdown {
    #[error("no token came for {}", text::duration(*.0))]
    Stalled(f64),
    /// The fault lies with this machine, not with the server.
    #[error("{0}")]
    Client(String),
}

enum Report {
    Batch(Box<Batch>),
    End(Extras, Option<Breakdown>),
}

impl LoadRun {
    /// Runs until all callers have been answered, or `watch` says so. Requests still open are then cancelled.
    pub async fn run(self, watch: Watch<'_>) -> (Measurement, Extras, Option<Breakdown>) {
        let (sender, mut reports) = mpsc::unbounded_channel();
        let thread = std::thread::spawn(move || {
            if let Err(error) = self.on_this_thread(&sender) {
                let _ = sender.send(Report::End(
                    Extras::default(),
                    Some(Breakdown::Client(format!("{error:#}"))),
                ));
            }
        });
        let mut measurement = Measurement::default();
        let (extras, breakdown) = loop {
            match reports.recv().await {
                Some(Report::Batch(batch)) => batch.apply(&mut measurement),
                Some(Report::End(extras, breakdown)) => break (extras, breakdown),
                None => {
                    break (
                        Extras::default(),
                        Some(Breakdown::Client(
                            "the load thread ended unexpectedly".to_owned(),
                        )),
                    );
                }
            }
            if watch(&measurement) {
                break (Extras::default(), None);
            }
        };
        // The thread closes its connections as it ends, which is what cancels the requests.
        drop(reports);
        let _ = tokio::task::spawn_blocking(move || thread.join()).await;
        (measurement, extras, breakdown)
    }

    fn on_this_thread(self, reports: &mpsc::UnboundedSender<Report>) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let urls = self
            .bodies
            .iter()
            .map(|bodies| Url::parse(&self.connection.generation_url(bodies.api)));
        let classes = Some(self.bodies.len()).filter(|count| *count > 1);
        let sender = Rc::new(Sender {
            client: self.connection.client()?,
            urls: urls.collect::<Result<_, _>>()?,
            bodies: self.bodies,
            request_id_prefix: self.connection.request_id_prefix,
            keys: self.keys,
            most: self.most,
            all_answered: Notify::new(),
            ramp_s: self.ramp_s,
            keep_details: self.keep_details,
            tally: RefCell::new(Tally::of_classes(classes.unwrap_or(0))),
            origin: Instant::now(),
        });
        let breakdown = tokio::task::LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                () = Rc::clone(&sender).dispatch(self.callers, self.pace) => None,
                () = sender.all_answered.notified() => None,
                () = reports.closed() => None,
                breakdown = sender.report(reports, self.stall_timeout_s) => Some(breakdown),
            }
        });
        let mut tally = sender.tally.borrow_mut();
        let _ = reports.send(Report::Batch(Box::new(tally.batch(sender.now_s()))));
        let _ = reports.send(Report::End(
            std::mem::take(&mut tally.extras),
            breakdown.or(tally
                .exhausted
                .take()
                .map(|failure| Breakdown::Client(failure.to_string()))),
        ));
        Ok(())
    }
}

struct Sender {
    client: Client,
    urls: Vec<Url>,
    request_id_prefix: Option<String>,
    bodies: Arc<[Bodies]>,
    keys: Keys,
    most: usize,
    /// Ends the run while conversations are still in a pause.
    all_answered: Notify,
    ramp_s: f64,
    keep_details: bool,
    tally: RefCell<Tally>,
    origin: Instant,
}

impl Sender {
    fn now_s(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    async fn dispatch(
        self: Rc<Self>,
        callers: Box<dyn Iterator<Item = Caller> + Send>,
        pace: Pace,
    ) {
        let (rate, cap) = match pace {
            Pace::Open { rate, cap } => (rate, cap),
            Pace::Closed(users) => (f64::INFINITY, Some(users)),
        };
        let permits = cap.unwrap_or(usize::MAX).min(u32::MAX as usize >> 3);
        let slots = Arc::new(Semaphore::new(permits));
        let (mut due, _pacing) = pace_on_thread(callers, rate, self.origin);
        let mut last_held_s = 0.0;
        while let Some(caller) = due.recv().await {
            let was_full = slots.available_permits() == 0;
            let Ok(slot) = Arc::clone(&slots).acquire_owned().await else {
                break;
            };
            let scheduled_s = if matches!(pace, Pace::Closed(_)) {
                self.now_s()
            } else {
                caller.unit_time / rate
            };
            // A request behind one that waited for the cap has waited for it too.
            last_held_s = if was_full { self.now_s() } else { last_held_s };
            if caller.delay_s > 0.0 {
                tokio::task::spawn_local(Rc::clone(&self).launch_at(
                    scheduled_s + caller.delay_s,
                    caller,
                    slot,
                ));
            } else {
                self.launch(
                    scheduled_s,
                    (last_held_s - scheduled_s).max(0.0),
                    caller,
                    slot,
                );
            }
        }
        let _ = slots.acquire_many(permits as u32).await;
    }

    async fn launch_at(self: Rc<Self>, due_s: f64, caller: Caller, slot: OwnedSemaphorePermit) {
        tokio::time::sleep_until((self.origin + Duration::from_secs_f64(due_s)).into()).await;
        self.launch(due_s, 0.0, caller, slot);
    }

    /// Sends a caller's present turn, and each later one after its pause. It keeps its slot until the last answer.
    fn launch(
        self: &Rc<Self>,
        scheduled_s: f64,
        held_s: f64,
        mut caller: Caller,
        slot: OwnedSemaphorePermit,
    ) {
        let mut tally = self.tally.borrow_mut();
        if tally.sent >= self.most {
            return;
        } else if tally.in_flight() == 0 {
            tally.last_progress_s = self.now_s();
        }
        let record = Record {
            held_s: held_s as f32,
            ..Record::open(scheduled_s, caller.drawn().shape)
        };
        let (index, sender) = (tally.sent, Rc::clone(self));
        let task = tokio::task::spawn_local(async move {
            let answer = sender.request(index, &caller, record).await;
            if let Some(pause_s) = caller.hear(answer) {
                let due_s = sender.now_s() + pause_s;
                sender.launch_at(due_s, caller, slot).await;
            }
        });
        tally.sent += 1;
        tally.open.insert(
            index,
            Open {
                record,
                task: task.abort_handle(),
            },
        );
    }

    /// Returns the answer, if the next turn needs it.
    async fn request(&self, index: usize, caller: &Caller, mut record: Record) -> Option<String> {
        let (drawn, class) = (caller.drawn(), usize::from(record.class));
        let bodies = &self.bodies[class];
        let body = bodies.body(caller, self.keys);
        let keep = match bodies.carries_answers && caller.has_next_turn() {
            true => Keep::Content,
            false if self.keep_details => Keep::All,
            false => Keep::Nothing,
        };
        let (mut reader, mut detail) = (StreamReader::keeping(keep), Detail::default());
        record.lag_s = ((self.now_s() - record.scheduled_s) as f32 - record.held_s).max(0.0);
        let on_token = |now_s: f64, gap_s: Option<f64>| {
            self.tally
                .borrow_mut()
                .token(index, now_s, gap_s, now_s >= self.ramp_s);
            if self.keep_details {
                detail.gaps_s.extend(gap_s.map(|gap| gap as f32));
            }
        };
        let id = self.request_id_prefix.as_ref();
        let outcome = send(
            &self.client,
            (&self.urls[class], bodies.api),
            (
                body,
                id.and_then(|prefix| format!("{prefix}{index}").try_into().ok()),
            ),
            self.origin,
            &mut reader,
            on_token,
        )
        .await;

        let since_scheduled = |at_s: f64| (at_s - record.scheduled_s) as f32;
        let mut tally = self.tally.borrow_mut();
        match outcome {
            Ok(()) => {
                (record.ttft_s, record.e2el_s) = (
                    since_scheduled(reader.first_token_s),
                    since_scheduled(reader.last_token_s),
                );
                (record.outcome, record.chunks) = (Outcome::Ok, reader.chunks);
                record.input_tokens = reader.usage.prompt_tokens.unwrap_or(drawn.shape.input);
                record.extra_choices = reader.extra_choices;
                let streamed = reader
                    .chunks
                    .saturating_mul(1 + u32::from(reader.extra_choices));
                let guessed = if bodies.api.generates() { streamed } else { 0 };
                record.output_tokens = reader.usage.completion_tokens.unwrap_or(guessed);
                // The history is taken to be as much longer or shorter than was meant as the whole prompt is.
                let longer = f64::from(record.input_tokens) / f64::from(drawn.shape.input);
                record.history_tokens = (f64::from(drawn.shape.history) * longer) as u32;
                let totals = &mut tally.totals;
                totals.doubtful_starts += usize::from(reader.doubtful_start);
                totals.estimated += usize::from(reader.usage.completion_tokens.is_none());
                totals.count_asked(&drawn.shape);
                tally.close(index, record, None);
            }
            Err(failure) => {
                (record.outcome, record.e2el_s) = (Outcome::Failed, since_scheduled(self.now_s()));
                detail.error = mask::masked(&failure.to_string());
                tally.close(index, record, Some(&detail.error));
                if matches!(failure, Failure::Exhausted(_)) {
                    tally.exhausted = Some(failure);
                }
            }
        }
        if self.keep_details {
            let details = &mut tally.extras.details;
            details.resize(details.len().max(index + 1), Detail::default());
            details[index] = Detail {
                text: reader.text.clone().unwrap_or_default(),
                ..detail
            };
        }
        if tally.sent >= self.most && tally.in_flight() == 0 {
            self.all_answered.notify_one();
        }
        reader.text.filter(|_| record.is_ok())
    }

    /// Hands over what has been seen, and notices when the server or this thread stands still.
    async fn report(
        &self,
        reports: &mpsc::UnboundedSender<Report>,
        stall_timeout_s: f64,
    ) -> Breakdown {
        let mut last_beat_s = 0.0;
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let (now_s, mut tally) = (self.now_s(), self.tally.borrow_mut());
            let late_s =
                now_s - std::mem::replace(&mut last_beat_s, now_s) - HEARTBEAT.as_secs_f64();
            tally.totals.client_pause_s = tally.totals.client_pause_s.max(late_s);
            // The server is not to blame for a time in which we did not listen.
            if late_s > 1.0 {
                tally.last_progress_s += late_s;
            } else {
                tally.fail_hung(now_s, stall_timeout_s);
            }
            let _ = reports.send(Report::Batch(Box::new(tally.batch(now_s))));
            if let Some(failure) = tally.exhausted.take() {
                return Breakdown::Client(failure.to_string());
            } else if tally.in_flight() > 0 && now_s - tally.last_progress_s > stall_timeout_s {
                return Breakdown::Stalled(stall_timeout_s);
            }
        }
    }
}

/// Releases each caller at its time, until the returned handle is dropped. tokio's timers would round that up to a
/// millisecond; a sleeping thread is within a tenth of one.
fn pace_on_thread(
    callers: Box<dyn Iterator<Item = Caller> + Send>,
    rate: f64,
    origin: Instant,
) -> (mpsc::Receiver<Caller>, std::sync::mpsc::Sender<()>) {
    let (release, due) = mpsc::channel(1024);
    let (handle, cancelled) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for caller in callers {
            let wait = Duration::try_from_secs_f64(caller.unit_time / rate)
                .unwrap_or(Duration::MAX)
                .saturating_sub(origin.elapsed());
            let ended = !wait.is_zero()
                && cancelled.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected);
            if ended || release.blocking_send(caller).is_err() {
                return;
            }
        }
    });
    (due, handle)
}
