//! Expands `sweep` and `baseline` into candidates.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;
use serde_json::Value;

use super::flag_values::{overlay, setting};
use super::node::{Kind, Node, canonical_key};
use super::read_flags::{Reader, as_map, read_flags};
use super::read_server::{locate_model, variable};
use super::schema;
use super::secret_signs::{is_harmless, may_be_swept};
use super::secrets::Secrets;
use crate::domain::text;
use crate::domain::{Candidate, EngineName, Flags};
use crate::engine::Knob;
use crate::engine::Role;
use crate::engine::head;
use crate::engine::{Engine, variables};

const MOST_CANDIDATES: usize = 10_000;
const LONGEST_ID: usize = 90;

type Point = IndexMap<String, Value>;

/// The servers that a map of the sweep, or the baseline, is for. `None` if it names none.
pub fn named_servers(map: &Node, known: &[&str]) -> Result<Option<Vec<String>>> {
    let Some(node) = map.any_of(&["server"]) else {
        return Ok(None);
    };
    let names = node.words()?;
    if names.is_empty() || names.iter().any(|name| !known.contains(&name.as_str())) {
        return Err(node.expected(&match known {
            [] => "a name under `servers`, which this file lacks".to_owned(),
            _ => format!("a name under `servers`: {}", known.join(", ")),
        }));
    }
    Ok(Some(names))
}

/// `base` has the server, model, flags and variables that all candidates start from, and `maps` are those of the sweep for it.
pub fn expand(
    base: &Candidate,
    maps: &[Node],
    baseline: &Baseline,
    reader: &mut Reader,
) -> Result<Vec<Candidate>> {
    let dir = reader.dir;
    let mut points: Vec<Point> = Vec::new();
    for map in maps {
        let axes = axes(base.engine(), map)?;
        let size = axes
            .values()
            .fold(1usize, |size, values| size.saturating_mul(values.len()));
        if points.len().saturating_add(size) > MOST_CANDIDATES {
            return Err(map.error(format!(
                "this makes more than the limit of {MOST_CANDIDATES} candidates; shorten the lists"
            )));
        }
        let grow = |points: Vec<Point>, (key, values): (&String, &Vec<Value>)| {
            let with = |point: &Point, value: &Value| {
                point
                    .clone()
                    .into_iter()
                    .chain([(key.clone(), value.clone())])
                    .collect::<Point>()
            };
            points
                .iter()
                .flat_map(|point| values.iter().map(|value| with(point, value)))
                .collect()
        };
        points.extend(axes.iter().fold(vec![Point::new()], grow));
    }
    if points.is_empty() {
        points.push(Point::new());
    }

    let mut candidates: Vec<Candidate> = Vec::new();
    let (mut seen, mut ids) = (HashSet::new(), HashSet::new());
    for point in points {
        let mut candidate = at(base, point, dir);
        let identity = candidate.identity(|_| false);
        if seen.insert(identity.clone()) {
            while !ids.insert(candidate.id.to_lowercase()) || candidate.id == "baseline" {
                candidate.id = format!("{}-{}", candidate.id, digest(&identity));
            }
            candidates.push(candidate);
        }
    }
    if let Some(baseline) = read_baseline(baseline, base, &candidates, reader)? {
        let protective = baseline
            .flags
            .iter()
            .filter(|(flag, _)| baseline.engine().role(flag) == Role::Protective);
        for (flag, value) in protective {
            for candidate in candidates
                .iter_mut()
                .filter(|it| !it.swept.contains_key(flag))
            {
                candidate.flags.entry(flag.clone()).or_insert(value.clone());
            }
        }
        match candidates.iter_mut().find(|it| it.is_same(&baseline)) {
            Some(same) => same.baseline = true,
            None => candidates.push(baseline),
        }
    }
    Ok(candidates)
}

