//! The one loop that sends load: a schedule, an optional cap, and a caller who says when to stop.
//!
//! It runs on a thread of its own, so that nothing else in the process can delay a request or a timestamp.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use reqwest::{Client, Url};
use tokio::sync::{Semaphore, mpsc};

use super::connection::Connection;
use super::request::{Failure, send};
use super::stream::StreamReader;
use super::tally::{Batch, Detail, Extras, Open, Tally};
use crate::domain::mask;
use crate::domain::{Measurement, Outcome, Record, Watch, text};
use crate::workload::{Bodies, Drawn};

const HEARTBEAT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// On a schedule fixed in advance. The rate may be infinite.
    Open { rate: f64, cap: Option<usize> },
    /// Each of this many users sends again as soon as it is answered.
    Closed(usize),
}

pub struct LoadRun {
    pub connection: Connection,
    pub url: String,
    pub bodies: Arc<Bodies>,
    pub draws: Box<dyn Iterator<Item = Drawn> + Send>,
    pub pace: Pace,
    /// The keys for this run's shared prefixes, and for its first request.
    pub trial_key: u64,
    pub first_serial: u64,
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
    /// Runs until the draws are exhausted and answered, or `watch` says so. Requests still open are then cancelled.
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
        let sender = Rc::new(Sender {
            client: self.connection.client()?,
            url: Url::parse(&self.url)?,

            bodies: self.bodies,
            keys: (self.trial_key, self.first_serial),
            ramp_s: self.ramp_s,
            keep_details: self.keep_details,
            tally: RefCell::default(),
            origin: Instant::now(),
        });
        let breakdown = tokio::task::LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                () = Rc::clone(&sender).dispatch(self.draws, self.pace) => None,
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
    url: Url,

    bodies: Arc<Bodies>,
    keys: (u64, u64),
    ramp_s: f64,
    keep_details: bool,
    tally: RefCell<Tally>,
    origin: Instant,
}

impl Sender {
    fn now_s(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    async fn dispatch(self: Rc<Self>, draws: Box<dyn Iterator<Item = Drawn> + Send>, pace: Pace) {
        let (rate, cap) = match pace {
            Pace::Open { rate, cap } => (rate, cap),
            Pace::Closed(users) => (f64::INFINITY, Some(users)),
        };
        let permits = cap.unwrap_or(usize::MAX).min(u32::MAX as usize >> 3);
        let slots = Arc::new(Semaphore::new(permits));
        let (mut due, _pacing) = pace_on_thread(draws, rate, self.origin);
        let mut last_held_s = 0.0;
        while let Some(drawn) = due.recv().await {
            let was_full = slots.available_permits() == 0;
            let Ok(slot) = Arc::clone(&slots).acquire_owned().await else {
                break;
            };
            let scheduled_s = if matches!(pace, Pace::Closed(_)) {
                self.now_s()
            } else {
                drawn.unit_time / rate
            };
            // A request behind one that waited for the cap has waited for it too.
            last_held_s = if was_full { self.now_s() } else { last_held_s };
            let record = Record {
                held_s: (last_held_s - scheduled_s).max(0.0) as f32,
                ..Record::open(scheduled_s, drawn.shape)
            };
            let mut tally = self.tally.borrow_mut();
            if tally.in_flight() == 0 {
                tally.last_progress_s = self.now_s();
            }
            let (index, sender) = (tally.sent, Rc::clone(&self));
            let task = tokio::task::spawn_local(async move {
                sender.request(index, drawn, record).await;
                drop(slot);
            })
            .abort_handle();
            tally.sent += 1;
            tally.open.insert(index, Open { record, task });
        }
        let _ = slots.acquire_many(permits as u32).await;
    }

    async fn request(&self, index: usize, drawn: Drawn, mut record: Record) {
        let body = self
            .bodies
            .body(&drawn, self.keys.0, self.keys.1 + index as u64);
        let (mut reader, mut detail) = (
            StreamReader::keeping_text(self.keep_details),
            Detail::default(),
        );
        record.lag_s = ((self.now_s() - record.scheduled_s) as f32 - record.held_s).max(0.0);
        let on_token = |now_s: f64, gap_s: Option<f64>| {
            self.tally
                .borrow_mut()
                .token(index, now_s, gap_s, now_s >= self.ramp_s);
            if self.keep_details {
                detail.gaps_s.extend(gap_s.map(|gap| gap as f32));
            }
        };
        let outcome = send(
            &self.client,
            &self.url,
            body,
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
                record.output_tokens = reader.usage.completion_tokens.unwrap_or(streamed);
                let totals = &mut tally.totals;
                totals.doubtful_starts += usize::from(reader.doubtful_start);
                totals.estimated += usize::from(reader.usage.completion_tokens.is_none());
                totals.asked_output += u64::from(drawn.shape.output);
                totals.sent_input += u64::from(drawn.shape.input);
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
                text: reader.text.unwrap_or_default(),
                ..detail
            };
        }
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

/// Releases each request at its time, until the returned handle is dropped. tokio's timers would round that up to a
/// millisecond; a sleeping thread is within a tenth of one.
fn pace_on_thread(
    draws: Box<dyn Iterator<Item = Drawn> + Send>,
    rate: f64,
    origin: Instant,
) -> (mpsc::Receiver<Drawn>, std::sync::mpsc::Sender<()>) {
    let (release, due) = mpsc::channel(1024);
    let (handle, cancelled) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for drawn in draws {
            let wait = Duration::try_from_secs_f64(drawn.unit_time / rate)
                .unwrap_or(Duration::MAX)
                .saturating_sub(origin.elapsed());
            let ended = !wait.is_zero()
                && cancelled.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected);
            if ended || release.blocking_send(drawn).is_err() {
                return;
            }
        }
    });
    (due, handle)
}
