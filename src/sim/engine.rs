//! The scheduler in real time, on a thread of its own.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::lengths::Lengths;
use super::options::Options;
use super::plugin::{Conduct, Plugin};
use crate::domain::Variant;
use crate::domain::mix;
use crate::engine::vllm::plugin::{self, Message};
use crate::performance::scheduler::Scheduler;

/// A simulated out-of-memory fault strikes once this many requests run at once.
const OOM_RUNNING: usize = 12;

pub struct State {
    /// Each request is sent the number of its tokens so far. Its channel closes when it ends.
    pub scheduler: Scheduler<UnboundedSender<u32>>,
    pub dead: bool,
    pub frozen: bool,
    received: u64,
    /// Answered with an error.
    pub refused: u64,
    pub lengths: Lengths,
}

pub struct Engine {
    pub options: Options,
    /// Requests to generate, whether or not they reach the scheduler.
    pub offered: AtomicU32,
    state: Mutex<State>,
    work: Condvar,
}

impl Engine {
    pub fn start(options: Options) -> Arc<Engine> {
        let state = State {
            scheduler: Scheduler::new(options.limits, options.chunked_prefill),
            dead: false,
            frozen: false,
            received: 0,
            refused: 0,
            lengths: Lengths::default(),
        };
        let engine = Arc::new(Engine {
            options,
            offered: AtomicU32::new(0),
            state: Mutex::new(state),
            work: Condvar::new(),
        });
        let stepping = Arc::clone(&engine);
        std::thread::spawn(move || stepping.run());
        engine
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `tokens` are the prompt's and then those of the answer, which the cache keeps too.
    pub fn submit(
        &self,
        tokens: &[u32],
        output: u32,
        salt: u64,
        priority: i64,
    ) -> UnboundedReceiver<u32> {
        let prompt = tokens.len() as u32 - output;
        let cacheable = if self.options.prefix_caching {
            tokens
        } else {
            &[]
        };
        let blocks = cacheable.chunks_exact(self.options.limits.block_size as usize);
        let hashes = blocks.scan(salt, |hash, block| {
            *hash = block
                .iter()
                .fold(*hash, |hash, token| mix(hash, (*token).into()));
            Some(*hash)
        });
        let (hashes, (sender, receiver)) = (hashes.collect(), unbounded_channel());
        let mut state = self.state();
        state.received += 1;
        if !state.dead {
            state
                .scheduler
                .add(sender, (prompt, output), hashes, priority);
            state.lengths.count(prompt, output);
            self.work.notify_one();
        }
        receiver
    }

    fn run(&self) {
        let mut step_end = Instant::now();
        let mut state = self.state();
        loop {
            state.scheduler.abort(UnboundedSender::is_closed);
            if state.scheduler.is_idle() {
                state = self
                    .work
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner);
                step_end = Instant::now();
                continue;
            } else if self.breaks_down(&mut state) {
                break;
            }
            let batch = state.scheduler.schedule();
            drop(state);
            // Deadlines add up, so that oversleeping one step does not slow the server down.
            step_end = step_end.max(Instant::now() - Duration::from_millis(20))
                + Duration::from_secs_f64(self.options.profile.step_s(&batch));
            std::thread::sleep(step_end.saturating_duration_since(Instant::now()));
            state = self.state();
            let interval = self.options.stream_interval;
            state.scheduler.complete(
                || self.options.profile.accepted_tokens(rand::random),
                |sequence, new| {
                    if (sequence.emitted - 1) % interval < new || sequence.is_finished() {
                        let _ = sequence.tag.send(sequence.emitted);
                    }
                },
            );
        }
        if state.dead {
            state.scheduler.abort(|_| true);
            drop(state);
            // vLLM's watchdog notices a little later, and exits as if all were well.
            std::thread::sleep(Duration::from_millis(500));
            std::process::exit(0);
        }
    }

    fn breaks_down(&self, state: &mut State) -> bool {
        let options = &self.options;
        let first_time = || {
            options
                .fault_once
                .as_ref()
                .is_none_or(|path| std::fs::File::create_new(path).is_ok())
        };
        let due =
            |after: Option<u64>| after.is_some_and(|count| state.received > count) && first_time();
        if options.oom_under_load && state.scheduler.running() >= OOM_RUNNING {
            eprintln!(
                "ERROR torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB."
            );
            state.dead = true;
        } else if due(options.crash_after) {
            eprintln!("ERROR RuntimeError: CUDA error: an illegal memory access was encountered");
            state.dead = true;
        } else {
            state.frozen = due(options.hang_after);
        }
        state.dead || state.frozen
    }
}

impl Plugin {
    pub fn answer(&self, engine: &Engine) -> std::io::Result<()> {
        let request: Message =
            serde_json::from_slice(&std::fs::read(plugin::request_file(&self.dir))?)?;
        let (started, ranks) = (engine.options.limits, u64::from(engine.options.ranks));
        let [most_seqs, most_tokens] =
            [started.max_seqs, started.max_tokens].map(|all| u64::from(all) / ranks);
        let asked = if self.conduct == Conduct::Keep {
            Variant::default()
        } else {
            request.limits
        };
        let tokens = asked.tokens.unwrap_or(most_tokens).clamp(1, most_tokens);
        let seqs = asked
            .seqs
            .unwrap_or(most_seqs)
            .clamp(1, most_seqs.min(tokens));
        match self.conduct {
            Conduct::Ignore => return Ok(()),
            Conduct::Obey => engine.state().scheduler.set_limits(
                (seqs * ranks) as u32,
                (tokens * ranks) as u32,
                asked.long_prefill.and_then(|tokens| tokens.try_into().ok()),
            ),
            Conduct::Keep | Conduct::Pretend => {}
        }
        let limits = Variant {
            seqs: Some(seqs),
            tokens: Some(tokens),
            ..asked
        };
        let answer = serde_json::to_vec(&Message { limits, ..request })?;
        (0..ranks)
            .try_for_each(|rank| std::fs::write(plugin::answer_file(&self.dir, rank), &answer))
    }
}