/// One map of the sweep, as alternatives by key.
fn axes(engine: &dyn Engine, map: &Node) -> Result<IndexMap<String, Vec<Value>>> {
    let mut entries = Vec::new();
    for (key, node) in map.entries()? {
        match &node.kind {
            _ if canonical_key(key) == "server" => {}
            Kind::Map(variables) if canonical_key(key) == "env" => entries.extend(
                variables
                    .iter()
                    .map(|(name, node)| (format!("env.{name}"), node)),
            ),
            _ => entries.push((key.clone(), node)),
        }
    }
    let mut axes = IndexMap::new();
    for (typed, node) in entries {
        let alternatives = if canonical_key(&typed) == "label" {
            vec![node.clone()]
        } else {
            node.items()?
        };
        let settings = alternatives
            .iter()
            .map(|item| swept_setting(engine, &typed, item))
            .collect::<Result<Vec<_>>>()?;
        let key = settings[0].0.clone();
        if let Some((other, _)) = settings.iter().find(|(other, _)| *other != key) {
            return Err(node.error(format!(
                "these values set both `{key}` and `{other}`; put them into two maps of the sweep"
            )));
        }
        if axes
            .insert(
                key.clone(),
                settings.into_iter().map(|(_, value)| value).collect(),
            )
            .is_some()
        {
            return Err(node.error(format!(
                "`{key}` is swept twice in this map; join the lists"
            )));
        }
    }
    Ok(axes)
}

fn swept_setting(engine: &dyn Engine, typed: &str, node: &Node) -> Result<(String, Value)> {
    let text_or_null = |text: Result<String>| {
        if node.is_null() {
            Ok(Value::Null)
        } else {
            text.map(Value::from)
        }
    };
    let (key, value) = match typed
        .split_once('.')
        .filter(|(head, _)| head.eq_ignore_ascii_case("env"))
    {
        Some((_, name)) => (format!("env.{name}"), text_or_null(variable(name, node))?),
        None if ["model", "label"].contains(&canonical_key(typed).as_str()) => {
            (canonical_key(typed), text_or_null(node.text())?)
        }
        None => setting(engine, typed, node)?,
    };
    if engine.role(&key).is_secret()
        || key
            .strip_prefix("env.")
            .is_some_and(|name| !value.is_null() && !may_be_swept(name, &text::word(&value)))
    {
        return Err(node.error(
            "this may be a secret, which cannot be swept, because swept values are written to the \
             results; move it under `server`, or sweep references such as \"${NAME}\"",
        ));
    } else if engine.role(&key).is_about_access() || key == "config" {
        return Err(node.error("servetune sets this itself, so it cannot be swept"));
    } else if !engine.is_known(&key)
        && !key.starts_with("env.")
        && (key == "image" || schema::is_own(head(&key)))
    {
        return Err(node.error("only flags of the engine, `model` and `env.NAME` can be swept; list several commands, engines or images under `servers`"));
    }
    Ok((key, value))
}

fn at(base: &Candidate, point: Point, dir: &Path) -> Candidate {
    let mut candidate = Candidate {
        id: match &base.server {
            Some(server) if point.is_empty() => server.clone(),
            _ => base.with_server_in(&id(&point)),
        },
        ..base.clone()
    };
    let mut swept_flags = Flags::new();
    for (key, value) in &point {
        match (key.as_str(), key.strip_prefix("env."), value.as_str()) {
            ("label", ..) | ("model", _, None) => {}
            ("model", _, Some(model)) => candidate.model = locate_model(model, dir),
            (_, Some(_), _) => candidate.set(key, value.clone()),
            _ => drop(swept_flags.insert(key.clone(), value.clone())),
        }
    }
    overlay(&mut candidate.flags, &swept_flags);
    candidate.swept = point;
    candidate.invalid = candidate.refusal();
    candidate
}

/// Today's flags, as they stand for one server.
pub struct Baseline<'a> {
    pub node: &'a Node,
    /// The one that they are written for, and whether this is its server.
    pub engine: EngineName,
    pub is_todays: bool,
    /// The keys in which another server's own entry wins over them.
    pub overridden: &'a [String],
}

/// Another engine gets what says which model is served on which GPUs, and begins with its own defaults for the rest.
fn port(given: &mut Point, base: &Candidate, warnings: &mut Vec<String>) {
    let is_lost = |key: &String, _: &mut Value| match key.strip_prefix("env.") {
        Some(name) => variables::is_own(name),
        None => key != "label" && Knob::among(Knob::PORTABLE, key).is_none(),
    };
    let lost: Vec<String> = given.extract_if(.., is_lost).map(|(key, _)| key).collect();
    warnings.extend((!lost.is_empty()).then(|| {
        format!(
            "{} does not get these settings of the baseline; add what it needs in their place under `servers`: {}",
            base.engine,
            text::excerpt(&lost.join(", "), 600)
        )
    }));
}

