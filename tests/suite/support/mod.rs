//! Runs the binary in a scratch folder. Shared with the benchmarks, each of which uses only a part.
#![allow(dead_code)]

pub mod chromium;
pub mod cluster;
pub mod paced;
pub mod router;
pub mod sglang;
pub mod stand_in;
pub mod vllm;

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_servetune");

/// Two candidates that are far apart, and take a few seconds in all.
pub const QUICK: &str = "\
model: m
server: {simulate: h100-8b}
sweep: {max-num-seqs: [1, 4]}
workload: {input-len: 100, output-len: 4}
slo: {p90-e2el: 400ms}
search: {max-trial-time: 1s, tolerance: 20%}
";

/// Makes `QUICK` one candidate at one rate.
pub const ONE: &str = "--set sweep=null --set 'search.rates=[50]' --set slo.p90-e2el=5s";

/// The end of a wrapper that hands its arguments to the simulator.
pub const SERVE: &str = "exec $SERVETUNE sim serve \"$@\"";

/// The dimensions of Llama 3.1.
pub const LLAMA_70B: &str = include_str!("../../../examples/models/llama-70b/config.json");
pub const LLAMA_8B: &str = r#"{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}"#;

pub type Row = HashMap<String, String>;

pub fn number(row: &Row, column: &str) -> f64 {
    row[column]
        .parse()
        .unwrap_or_else(|_| panic!("{column} is not a number in {row:?}"))
}

/// Generous, because it only bounds a test that is failing.
const PATIENCE: Duration = Duration::from_secs(1500);

#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(began.elapsed() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_within(Duration::from_secs(300), what, || holds().then_some(()));
}

pub fn signal(pid: i32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid), signal);
}

