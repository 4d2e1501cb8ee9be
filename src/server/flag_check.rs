//! Has the engine's own parser judge the candidates' flags, without loading a model.
//!
//! The server's command is run once with every value of every flag, since a flag may be repeated and each value is
//! checked, and with one flag that no release has. It therefore ends in the parser, through any wrapper or container.

use std::time::Duration;

use indexmap::IndexSet;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::command::{self, Placement};
use super::ports;
use crate::config::{Sweep, Target, container};
use crate::domain::{Candidate, EngineName, Flags, Stop, text};
use crate::engine::Engine;
use crate::engine::Knob;
use crate::engine::ParserAnswer;
use crate::engine::head;
use crate::engine::variables;
use crate::store::read_log;

const SENTINEL: &str = "--servetune-check";

/// A flag, or one of its values, with the candidates that have it.
pub struct Objection {
    pub reason: String,
    pub candidates: Vec<usize>,
}

#[derive(Default)]
pub struct Objections {
    pub found: Vec<Objection>,
    /// Why the parser has not judged everything.
    pub unanswered: Option<String>,
}

type Setting = (String, Value);

/// Dotted keys become whole values, because vLLM would merge them before it looks at any.
fn settings(candidate: &Candidate) -> impl Iterator<Item = Setting> {
    candidate.flags.iter().map(|(name, value)| {
        let fields = name
            .trim_end_matches('+')
            .rsplit('.')
            .take(name.matches('.').count());
        let value = fields.fold(value.clone(), |value, field| json!({field: value}));
        (head(name).to_owned(), value)
    })
}

fn is_strange(engine: &dyn Engine, name: &str) -> bool {
    engine.takes(head(name)).is_none() && !name.starts_with("sim-")
}

fn suggestion(engine: &dyn Engine, name: &str) -> String {
    match engine.nearest(name) {
        Some(near) if !engine.is_known(name) => format!("did you mean `{near}`?"),
        _ => format!("see `{}`", engine.contract().help),
    }
}

/// A warning for each flag that our own list lacks. It may belong to another release or a plugin.
pub fn strange_flags(sweep: &Sweep) -> Vec<String> {
    let all = sweep.candidates.iter().flat_map(|candidate| {
        let strange = candidate
            .flags
            .keys()
            .filter(|name| is_strange(candidate.engine(), name));
        strange.map(|name| (candidate.engine, head(name)))
    });
    let warning = |(engine, name): (EngineName, &str)| {
        let (release, hint) = (
            engine.engine().contract().release,
            suggestion(engine.engine(), name),
        );
        format!("`{name}` is not a flag of {release}; {hint}")
    };
    all.collect::<IndexSet<_>>()
        .into_iter()
        .map(warning)
        .collect()
}