pub fn read_baseline(
    baseline: &Baseline,
    base: &Candidate,
    others: &[Candidate],
    reader: &mut Reader,
) -> Result<Option<Candidate>> {
    let (dir, node, engine) = (reader.dir, baseline.node, baseline.engine.engine());
    let mut given = match node.switch() {
        Ok(false) => return Ok(None),
        Ok(true) => Point::new(),
        Err(_) => {
            let is_ours =
                |key: &str| canonical_key(key) == "label" || canonical_key(key).starts_with("env.");
            let (ours, flags): (Vec<_>, Vec<_>) = as_map(node)?
                .entries()?
                .iter()
                .filter(|(key, _)| canonical_key(key) != "server")
                .cloned()
                .partition(|(key, _)| is_ours(key));
            // Today's keys are not needed to measure today's flags.
            let mut keyless = Reader {
                engine: baseline.engine,
                dir,
                secrets: &mut Secrets::default(),
                access: reader.access,
                warnings: reader.warnings,
            };
            let mut given = keyless.resolve(
                None,
                vec![read_flags(engine, &node.with(Kind::Map(flags)))?],
            )?;
            for (key, node) in &ours {
                let is_swept = others.iter().any(|other| other.swept.contains_key(key));
                let setting = match (key.strip_prefix("env."), node.text()) {
                    (Some(name), Ok(value))
                        if !is_swept && !is_harmless(name, &variable(name, node)?) =>
                    {
                        (
                            key.clone(),
                            reader
                                .secrets
                                .keep_as(&format!("baseline-{name}"), &value)
                                .into(),
                        )
                    }
                    _ => swept_setting(engine, key, node)?,
                };
                given.extend([setting]);
            }
            given
        }
    };
    given.retain(|key, _| {
        !baseline
            .overridden
            .iter()
            .any(|own| own == key || own == head(key))
    });
    if base.engine != baseline.engine {
        port(&mut given, base, reader.warnings);
    }
    let mut point: Point = others
        .iter()
        .flat_map(|candidate| candidate.swept.keys())
        .map(|key| (key.clone(), Value::Null))
        .collect();
    let (swept, rest): (Point, Point) = given
        .into_iter()
        .partition(|(key, _)| point.contains_key(key));
    point.extend(swept);
    // Flags that only the baseline has get no column of their own.
    let base = at(base, rest, dir);
    Ok(Some(Candidate {
        id: match baseline.is_todays {
            true => "baseline".to_owned(),
            false => base.with_server_in("baseline"),
        },
        baseline: true,
        ..at(&base, point, dir)
    }))
}

fn digest(text: &str) -> String {
    format!("{:06x}", crate::domain::digest(text.as_bytes()) & 0xFF_FFFF)
}

/// Text made safe as the name of a folder.
pub fn slug(text: &str) -> String {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c))
        .map(|word| word.trim_matches('.'));
    words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("-")
}

/// Independent of the order of the keys, so that it stays the same when the file is rearranged.
fn id(point: &Point) -> String {
    let short = |key: &str| match Knob::among(
        [Knob::MaxSeqs, Knob::MaxTokens, Knob::TensorParallel],
        key,
    ) {
        Some(knob) => format!("{}-", knob.label()),
        None if key == "label" || key == "model" => String::new(),
        None => format!("{}-", key.trim_start_matches("env.")),
    };
    let mut keys: Vec<&String> = point.keys().collect();
    keys.sort_by_key(|key| {
        (
            ["label", "model", Knob::MaxSeqs.key(), Knob::MaxTokens.key()]
                .iter()
                .position(|first| first == key)
                .unwrap_or(9),
            *key,
        )
    });
    let part = |key: &&String| {
        let mut value = point[*key].clone();
        value.sort_all_objects();
        short(key) + &text::word(&value)
    };
    let exact = keys.iter().map(part).collect::<Vec<_>>().join("_");
    match slug(&exact) {
        _ if exact.is_empty() => "default".to_owned(),
        readable if readable == exact && readable.len() <= LONGEST_ID => readable,
        readable => format!(
            "{}-{}",
            &readable[..readable.len().min(LONGEST_ID)],
            digest(&exact)
        )
        .trim_start_matches('-')
        .to_owned(),
    }
}
