//! How the model is served today: a command, a script, a unit, a Dockerfile, a `vllm serve --config` file, or a Compose or
//! Kubernetes file. Nothing in them is ever run. What cannot be known without running them is refused.

mod compose;
mod container;
mod docker_run;
mod dockerfile;
mod entry_point;
mod files;
mod found;
mod kubernetes;
mod search;
mod server;
mod systemd;
mod texts;

use std::path::Path;
use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use indexmap::IndexMap;
use regex::Regex;

pub use docker_run::container_image;

use crate::config::node::Node;
use crate::domain::{Candidate, text};
use crate::engine::Role;
use crate::engine::vllm::names;
use crate::shell::{Place, Shell};
use files::Files;
pub use found::Today;
use search::Search;
use server::Server;
use texts::read_text;
pub use texts::{Texts, with_texts};

const LAST_RESORT: &str = "Or give the running server's own command line: --baseline /proc/PID/cmdline, or a copy of it such \
    as `kubectl exec POD -- cat /proc/1/cmdline` prints";

fn has_line(text: &str, pattern: &str) -> bool {
    Regex::new(&format!("(?m){pattern}")).is_ok_and(|pattern| pattern.is_match(text))
}

impl Search {
    fn file(&mut self, path: &Path, name: &str) -> Result<()> {
        let text = read_text(path)?;
        let is_yaml = path.extension().is_some_and(|ending| {
            ["yaml", "yml", "json"]
                .iter()
                .any(|it| ending.eq_ignore_ascii_case(it))
        });
        if text.contains('\0') {
            self.process(&text, path)
        } else if has_line(&text, r"\{\{-? *(\.Values|\.Release|include |toYaml )") {
            bail!("{name} is a template of a Helm chart; give the output of `helm template`")
        } else if is_yaml || (has_line(&text, "^(apiVersion|services):") && !text.starts_with("#!"))
        {
            self.yaml(&text, path, name)
        } else if has_line(&text, r"^\[Service\]") {
            systemd::read(self, &text, path, name)
        } else if has_line(&text, r"^(?i:FROM) +\S") && !text.starts_with("#!") {
            let container =
                dockerfile::read(&mut self.shell, &text, path, path.parent().unwrap_or(path))?;
            self.container(container)
        } else if text.trim_start().starts_with('-') {
            self.typed(&text)
        } else {
            self.on_this_machine(|shell| shell.follow_file(&text, path, name))
        }
    }

    /// A copy of /proc/PID/cmdline, with the variables of the `environ` beside it.
    fn process(&mut self, cmdline: &str, path: &Path) -> Result<()> {
        let environ = read_text(&path.with_file_name("environ")).unwrap_or_default();
        let words: Vec<String> = cmdline
            .trim_end_matches(['\0', '\n'])
            .split('\0')
            .map(str::to_owned)
            .collect();
        self.on_this_machine(|shell| {
            for (name, value) in environ.split('\0').filter_map(|pair| pair.split_once('=')) {
                shell.export(name, value.to_owned());
            }
            shell.call(&words).map(drop)
        })
    }

    fn typed(&mut self, command: &str) -> Result<()> {
        // A pasted command may have lost its backslashes.
        static NEXT_FLAG: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\\?\s*\n\s*--").expect("the pattern is valid"));
        let first = command.split_whitespace().take(2).collect::<Vec<_>>();
        let has_only_arguments = match first[..] {
            [flag, ..] if flag.starts_with('-') => true,
            [model, flag] => {
                flag.starts_with("--")
                    && names::is_known(&names::setting_name(flag.split('=').next().unwrap_or(flag)))
                    && !Path::new(model).is_file()
            }
            _ => false,
        };
        let program = if has_only_arguments {
            "vllm serve "
        } else {
            ""
        };
        let script = program.to_owned() + &NEXT_FLAG.replace_all(command.trim(), " --");
        self.on_this_machine(|shell| shell.follow(&script))
    }

    fn yaml(&mut self, text: &str, path: &Path, name: &str) -> Result<()> {
        let documents = Node::parse_documents(text, name)?;
        let has = |key: &str| {
            documents
                .iter()
                .any(|document| document.find(&[key]).is_some())
        };
        if has("kind") {
            return kubernetes::read(self, &documents);
        } else if has("services") {
            return documents
                .iter()
                .try_for_each(|document| compose::read(self, document, path));
        }
        for (key, node) in documents
            .iter()
            .flat_map(|document| document.entries().unwrap_or_default())
        {
            let flag = names::setting_name(key.split('=').next().unwrap_or(key));
            if !names::is_known(&flag) || (flag == "model" && node.text().is_err()) {
                return Err(node.error(
                    "this is no flag of vLLM, so the file is none for `vllm serve --config`. If these are a Helm chart's values, \
                     only the chart knows what they become: give the output of `helm template`",
                ));
            }
        }
        let words = ["vllm", "serve", "--config", &path.to_string_lossy()].map(str::to_owned);
        self.on_this_machine(|shell| shell.call(&words).map(drop))
    }

