//! The container that a Dockerfile's last stage describes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};

use super::container::Container;
use super::files::{Files, Source};
use crate::shell::{self, Place, Shell};

/// Each instruction with its first line, its keyword in capitals, and the rest.
fn instructions(text: &str) -> Vec<(usize, String, String)> {
    let (mut all, mut continues) = (Vec::<(usize, String, String)>::new(), false);
    let lines = text.lines().map(str::trim).zip(1..);
    for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
        let body = line.strip_suffix('\\').unwrap_or(line);
        match all.last_mut() {
            Some((.., rest)) if continues => rest.extend([" ", body]),
            _ => {
                let (keyword, rest) = body.split_once(char::is_whitespace).unwrap_or((body, ""));
                all.push((number, keyword.to_uppercase(), rest.to_owned()));
            }
        }
        continues = line.ends_with('\\');
    }
    all
}

/// A JSON list is run as it stands, and anything else by a shell.
fn command(typed: &str) -> Vec<String> {
    serde_json::from_str(typed)
        .unwrap_or_else(|_| ["/bin/sh", "-c", typed].map(str::to_owned).into())
}

/// `context` is the folder from which files are copied.
pub fn read(shell: &mut Shell, text: &str, path: &Path, context: &Path) -> Result<Container> {
    let origin: Rc<str> = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into();
    let (mut container, mut stages, mut stage) = (Container::default(), HashMap::new(), None);
    shell.within(
        Rc::new(Files::Container(Vec::new())),
        Path::new("/"),
        |shell| {
            for (line, keyword, rest) in instructions(text) {
                let (place, rest) = (
                    Place {
                        origin: origin.clone(),
                        line,
                    },
                    rest.trim(),
                );
                shell.move_to(place.clone());
                container.is_built |= keyword == "RUN";
                let words = |shell: &mut Shell| -> Result<Vec<String>> {
                    let typed = serde_json::from_str(rest)
                        .or_else(|_| shell::words(rest))
                        .with_context(|| place.to_string())?;
                    typed
                        .iter()
                        .filter(|word| !word.starts_with("--"))
                        .map(|word| shell.interpolate(word))
                        .collect()
                };
                match keyword.as_str() {
                    "FROM" => {
                        let words = words(shell)?;
                        stages.extend(stage.take().map(|name| (name, container.clone())));
                        let fresh = || Container {
                            image: words.first().cloned(),
                            place: place.clone(),
                            ..Container::default()
                        };
                        container = words
                            .first()
                            .and_then(|image| stages.get(image))
                            .cloned()
                            .unwrap_or_else(fresh);
                        stage = words.get(2).cloned();
                    }
                    "ENV" | "ARG" => {
                        let words = words(shell)?;
                        let pairs: Vec<(&str, String)> = match &words[..] {
                            [name, value @ ..] if !name.contains('=') && keyword == "ENV" => {
                                vec![(name, value.join(" "))]
                            }
                            _ => words
                                .iter()
                                .filter_map(|word| word.split_once('='))
                                .map(|(name, value)| (name, value.to_owned()))
                                .collect(),
                        };
                        for (name, value) in pairs {
                            shell.export(name, value.clone());
                            container
                                .env
                                .extend((keyword == "ENV").then(|| (name.to_owned(), value)));
                        }
                    }
                    "WORKDIR" => {
                        container.dir = Some(
                            container
                                .dir
                                .take()
                                .unwrap_or("/".into())
                                .join(shell.interpolate(rest)?),
                        )
                    }
                    "COPY" | "ADD"
                        if !rest.contains("--from")
                            && let [sources @ .., target] = &words(shell)?[..] =>
                    {
                        let inside = container.dir.clone().unwrap_or("/".into()).join(target);
                        for source in sources.iter().map(|source| context.join(source)) {
                            let is_into_folder = source.is_file()
                                && (target.ends_with(['/', '.']) || sources.len() > 1);
                            let path: PathBuf = if is_into_folder {
                                inside.join(source.file_name().unwrap_or_default())
                            } else {
                                inside.clone()
                            };
                            container.mounts.push((path, Source::Host(source)));
                        }
                    }
                    "ENTRYPOINT" => {
                        (container.entrypoint, container.place) = (Some(command(rest)), place)
                    }
                    "CMD" => (container.args, container.place) = (command(rest), place),
                    _ => {}
                }
            }
            Ok(())
        },
    )?;
    // Docker does not pass CMD to an entry point that a shell runs.
    if container
        .entrypoint
        .as_ref()
        .is_some_and(|words| words.len() == 3 && words[0] == "/bin/sh")
    {
        container.args.clear();
    }
    Ok(container)
}
