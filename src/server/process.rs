//! One server process, held through its supervisor.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::supervisor::{HURRY, LONGEST_STOP, Notice, Orders};
use super::tree::descendants;
use crate::domain::Stop;

/// Dropping it closes the supervisor's pipe, which ends the server too.
pub struct Process {
    supervisor: Child,
    orders: ChildStdin,
    notices: Lines<BufReader<ChildStdout>>,
    leader: Option<Pid>,
    may_detach: bool,
    /// Whether the command could not even be run.
    pub never_ran: bool,
    /// One that the server may make, and that is removed after it.
    pub scratch_file: Option<tempfile::TempPath>,
    ending: Option<Ending>,
    survivors: Vec<i32>,
    /// Before it started.
    oom_kills: Option<u64>,
}

/// How many processes of our container the kernel has killed for its memory limit, under either version of cgroups.
fn oom_kills() -> Option<u64> {
    let files = ["memory.events", "memory/memory.oom_control"];
    let read = |file| std::fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok();
    let counts = files.into_iter().find_map(read)?;
    let mut lines = counts.lines();
    lines.find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[derive(Clone, Debug)]
pub struct Ending {
    pub description: String,
    /// Whether something outside killed it, so that another start may go better.
    pub killed: bool,
    pub succeeded: bool,
}

impl Process {
    pub async fn spawn(
        orders: &Orders,
        dir: &Path,
        env: &[(String, String)],
        unset: &[&str],
    ) -> std::io::Result<Process> {
        // This path holds even if the binary is replaced during the night.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("server-supervisor")
            .arg("guard")
            .current_dir(dir)
            .process_group(0);
        for name in unset {
            command.env_remove(name);
        }
        let mut supervisor = command
            .envs(env.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let (mut stdin, stdout) = supervisor
            .stdin
            .take()
            .zip(supervisor.stdout.take())
            .ok_or(std::io::ErrorKind::BrokenPipe)?;
        stdin
            .write_all(format!("{}\n", serde_json::to_string(orders)?).as_bytes())
            .await?;
        let (notices, may_detach) = (BufReader::new(stdout).lines(), orders.stop_words.is_some());
        Ok(Process {
            supervisor,
            orders: stdin,
            notices,
            leader: None,
            may_detach,
            never_ran: false,
            scratch_file: None,
            ending: None,
            survivors: Vec::new(),
            oom_kills: oom_kills(),
        })
    }

    /// The supervisor, below which every process of the server lies.
    pub fn root(&self) -> i32 {
        self.supervisor.id().map_or(0, |pid| pid as i32)
    }

    /// Returns once the server has ended and its log is complete. May be cancelled and called again.
    pub async fn ended(&mut self) -> Ending {
        while let Ok(Some(line)) = self.notices.next_line().await {
            let notice = serde_json::from_str(&line);
            let succeeded = matches!(
                notice,
                Ok(Notice::Ended {
                    status: Some(0),
                    ..
                })
            );
            let (description, killed) = match notice {
                Ok(Notice::Started(pid)) => {
                    self.leader = Some(Pid::from_raw(pid));
                    continue;
                }
                Ok(Notice::Survivors(pids)) => {
                    self.survivors = pids;
                    continue;
                }
                Ok(Notice::NotStarted(reason)) => {
                    self.never_ran = true;
                    (reason, false)
                }
                // vLLM exits with 0 when it is told to, and when its engine dies.
                Ok(Notice::Ended {
                    status: Some(status),
                    ..
                }) => (
                    format!("it exited with status {status}"),
                    status > 128 || (status == 0 && !self.may_detach),
                ),
                Ok(Notice::Ended { signal, .. }) => (
                    format!("it was killed by signal {}", signal.unwrap_or(0)),
                    true,
                ),
                Err(_) => continue,
            };
            let description = if oom_kills() > self.oom_kills {
                format!(
                    "{description}: the container ran out of host memory (OOMKilled), so raise its memory limit"
                )
            } else {
                description
            };
            (self.ending, self.leader) = (
                Some(Ending {
                    description,
                    killed,
                    succeeded,
                }),
                None,
            );
        }
        // If the supervisor was killed first, the process group is the best that is left.
        if let Some(leader) = self.leader.take() {
            let _ = killpg(leader, Signal::SIGKILL);
        }
        self.ending
            .get_or_insert_with(|| Ending {
                description: "its supervisor was killed".to_owned(),
                killed: true,
                succeeded: false,
            })
            .clone()
    }

    /// Returns the processes that could not be ended.
    pub async fn stop(mut self, stop: &Stop) -> Vec<i32> {
        let _ = self.orders.write_all(b"stop\n").await;
        let (supervisor, asked_at, mut hurried) = (self.supervisor.id(), Instant::now(), false);
        // It is our child and has not been waited for, so its number is still its own.
        while let Some(supervisor) = supervisor.map(|pid| pid as i32) {
            if asked_at.elapsed() > LONGEST_STOP {
                for pid in descendants(supervisor).into_iter().chain([supervisor]) {
                    let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
                }
            }
            // Someone may have stopped it.
            let _ = kill(Pid::from_raw(supervisor), Signal::SIGCONT);
            tokio::select! {
                _ = self.ended() => break,
                () = stop.hurried(), if !hurried => {
                    hurried = true;
                    let _ = self.orders.write_all(format!("{HURRY}\n").as_bytes()).await;
                }
                () = tokio::time::sleep(Duration::from_secs(1)) => {}
            }
        }
        let _ = self.supervisor.wait().await;
        self.survivors
    }
}
