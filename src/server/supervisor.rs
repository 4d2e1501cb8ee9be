//! A small process between servetune and each server, which ends the server's whole tree when servetune asks or dies.
//!
//! A parent-death signal would reach only the direct child, and vLLM's workers outlive that. The supervisor instead
//! holds a pipe from servetune, which closes however servetune ends, and adopts every orphan below it.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::tree::descendants;
use crate::domain::mask;

/// How long a server has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
const STOP_COMMAND_TIME: Duration = Duration::from_secs(30);
/// A process stuck in a driver may ignore even SIGKILL for a while.
const KILL_TIME: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(10);

pub const HURRY: &str = "hurry";
/// The longest that a supervisor may take to end its server.
pub const LONGEST_STOP: Duration = STOP_COMMAND_TIME.saturating_add(KILL_TIME);

/// A service manager signals every process at once, so a second request to stop is no reason to hurry.
#[derive(PartialEq)]
enum Request {
    Stop,
    Hurry,
}

/// The first line on the supervisor's standard input. Any other asks it to stop, and `HURRY` to do so without grace.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub words: Vec<String>,
    pub stop_words: Option<Vec<String>>,
    pub log: PathBuf,
    pub secrets: Vec<String>,
}

/// One line each on the supervisor's standard output.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Started(i32),
    NotStarted(String),
    /// With the exit status, or the signal.
    Ended {
        status: Option<i32>,
        signal: Option<i32>,
    },
    Survivors(Vec<i32>),
}

fn tell(notice: &Notice) {
    // Nobody may be listening any more.
    let _ = writeln!(
        io::stdout(),
        "{}",
        serde_json::to_string(notice).unwrap_or_default()
    );
}

/// The body of the hidden `guard` command.
pub fn run() -> Result<()> {
    let mut first_line = String::new();
    io::stdin().read_line(&mut first_line)?;
    let orders: Orders = serde_json::from_str(&first_line)?;
    orders.secrets.iter().for_each(|secret| mask::add(secret));
    prctl::set_child_subreaper(true)?;
    // Under servetune's own name, `pkill -9 servetune` would take the supervisor too.
    prctl::set_name(c"server-supervisor")?;
    let requests = stop_requests()?;
    let (leader, log_copy) = match spawn(&orders) {
        Ok(started) => started,
        Err(error) => {
            tell(&Notice::NotStarted(format!("{error:#}")));
            return Ok(());
        }
    };
    tell(&Notice::Started(leader.as_raw()));

    let mut ending = None;
    // A launcher that hands the server to a daemon, and ends well, leaves it to the stop command.
    let detached = |ending: &Notice| {
        orders.stop_words.is_some()
            && matches!(
                ending,
                Notice::Ended {
                    status: Some(0),
                    ..
                }
            )
    };
    let mut was_asked = false;
    while ending.as_ref().is_none_or(detached) && !was_asked {
        reap(leader, &mut ending);
        was_asked = requests.recv_timeout(5 * POLL).is_ok();
    }
    let asked_at = Instant::now();
    // Once the leader has been reaped, its number may belong to someone else.
    if ending.is_none() {
        let _ = killpg(leader, Signal::SIGTERM);
    } else {
        signal_all(Signal::SIGTERM, &[]);
    }
    orders
        .stop_words
        .iter()
        .for_each(|words| run_stop_command(words));
    let grace = if was_asked { GRACE } else { GRACE / 10 };
    while reap(leader, &mut None)
        && asked_at.elapsed() < grace
        && requests.recv_timeout(POLL) != Ok(Request::Hurry)
    {}
    while reap(leader, &mut None) && asked_at.elapsed() < KILL_TIME {
        signal_all(Signal::SIGKILL, &[]);
        std::thread::sleep(POLL);
    }
    let survivors = descendants(std::process::id() as i32);
    if !survivors.is_empty() {
        tell(&Notice::Survivors(survivors));
    }
    // A daemon outside our tree may hold the pipe open for ever.
    let _ = log_copy.recv_timeout(Duration::from_secs(1));
    Ok(())
}

