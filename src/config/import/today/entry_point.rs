//! Follows a container to the server that it starts.

use super::container::{Container, Deployment};
use super::docker_run;
use super::files::Files;
use super::search::Search;
use super::server::Server;
use crate::domain::text;
use crate::engine;
use crate::engine::vllm::{image, names};
use crate::shell::Call;
use anyhow::{Result, bail};
use std::path::Path;
use std::rc::Rc;

/// Whether they name a model, and have only flags of vLLM.
pub fn are_servers_arguments(words: &[String]) -> bool {
    let (leading, groups) = engine::split(words);
    let settings = || groups.iter().map(|(name, _)| names::setting_name(name));
    let has_model = leading.len() == 1 && leading[0].contains('/') && !leading[0].ends_with(".sh")
        || settings().any(|name| name == "model");
    has_model && leading.len() <= 1 && settings().all(|name| names::is_known(&name))
}

impl Search {
    pub(super) fn container(&mut self, container: Container) -> Result<()> {
        let is_vllms = container.image.as_deref().is_some_and(image::starts_vllm);
        let names_program = engine::started_by(&container.args).is_some();
        let is_guess = container.entrypoint.is_none()
            && !is_vllms
            && !names_program
            && are_servers_arguments(&container.args);
        let entrypoint = match container.entrypoint {
            Some(words) => words,
            None if (is_vllms && !names_program) || is_guess => {
                vec!["vllm".to_owned(), "serve".to_owned()]
            }
            None => Vec::new(),
        };
        let words = [entrypoint, container.args].concat();
        let (files, found) = (
            Rc::new(Files::Container(container.mounts)),
            self.servers.len(),
        );
        self.shell.move_to(container.place.clone());
        self.shell.within(
            files.clone(),
            container.dir.as_deref().unwrap_or(Path::new("/")),
            |shell| {
                container
                    .env
                    .into_iter()
                    .for_each(|(name, value)| shell.export(&name, value));
                shell.call(&words)
            },
        )?;
        let last = self
            .shell
            .calls
            .last()
            .and_then(|call| call.words.first())
            .cloned();
        let inside = Server {
            files,
            is_guess,
            deployment: Deployment {
                image: (container.image.clone())
                    .filter(|_| !container.is_built)
                    .or(container.deployment.image),
                ..container.deployment
            },
            ..Server::default()
        };
        self.take_calls(&inside)?;
        if self.servers.len() == found
            && container
                .image
                .is_some_and(|image| engine::is_named_in(&image))
        {
            let what = last.map_or("the image's own entry point".to_owned(), |word| {
                format!("`{}`", text::excerpt(&word, 80))
            });
            self.obstacles.push(format!("{}: the container runs {what}, so the command is in a script inside the image; give that script", container.place));
        }
        Ok(())
    }

    /// Finds the servers among the programs that the shell has met. They get their surroundings from `around`.
    pub(super) fn take_calls(&mut self, around: &Server) -> Result<()> {
        let mut follows_server = false;
        for call in std::mem::take(&mut self.shell.calls) {
            if follows_server
                && call
                    .words
                    .first()
                    .is_some_and(|word| word.starts_with("--"))
            {
                bail!(
                    "{}: this line begins with a flag, which a shell would not pass to vLLM; the line above must end with a backslash, and be no comment",
                    call.place
                );
            }
            let found = self.servers.len();
            if let Some(container) = docker_run::read(&mut self.shell, &call)? {
                self.container(container)?;
            } else if let Some(server) = around.started_by(&call) {
                self.servers.push(server);
            } else {
                self.note_doubt(&call);
            }
            follows_server = self.servers.len() > found;
        }
        Ok(())
    }

    fn note_doubt(&mut self, call: &Call) {
        let Some(program) = call.words.first() else {
            return;
        };
        let obstacle = match self.shell.doubts_in(program).next() {
            Some(doubt) => doubt.to_string(),
            None if program.contains("${") => format!(
                "{}: nothing here sets {}",
                call.place,
                text::excerpt(program, 80)
            ),
            None if call.words.iter().any(|word| {
                ["vllm serve", "sglang serve", "sglang.launch_server "]
                    .iter()
                    .any(|it| word.contains(it))
            }) =>
            {
                format!(
                    "{}: `{}` is given the command as text, which is not followed; give that command alone",
                    call.place,
                    text::excerpt(program, 80)
                )
            }
            None => return,
        };
        self.obstacles.push(obstacle);
    }
}
