//! Calls of the user's own `kubectl`, which brings the kubeconfig and its auth plugins.

use std::process::{Output, Stdio};
use std::time::Duration;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::config::Kubernetes;
use crate::domain::text;

/// kubectl's own `--request-timeout` would keep it from finding the cluster from inside a pod.
const PATIENCE: Duration = Duration::from_secs(30);

/// What kubectl says when the API server has understood a request, and would refuse it again.
const REFUSALS: [&str; 7] = [
    "(Forbidden)",
    " is forbidden",
    "(BadRequest)",
    "(Invalid)",
    " is invalid",
    "denied the request",
    "namespaces \"",
];

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Refused(String),
    /// Another try may go better.
    #[error("{0}")]
    Unanswered(String),
}

impl Failure {
    pub fn of(stderr: &[u8]) -> Failure {
        let said = String::from_utf8_lossy(stderr);
        // Lines of its own log begin with a letter and a date, and repeat the last line.
        let is_logged = |line: &&str| line.contains(".go:") || line.starts_with("Warning:");
        let lines: Vec<&str> = said.lines().filter(|line| !is_logged(line)).collect();
        let message = format!("kubectl: {}", text::excerpt(&lines.join(" "), 600));
        if REFUSALS.iter().any(|words| message.contains(words)) {
            Failure::Refused(message)
        } else {
            Failure::Unanswered(message)
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Failure {
        Failure::Unanswered(format!("cannot run kubectl ({error}); is it on PATH?"))
    }
}

pub struct Kubectl<'a>(pub &'a Kubernetes);

impl Kubectl<'_> {
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.0.context.iter().map(|it| format!("--context={it}")));
        command.args(
            self.0
                .namespace
                .iter()
                .map(|it| format!("--namespace={it}")),
        );
        // In a group of its own, so that Ctrl-C does not cut the link over which the last entries come.
        command.args(arguments).process_group(0).kill_on_drop(true);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Runs `words` in the server's container.
    pub fn exec(&self, pod: &str, container: &str, words: &[&str]) -> Command {
        self.command(&[&["exec", "-i", pod, "-c", container, "--"], words].concat())
    }

    pub async fn output(
        mut command: Command,
        input: &[u8],
        patience: Duration,
    ) -> Result<Output, Failure> {
        let mut child = command.spawn()?;
        let stdin = child.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // If it does not read, its status says why.
                let _ = stdin.write_all(input).await;
            }
        };
        let both = async { tokio::join!(feed, child.wait_with_output()).1 };
        let late = |_| Failure::Unanswered("kubectl got no answer in time".to_owned());
        Ok(tokio::time::timeout(patience, both).await.map_err(late)??)
    }

    pub async fn text(&self, arguments: &[&str], input: &str) -> Result<String, Failure> {
        let output = Kubectl::output(self.command(arguments), input.as_bytes(), PATIENCE).await?;
        if output.status.success() {
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        } else {
            Err(Failure::of(&output.stderr))
        }
    }

    /// The objects that it prints, one by one or as a list.
    async fn objects(&self, arguments: &[&str], input: &str) -> Result<Vec<Value>, Failure> {
        let said = self
            .text(&[arguments, &["-o", "json"]].concat(), input)
            .await?;
        let mut objects = Vec::new();
        for object in serde_json::Deserializer::from_str(&said).into_iter::<Value>() {
            let unreadable = |error| Failure::Unanswered(format!("kubectl gave no JSON: {error}"));
            let object = object.map_err(unreadable)?;
            match object["items"].as_array() {
                Some(items) => objects.extend(items.iter().cloned()),
                None => objects.push(object),
            }
        }
        Ok(objects)
    }

    pub async fn list(&self, kinds: &str, filter: &[&str]) -> Result<Vec<Value>, Failure> {
        self.objects(&[&["get", kinds], filter].concat(), "").await
    }

    /// Returns the objects as the API server has completed them.
    pub async fn create(&self, object: &Value, options: &[&str]) -> Result<Vec<Value>, Failure> {
        let arguments = [&["create", "-f", "-"], options].concat();
        self.objects(&arguments, &object.to_string()).await
    }

    /// The Job stays, marked, until its pods are gone.
    pub async fn delete_job(&self, name: &str) -> Result<(), Failure> {
        let options = ["--cascade=foreground", "--wait=false", "--ignore-not-found"];
        let arguments = [&["delete", "job", name], &options[..]].concat();
        self.text(&arguments, "").await.map(drop)
    }
}