/// Yields once for each reason to stop: a line from servetune, its end, or a signal.
fn stop_requests() -> Result<Receiver<Request>> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let (by_signal, requests) = channel();
    let by_pipe = by_signal.clone();
    std::thread::spawn(
        move || while signals.wait().is_ok() && by_signal.send(Request::Stop).is_ok() {},
    );
    std::thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let _ = by_pipe.send(if line == HURRY {
                Request::Hurry
            } else {
                Request::Stop
            });
        }
        let _ = by_pipe.send(Request::Stop);
    });
    Ok(requests)
}

fn spawn(orders: &Orders) -> Result<(Pid, Receiver<()>)> {
    let mut log = OpenOptions::new()
        .create(true)
        .append(true)
        .open(&orders.log)
        .with_context(|| format!("cannot write {}", orders.log.display()))?;
    let (output, output_writer) = io::pipe()?;
    let (program, arguments) = orders.words.split_first().context("the command is empty")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(output_writer.try_clone()?)
        .stderr(output_writer)
        .process_group(0);
    // SAFETY: both calls are single system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            SigSet::empty().thread_set_mask()?;
            // The last defence, should the supervisor itself be killed: vLLM ends its workers on SIGTERM.
            Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)
        });
    }
    let leader = Pid::from_raw(
        command
            .spawn()
            .with_context(|| format!("cannot run {program}"))?
            .id() as i32,
    );

    let (copied, log_copy) = channel();

    std::thread::spawn(move || {
        let (mut output, mut line) = (BufReader::new(output), Vec::new());
        while output
            .by_ref()
            .take(1 << 20)
            .read_until(b'\n', &mut line)
            .is_ok_and(|bytes| bytes > 0)
        {
            // On a full disk the pipe must still be drained, or the server would block.
            let _ = log.write_all(mask::masked(&String::from_utf8_lossy(&line)).as_bytes());
            line.clear();
        }
        let _ = copied.send(());
    });
    Ok((leader, log_copy))
}

/// Collects every child that has ended, and reports the leader's end. Returns whether any child is left.
fn reap(leader: Pid, ending: &mut Option<Notice>) -> bool {
    loop {
        let notice = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return true,
            Ok(WaitStatus::Exited(pid, status)) if pid == leader => Notice::Ended {
                status: Some(status),
                signal: None,
            },
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == leader => Notice::Ended {
                status: None,
                signal: Some(signal as i32),
            },
            Ok(_) | Err(Errno::EINTR) => continue,
            Err(_) => return false,
        };
        tell(ending.insert(notice));
    }
}

fn signal_all(signal: Signal, spared: &[i32]) {
    for pid in descendants(std::process::id() as i32)
        .into_iter()
        .filter(|pid| !spared.contains(pid))
    {
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

fn run_stop_command(words: &[String]) {
    let Some((program, arguments)) = words.split_first() else {
        return;
    };
    let unblock = |command: &mut Command| {
        // SAFETY: a single system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        Ok(())
    };
    // It fails harmlessly if the server is already gone. If it hangs, it is killed with the rest.
    if let Ok(handle) = duct::cmd(program, arguments)
        .stdin_null()
        .stdout_null()
        .stderr_null()
        .before_spawn(unblock)
        .unchecked()
        .start()
        && let Ok(None) = handle.wait_timeout(GRACE)
    {
        // A slow stop command gets more time, but the server's own processes do not.
        let own = handle.pids().into_iter().map(|pid| pid as i32);
        let spared: Vec<i32> = own
            .flat_map(|pid| descendants(pid).into_iter().chain([pid]))
            .collect();
        signal_all(Signal::SIGKILL, &spared);
        let _ = handle.wait_timeout(STOP_COMMAND_TIME - GRACE);
    }
}