/// What the command prints before it ends or `deadline` comes. `adjust` may change its words.
async fn output(
    sweep: &Sweep,
    candidate: &Candidate,
    deadline: Instant,
    adjust: impl FnOnce(&mut Vec<String>, usize),
) -> Result<String, String> {
    let run = async {
        let (port, id) = (
            ports::free_port()?.to_string(),
            format!("check-{:08x}", rand::random::<u32>()),
        );
        let gpu = sweep
            .gpus
            .iter()
            .flatten()
            .next()
            .map_or("0", String::as_str);
        let placement = Placement {
            port: &port,
            gpus: gpu,
            id: &id,
        };
        let bare = Candidate {
            flags: Flags::new(),
            ..candidate.clone()
        };
        let mut words = command::program(
            sweep,
            &bare,
            &placement,
            &std::env::current_exe()?.to_string_lossy(),
        );
        // A detached container would not show us its answer.
        if container::engine(&words).is_some() {
            words.retain(|word| word != "-d" && word != "--detach");
        }
        let model = words.len();
        words.extend(command::arguments(sweep, &bare, &placement));
        adjust(&mut words, model);
        let file = tempfile::NamedTempFile::new()?;
        let mut process =
            command::spawn(sweep, candidate, &placement, &words, None, file.path()).await?;
        // A wrapper that drops its arguments starts a real server, which must not get as far as the model.
        let is_serving = async {
            let answer = || {
                sweep
                    .interface_of(candidate)
                    .phrases()
                    .parser_answer(&read_log(file.path(), 0))
            };
            while !matches!(answer(), Some(ParserAnswer::Passed)) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let ended = tokio::select! {
            _ = process.ended() => Ok(()),
            () = is_serving => Err("server.command does not pass on its arguments"),
            () = tokio::time::sleep_until(deadline) => Err("it took too long"),
        };
        let at_once = Stop::default();
        at_once.request(0);
        at_once.request(0);
        process.stop(&at_once).await;
        std::io::Result::Ok(ended.map(|()| read_log(file.path(), 0)))
    };
    run.await
        .map_err(|error| error.to_string())?
        .map_err(str::to_owned)
}

/// What the program of a sweep of one server says its version is, where the command shows how to ask for that.
pub async fn version(sweep: &Sweep, deadline: Instant) -> Option<String> {
    let Target::Command { words, .. } = &sweep.target else {
        return None;
    };
    if words.last()? != "serve" || sweep.is_simulated() {
        return None;
    }
    let ask = |words: &mut Vec<String>, model: usize| {
        drop(
            words.splice(
                model - 1..,
                [sweep.candidates[0]
                    .engine()
                    .contract()
                    .version_word
                    .to_owned()],
            ),
        )
    };
    let said = output(sweep, &sweep.candidates[0], deadline, ask)
        .await
        .ok()?;
    let is_version = |text: &&str| {
        text.starts_with(|c: char| c.is_ascii_digit()) && text.contains('.') && !text.contains(' ')
    };
    let values = said
        .lines()
        .filter_map(|line| line.rsplit("version: ").next());
    values
        .rev()
        .find(is_version)
        .map(|line| text::excerpt(line, 60))
}

/// `members` are candidates that run the same program. The parser names one bad value at a time, so it is asked again
/// without that one.
async fn judge(
    sweep: &Sweep,
    members: &[usize],
    deadline: Instant,
    objections: &mut Objections,
) -> Result<(), String> {
    let first = &sweep.candidates[members[0]];
    let (engine, program) = (sweep.interface_of(first), first.engine);
    let candidates = || {
        members
            .iter()
            .map(|index| (*index, &sweep.candidates[*index]))
    };
    let mut left: IndexSet<Setting> = candidates()
        .flat_map(|(_, candidate)| settings(candidate))
        .collect();
    left.retain(|(name, value)| name != Knob::Memory.key() || value != "auto");
    let mut object = |reason: String, has: &dyn Fn(Setting) -> bool| {
        let candidates = candidates().filter(|(_, candidate)| settings(candidate).any(has));
        objections.found.push(Objection {
            reason,
            candidates: candidates.map(|(index, _)| index).collect(),
        });
    };
    loop {
        let given = left
            .iter()
            .flat_map(|setting| engine.words(&Flags::from([setting.clone()])));
        let ask = |words: &mut Vec<String>, _| words.extend(given.chain([SENTINEL.to_owned()]));
        let said = output(sweep, first, deadline, ask).await?;
        let answer = engine.phrases().parser_answer(&said);
        if let Some(ParserAnswer::UnknownFlags(unknown)) = answer {
            let is_ours = |name: &&String| left.iter().any(|(given, _)| given == *name);
            for name in unknown.iter().filter(is_ours) {
                object(
                    format!(
                        "this {program} has no flag `{name}`; {}",
                        suggestion(engine, name)
                    ),
                    &|(given, _)| given == *name,
                );
            }
            return Ok(());
        }
        let unexpected = || {
            engine
                .phrases()
                .explain(
                    &said,
                    "it did not reach its parser",
                    crate::domain::FaultKind::SetUp,
                )
                .message
        };
        let Some(ParserAnswer::BadValue(name, complaint)) = answer else {
            return Err(unexpected());
        };
        let mut values: Vec<Setting> = left
            .iter()
            .filter(|(given, _)| *given == name)
            .cloned()
            .collect();
        if let Some(quoted) = values
            .iter()
            .find(|(_, value)| complaint.contains(&format!(": '{}'", text::word(value))))
        {
            values = vec![quoted.clone()];
        } else if values.is_empty() {
            return Err(unexpected());
        }
        object(
            format!(
                "{program} refuses a value of `{name}`: {}",
                text::excerpt(&complaint, 300)
            ),
            &|setting| values.contains(&setting),
        );
        left.retain(|setting| !values.contains(setting));
    }
}

/// Only the candidates that `wanted` picks are judged.
pub async fn check_flags(
    sweep: &Sweep,
    wanted: impl Fn(&Candidate) -> bool,
    deadline: Instant,
) -> Objections {
    // A variable such as PATH may choose between releases.
    let mut by_release = indexmap::IndexMap::<_, Vec<usize>>::new();
    for (index, candidate) in sweep.candidates.iter().enumerate() {
        // The simulator does not have the parser of another engine.
        let has_parser = sweep.interface_of(candidate).contract().name == candidate.engine;
        if candidate.invalid.is_none() && has_parser && wanted(candidate) {
            let choosing = candidate
                .env
                .iter()
                .filter(|(name, _)| !variables::is_own(name));
            by_release
                .entry((&candidate.server, choosing.collect::<Vec<_>>()))
                .or_default()
                .push(index);
        }
    }
    let mut objections = Objections::default();
    for members in by_release.values() {
        if let Err(reason) = judge(sweep, members, deadline, &mut objections).await {
            objections.unanswered = Some(reason);
        }
    }
    objections
}

/// Makes the candidates invalid that have a flag which their engine lacks. It costs nothing while we know every flag.
pub async fn refuse_unknown_flags(sweep: &mut Sweep) {
    /// Importing vLLM from a cold disk.
    const PATIENCE: Duration = Duration::from_secs(60);
    let deadline = Instant::now() + PATIENCE;
    let mut suspects = sweep.clone();
    for candidate in &mut suspects.candidates {
        let engine = candidate.engine();
        candidate.flags.retain(|name, _| is_strange(engine, name));
    }
    let objections =
        check_flags(&suspects, |candidate| !candidate.flags.is_empty(), deadline).await;
    if objections.unanswered.is_some() {
        sweep.warnings.extend(strange_flags(&suspects));
    }
    for Objection { reason, candidates } in objections.found {
        sweep.warnings.push(format!(
            "{reason} ({} left out)",
            text::count(candidates.len(), "candidate")
        ));
        for index in candidates {
            sweep.candidates[index].invalid = Some(reason.clone());
        }
    }
}
