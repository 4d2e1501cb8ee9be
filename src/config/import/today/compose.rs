//! The services of a Compose file, with the variables of the `.env` beside it.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::container::{Container, published_address};
use super::dockerfile;
use super::files::{Files, Source, env_file};
use super::search::Search;
use super::texts::read_text;
use crate::config::node::{Kind, Node};
use crate::config::read_flags::item_words;
use crate::shell::{self, Shell, Surroundings};

const CURE: &str = "give the output of `docker compose config`";

/// Compose fills in variables before it reads anything else.
fn interpolated(shell: &mut Shell, node: &Node) -> Result<Node> {
    shell.move_to(node.place());
    let kind = match &node.kind {
        Kind::Scalar(serde_json::Value::String(text)) if text.contains('$') => {
            Kind::Scalar(shell.interpolate(text)?.into())
        }
        Kind::Scalar(_) => node.kind.clone(),
        Kind::List(items) => Kind::List(
            items
                .iter()
                .map(|item| interpolated(shell, item))
                .collect::<Result<_>>()?,
        ),
        Kind::Map(entries) => {
            let entries = entries
                .iter()
                .map(|(key, node)| Ok((key.clone(), interpolated(shell, node)?)));
            Kind::Map(entries.collect::<Result<_>>()?)
        }
    };
    Ok(node.with(kind))
}

fn words(node: &Node) -> Result<Vec<String>> {
    match &node.kind {
        Kind::List(items) => Ok(items
            .iter()
            .map(item_words)
            .collect::<Result<Vec<_>>>()?
            .concat()),
        _ => shell::words(&node.text()?).map_err(|error| node.error(error)),
    }
}

/// What its `build` makes, where the Dockerfile is there.
fn built(shell: &mut Shell, service: &Node, dir: &Path) -> Result<Option<Container>> {
    let Some(build) = service.find(&["build"]) else {
        return Ok(None);
    };
    let context = dir.join(
        build
            .text()
            .ok()
            .or(build.text_at(&["context"]))
            .unwrap_or_default(),
    );
    let path = context.join(
        build
            .text_at(&["dockerfile"])
            .unwrap_or("Dockerfile".to_owned()),
    );
    let text = read_text(&path).ok();
    text.map(|text| dockerfile::read(shell, &text, &path, &context))
        .transpose()
}

fn add_variables(
    shell: &mut Shell,
    service: &Node,
    dir: &Path,
    container: &mut Container,
) -> Result<()> {
    for file in service
        .find(&["env_file"])
        .map_or(Ok(Vec::new()), Node::items)?
    {
        let path = dir.join(file.text_at(&["path"]).map_or_else(|| file.text(), Ok)?);
        if path.exists()
            || file
                .text_at(&["required"])
                .is_none_or(|required| required != "false")
        {
            container.env.extend(
                env_file(shell, &path).with_context(|| file.error("its variables are needed"))?,
            );
        }
    }
    let given: Vec<(String, Option<String>)> =
        match service.find(&["environment"]).map(|node| &node.kind) {
            Some(Kind::Map(entries)) => entries
                .iter()
                .map(|(name, node)| (name.clone(), node.text().ok()))
                .collect(),
            Some(Kind::List(items)) => {
                let pair = |text: String| {
                    text.split_once('=')
                        .map_or((text.clone(), None), |(name, value)| {
                            (name.to_owned(), Some(value.to_owned()))
                        })
                };
                items
                    .iter()
                    .filter_map(|item| item.text().ok())
                    .map(pair)
                    .collect()
            }
            _ => Vec::new(),
        };
    for (name, value) in given {
        let value = value.map_or_else(|| shell.interpolate(&format!("${{{name}}}")), Ok)?;
        container.env.insert(name, value);
    }
    Ok(())
}

fn container(shell: &mut Shell, service: &Node, dir: &Path) -> Result<Container> {
    let service = &interpolated(shell, service)?;
    if let Some(node) = service.find(&["extends"]) {
        return Err(node.error(format!("this is not followed; {CURE}")));
    }
    let base = built(shell, service, dir)?;
    let image = service.text_at(&["image"]);
    let mut container = base.unwrap_or(Container {
        image: image.clone(),
        ..Container::default()
    });
    container.deployment.image = image;
    container.place = service.find(&["command"]).unwrap_or(service).place();
    if let Some(entrypoint) = service.find(&["entrypoint"]) {
        (container.entrypoint, container.args) = (Some(words(entrypoint)?), Vec::new());
    }
    if let Some(command) = service.find(&["command"]) {
        container.args = words(command)?;
    }
    container.dir = service
        .text_at(&["working_dir"])
        .map(Into::into)
        .or(container.dir);
    add_variables(shell, service, dir, &mut container)?;
    for volume in service.list_at(&["volumes"]) {
        let short = volume.text().ok().and_then(|text| {
            let mut paths = text.split(':').map(str::to_owned);
            paths.next().zip(paths.next())
        });
        let paths = short.or(volume.text_at(&["source"]).zip(volume.text_at(&["target"])));
        container.mounts.extend(paths.map(|(outside, inside)| {
            (
                inside.into(),
                Source::Host(crate::config::node::locate(&outside, dir)),
            )
        }));
    }
    let address = |port: &Node| {
        port.text_at(&["host_ip"])
            .or_else(|| published_address(&port.text().ok()?))
    };
    let reserved = service
        .list_at(&["deploy", "resources", "reservations", "devices"])
        .first();
    let replicas = service
        .text_at(&["deploy", "replicas"])
        .or(service.text_at(&["scale"]));
    let around = &mut container.deployment;
    around.published_on = service
        .list_at(&["ports"])
        .iter()
        .map(address)
        .min()
        .flatten();
    around.replicas = replicas.and_then(|count| count.parse().ok());
    around.gpus = reserved.and_then(|devices| devices.text_at(&["count"])?.parse().ok());
    Ok(container)
}

pub fn read(search: &mut Search, document: &Node, path: &Path) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    let ending = |ending: &str| path.with_extension(format!("override.{ending}"));
    let other = ["yaml", "yml"]
        .map(ending)
        .into_iter()
        .find(|other| other.exists());
    ensure!(
        other.is_none(),
        "Compose lays {} over this file; {CURE}",
        other.unwrap_or_default().display()
    );
    let dotenv = dir.join(".env");
    let defaults = if dotenv.is_file() {
        env_file(&mut search.shell, &dotenv)?
    } else {
        Default::default()
    };
    for (name, service) in document
        .find(&["services"])
        .map_or(Ok(&[][..]), Node::entries)?
    {
        let mut container = search.shell.within(Rc::new(Files::Host), dir, |shell| {
            // The shell's own variables win over those of the file.
            for (name, value) in defaults
                .iter()
                .filter(|(name, _)| Files::Host.variable(name).is_none())
            {
                shell.export(name, value.clone());
            }
            container(shell, service, dir)
        })?;
        container.deployment.service = Some(name.clone());
        search.container(container)?;
    }
    Ok(())
}