    fn on_this_machine(&mut self, run: impl FnOnce(&mut Shell) -> Result<()>) -> Result<()> {
        run(&mut self.shell)?;
        let outside = Server {
            files: Rc::new(Files::Host),
            ..Server::default()
        };
        self.take_calls(&outside)
    }

    fn nothing_found(&self, given: &str, is_file: bool) -> anyhow::Error {
        match self.obstacles.last() {
            Some(obstacle) => anyhow!("{obstacle}"),
            None if is_file => {
                anyhow!("{given}: nothing in it starts `vllm serve` or `sglang serve`")
            }
            None => anyhow!(
                "--baseline: found neither a file nor a `vllm serve` command; give the command in quotes, or the file that holds it"
            ),
        }
    }

    /// The one server of this model. Several that differ only in their address are replicas.
    fn choose(&self, model: Option<&str>) -> Result<Today> {
        let is_wanted = |server: &&Server| model.is_some_and(|model| server.serves(model));
        let mut chosen: Vec<&Server> = self.servers.iter().filter(is_wanted).collect();
        if chosen.is_empty() {
            chosen = self.servers.iter().collect();
        }
        if chosen.iter().any(|server| !server.is_guess) {
            chosen.retain(|server| !server.is_guess);
        }
        let several = || {
            let each = chosen.iter().take(10).map(|server| {
                format!(
                    "{} ({})",
                    server
                        .model()
                        .map_or("no model".to_owned(), |model| text::excerpt(&model, 80)),
                    server.place
                )
            });
            each.collect::<Vec<_>>().join(", ")
        };
        if chosen
            .iter()
            .any(|server| server.model() != chosen[0].model())
        {
            bail!(
                "there are servers of several models: {}; name the one to tune after `init`",
                several()
            );
        }
        let mut all = chosen
            .iter()
            .map(|server| server.read(&self.shell))
            .collect::<Result<Vec<Today>>>()?;
        let settings = |today: &Today| {
            let mut own = today.flags.clone();
            own.retain(|flag, _| today.engine.engine().role(flag) != Role::Address);
            (today.engine, own, today.env.clone())
        };
        if all.iter().any(|today| settings(today) != settings(&all[0])) {
            bail!(
                "the model is served in several ways: {}; give the one command that runs today",
                several()
            );
        }
        let addresses: IndexMap<_, _> = all
            .iter()
            .zip(&chosen)
            .map(|(it, server)| {
                (
                    (
                        it.flags.get("port").map(text::word),
                        &server.deployment.service,
                    ),
                    it.replicas,
                )
            })
            .collect();
        let replicas =
            (addresses.len() > 1).then(|| addresses.values().map(|count| count.unwrap_or(1)).sum());
        let mut today = all.swap_remove(0);
        let others = self
            .servers
            .iter()
            .filter(|it| it.model() != chosen[0].model());
        today.others = others.map(|it| it.words.clone()).collect();
        today.replicas = replicas.or(today.replicas);
        Ok(today)
    }
}

impl Today {
    pub fn candidate(&self) -> Candidate {
        Candidate {
            engine: self.engine,
            flags: self.flags.clone(),
            ..Candidate::default()
        }
    }

    /// `given` is a file's path, or else the command itself. `model` chooses among several servers.
    pub fn read(given: &str, model: Option<&str>) -> Result<Today> {
        Today::read_in(
            given,
            model,
            &std::env::current_dir().context("the present folder")?,
        )
    }

    /// The same, as if it were run in `dir`.
    pub fn read_in(given: &str, model: Option<&str>, dir: &Path) -> Result<Today> {
        let path = Path::new(given);
        let is_file = path.exists() && !path.is_dir();
        let place = Place {
            origin: if is_file { given } else { "--baseline" }.into(),
            line: 0,
        };
        let mut search = Search {
            shell: Shell::new(Rc::new(Files::Host), place, dir),
            servers: Vec::new(),
            obstacles: Vec::new(),
        };
        let mut read = || {
            if is_file {
                search.file(&std::path::absolute(path)?, given)?;
            } else {
                search.typed(given)?;
            }
            if search.servers.is_empty() {
                return Err(search.nothing_found(given, is_file));
            }
            search.choose(model)
        };
        let mut today = read().map_err(|error| anyhow!("{error:#}. {LAST_RESORT}"))?;
        today.file = is_file
            .then(|| given.to_owned())
            .filter(|_| !path.starts_with("/proc"));
        let defaulted = &search.shell.defaulted;
        today.remarks.extend((!defaulted.is_empty()).then(|| {
            format!(
                "these are not set here, so their defaults were taken: {}",
                defaulted
                    .iter()
                    .take(30)
                    .cloned()
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        }));
        Ok(today)
    }
}