/// The answer of a server on loopback to a GET, with its head.
pub fn page(url: &str, path: &str) -> std::io::Result<String> {
    use std::io::{Read, Write};
    let (mut stream, mut answer) = (
        std::net::TcpStream::connect(url.trim_start_matches("http://"))?,
        String::new(),
    );
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut answer).map(|_| answer)
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Ended {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Ended {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no `{text}` in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn omits(self, text: &str) -> Ended {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "`{text}` in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// The servers that it says it started. A line that breaks a silence says for how long one has been starting.
    pub fn starts(&self) -> usize {
        let is_start =
            |line: &&str| line.contains(": starting") && !line.contains(": starting for ");
        self.stderr.lines().filter(is_start).count()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

/// A process that is ended when this is dropped.
pub struct Running {
    child: Child,
    streams: [PathBuf; 2],
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.streams[1]).unwrap()).into_owned()
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        wait_until(text, || !self.is_alive() || self.stderr().contains(text));
        assert!(
            self.stderr().contains(text),
            "it ended without `{text}`:\n{}",
            self.stderr()
        );
    }

    pub fn wait(mut self) -> Ended {
        let status = wait_within(PATIENCE, "the process to end", || {
            self.child.try_wait().unwrap()
        });
        Ended {
            code: status.code(),
            stdout: std::fs::read_to_string(&self.streams[0]).unwrap(),
            stderr: self.stderr(),
        }
    }

    pub fn end_with(mut self, how: Signal) -> Ended {
        if self.is_alive() {
            signal(self.pid(), how);
        }
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.is_alive() {
            signal(self.pid(), Signal::SIGCONT);
            signal(self.pid(), Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}

pub struct Scratch {
    dir: TempDir,
    pub env: Vec<(&'static str, String)>,
    launches: AtomicUsize,
}

impl Scratch {
    pub fn new() -> Scratch {
        let dir = TempDir::new().unwrap();
        let env = vec![
            ("HF_HUB_OFFLINE", "1".to_owned()),
            ("SERVETUNE_LOCK_DIR", dir.path().display().to_string()),
        ];
        Scratch {
            dir,
            env,
            launches: AtomicUsize::new(0),
        }
    }

    /// With `yaml` as sweep.yaml.
    pub fn with(yaml: &str) -> Scratch {
        let scratch = Scratch::new();
        scratch.write("sweep.yaml", yaml);
        scratch
    }

    /// With the files of a folder of `tests/cases`, and `servetune` on PATH.
    pub fn case(name: &str) -> Scratch {
        let (scratch, programs) = (Scratch::new(), Path::new(BINARY).parent().unwrap());
        let files = format!("{}/tests/cases/{name}/.", env!("CARGO_MANIFEST_DIR"));
        scratch.launch("cp", &["-r", &files, "."]).wait().exits(0);
        let own = scratch.path("");
        scratch
            .set(
                "PATH",
                format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()),
            )
            .set("TMPDIR", own.display())
    }

    /// A sweep whose server is a shell script.
    pub fn wrapped(body: &str) -> Scratch {
        let scratch = Scratch::with(&QUICK.replace("simulate: h100-8b", "command: ./serve"));
        scratch.script("serve", body);
        scratch
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Scratch {
        self.env.push((name, value.to_string()));
        self
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    /// A shell script in which `$SERVETUNE` is the binary.
    pub fn script(&self, name: &str, body: &str) {
        // A file that this process had open for writing cannot be run while another thread's fork still holds it.
        self.write(
            "script.txt",
            format!("#!/bin/bash\nSERVETUNE='{BINARY}'\n{body}\n"),
        );
        self.launch("install", &["-D", "script.txt", name])
            .wait()
            .exits(0);
        assert!(self.path(name).metadata().unwrap().permissions().mode() & 0o100 != 0);
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        std::fs::read_to_string(self.path(&name))
            .unwrap_or_else(|error| panic!("{}: {error}", name.as_ref().display()))
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn table(&self, name: &str) -> Vec<Row> {
        csv::Reader::from_path(self.path(name))
            .unwrap()
            .deserialize()
            .map(Result::unwrap)
            .collect()
    }

    /// One column of a run's `results.csv`.
    pub fn column(&self, run: &str, name: &str) -> Vec<String> {
        self.table(&format!("{run}/results.csv"))
            .iter()
            .map(|row| row[name].clone())
            .collect()
    }

    /// The whole lines of a candidate's journal that hold this event.
    pub fn events(&self, run: &str, id: &str, event: &str) -> Vec<Value> {
        let journal =
            std::fs::read_to_string(self.path(format!("{run}/candidates/{id}/journal.jsonl")))
                .unwrap_or_default();
        let entries = journal
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.filter(|entry| entry["event"] == event).collect()
    }

    pub fn launch(&self, program: &str, arguments: &[impl AsRef<str>]) -> Running {
        let number = self.launches.fetch_add(1, Ordering::Relaxed);
        let streams = ["out", "err"].map(|stream| self.path(format!(".{number}.{stream}")));
        let mut command = Command::new(program);
        command
            .args(arguments.iter().map(AsRef::as_ref))
            .current_dir(self.dir.path())
            .env_remove("OPENAI_API_KEY")
            .env_remove("CUDA_VISIBLE_DEVICES")
            .envs(self.env.clone());
        command
            .stdin(Stdio::null())
            .stdout(File::create(&streams[0]).unwrap())
            .stderr(File::create(&streams[1]).unwrap());
        Running {
            child: command
                .spawn()
                .unwrap_or_else(|error| panic!("cannot run {program}: {error}")),
            streams,
        }
    }

    /// `line` is split as a shell would split it.
    pub fn start(&self, line: &str) -> Running {
        self.launch(BINARY, &shlex::split(line).unwrap())
    }

    pub fn run(&self, line: &str) -> Ended {
        self.start(line).wait()
    }

    /// Runs sweep.yaml into `out`.
    pub fn sweep(&self, options: &str) -> Ended {
        self.run(&format!("run sweep.yaml --out out {options}"))
    }

    /// A simulated server of the model `m`, with its URL.
    pub fn simulator(&self, flags: &str) -> (Running, String) {
        let mut server = self.start(&format!("sim serve m --port 0 {flags}"));
        let url = wait_within(PATIENCE, "the simulator", || {
            assert!(server.is_alive(), "{}", server.stderr());
            Some(
                server
                    .stderr()
                    .split_once("server on ")?
                    .1
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        });
        (server, url)
    }

    /// The live processes that work in this folder, which are those that the test started, with their command lines.
    pub fn processes(&self) -> Vec<(i32, String)> {
        let dir = self.dir.path().canonicalize().unwrap();
        let ours = procfs::process::all_processes()
            .unwrap()
            .flatten()
            .filter(|process| process.cwd().is_ok_and(|cwd| cwd.starts_with(&dir)));
        ours.filter_map(|process| Some((process.pid, process.cmdline().ok()?.join(" "))))
            .collect()
    }

    pub fn process(&self, part: &str) -> Option<i32> {
        self.processes()
            .into_iter()
            .find(|(_, line)| line.contains(part))
            .map(|(pid, _)| pid)
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.processes(), []);
    }

    #[track_caller]
    pub fn assert_clean_soon(&self) {
        wait_within(Duration::from_secs(10), "every process to end", || {
            self.processes().is_empty().then_some(())
        });
    }

    /// The run in `out` was screened on this class of vLLM's scheduler. A cap that was acknowledged and not kept would have
    /// ended the sharing.
    #[track_caller]
    pub fn assert_shared(&self, scheduler: &str) {
        let measured_on = self.column("out", "measured_on");
        assert!(
            measured_on[0] == "own_start" && measured_on.last().unwrap() == "shared_start",
            "{measured_on:?}"
        );
        let logs = self.files_holding("out", &format!("the limits of this {scheduler}"));
        assert_eq!(logs.lines().count(), 1);
    }

    /// Every file below a folder that holds the text.
    pub fn files_holding(&self, dir: &str, text: &str) -> String {
        self.launch("grep", &["-rlF", text, dir]).wait().stdout
    }
}
