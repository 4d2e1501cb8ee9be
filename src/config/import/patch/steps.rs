//! Brings a deployment's files to the winner, one setting at a time.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::edit::{Edit, applied, line, pattern};
use super::removals::removals;
use super::setting::{self, Setting, Settings, replacements};
use super::{additions, diff};
use crate::config::import::today::{Texts, Today, with_texts};
use crate::config::references;
use crate::domain::{Candidate, text};
use crate::engine::variables;

/// Each edit that is tried costs one reading of the files.
const MOST_TRIES: usize = 300;

pub struct Wanted<'a> {
    /// As it was measured. `deployed` are those of its flags that are to be added where they are missing.
    pub winner: &'a Candidate,
    pub deployed: &'a crate::domain::Flags,
    pub baseline: Option<&'a Candidate>,
    pub replicas: Option<u64>,
}

#[derive(Default)]
pub struct Patch {
    /// Empty if no file changes.
    pub diff: String,
    /// The folder in which it applies.
    pub dir: PathBuf,
    /// What it does, and what is left for the user to do.
    pub done: Vec<String>,
    pub by_hand: Vec<String>,
    /// All of the files, and the server that they start, once it has been applied.
    pub text: String,
    pub served: Candidate,
}

#[derive(Clone)]
struct State {
    texts: Texts,
    settings: Settings,
    /// The commands of the other servers in the files.
    others: Vec<Vec<String>>,
}

struct Patcher<'a> {
    file: &'a Path,
    dir: &'a Path,
    model: &'a str,
    original: Texts,
    /// A setting may change along with another, as where both come from one variable, but only to its value here.
    goal: Settings,
}

fn value_of<'a>(settings: &'a Settings, setting: &Setting) -> &'a Value {
    settings.get(setting).unwrap_or(&Value::Null)
}

impl Patcher<'_> {
    fn read(&self, mut texts: Texts) -> Result<(State, Today)> {
        let read = || Today::read_in(&self.file.to_string_lossy(), Some(self.model), self.dir);
        let today = with_texts(&mut texts, read)?;
        let (settings, others) = (setting::of_file(&today), today.others.clone());
        Ok((
            State {
                texts,
                settings,
                others,
            },
            today,
        ))
    }

    /// The first of the ways to edit a file after which `setting` has `value`.
    fn first(
        &self,
        from: &State,
        (setting, value): (&Setting, &Value),
        ways: impl Fn(&str) -> Vec<Vec<Edit>>,
    ) -> Option<State> {
        let attempt = |path: &PathBuf, edits: &[Edit]| {
            let (mut texts, edited) = (from.texts.clone(), applied(&from.texts[path], edits));
            if diff::shows_secret(self.original.get(path)?, &edited) {
                return None;
            }
            texts.insert(path.clone(), edited);
            let (next, _) = self.read(texts).ok()?;
            let is_allowed = |other: &Setting| {
                let now = value_of(&next.settings, other);
                other == setting
                    || now == value_of(&from.settings, other)
                    || self.goal.get(other) == Some(now)
            };
            let is_right = value_of(&next.settings, setting) == value && next.others == from.others;
            (is_right
                && next
                    .settings
                    .keys()
                    .chain(from.settings.keys())
                    .all(is_allowed))
            .then_some(next)
        };
        from.texts.iter().find_map(|(path, text)| {
            ways(text)
                .iter()
                .take(MOST_TRIES)
                .find_map(|edits| attempt(path, edits))
        })
    }

    fn replace(&self, from: &State, setting: &Setting, new: &Value) -> Option<State> {
        let ways = |text: &str| {
            let all = replacements(text, from.settings.get(setting)?, new);
            // The same line twice is a second service of the same server, or a request beside a limit.
            let said = |edit: &Edit| {
                let before =
                    text[..edit.range.start].trim_end_matches(|sign: char| !sign.is_alphabetic());
                before
                    .rsplit([' ', '{', '\n'])
                    .next()
                    .unwrap_or_default()
                    .to_owned()
            };
            let is_near = |a: &Edit, b: &Edit| {
                text[a.range.start.min(b.range.start)..a.range.start.max(b.range.start)]
                    .lines()
                    .count()
                    <= 8
            };
            let alike = |own: &Edit, anywhere: bool| -> Vec<Edit> {
                let is_alike =
                    |other: &&Edit| said(other) == said(own) && (anywhere || is_near(own, other));
                all.iter().filter(is_alike).cloned().collect()
            };
            let each = all.iter().map(|own| match setting {
                Setting::Gpus => alike(own, false),
                _ => vec![own.clone()],
            });
            let together = all
                .iter()
                .map(|own| alike(own, true))
                .filter(|edits| edits.len() > 1);
            Some(each.chain(together).collect())
        };
        self.first(from, (setting, new), |text| ways(text).unwrap_or_default())
    }

    fn remove(&self, from: &State, setting: &Setting) -> Option<State> {
        let ways = |text: &str| {
            setting
                .places(text)
                .into_iter()
                .flat_map(|name| removals(text, name))
                .collect()
        };
        self.first(from, (setting, &Value::Null), ways)
    }

    fn add(&self, from: &State, setting: &Setting, new: &Value) -> Option<State> {
        let model = value_of(&from.settings, &Setting::Model)
            .as_str()
            .unwrap_or_default();
        let ways = |text: &str| match setting {
            Setting::Flag(name) => additions::of_flag(text, model, name, new),
            Setting::Variable(name) => additions::of_variable(text, name, &text::word(new)),
            Setting::Replicas => additions::of_replicas(text, new),
            Setting::Model | Setting::Gpus => Vec::new(),
        };
        self.first(from, (setting, new), |text| {
            ways(text).into_iter().map(|edit| vec![edit]).collect()
        })
    }

    /// The error says what to do instead.
    fn change(&self, from: &State, setting: &Setting, new: &Value) -> Result<State, String> {
        let changed = match (from.settings.contains_key(setting), new.is_null()) {
            (_, true) => self.remove(from, setting),
            (false, _) => self.add(from, setting, new),
            (true, _) => match (
                self.replace(from, setting, new),
                outside_variable(from, setting),
            ) {
                (None, Some(name)) => {
                    return Err(format!(
                        "{}, by setting {name} where it is defined",
                        setting.instruction(new)
                    ));
                }
                (replaced, _) => {
                    replaced.or_else(|| self.add(&self.remove(from, setting)?, setting, new))
                }
            },
        };
        changed.ok_or_else(|| setting.instruction(new))
    }
}

/// The variable from which a flag takes its whole value.
fn outside_variable(state: &State, setting: &Setting) -> Option<String> {
    let reference = pattern(r#"^["']?[=, ]\s*["']?\$[({]?(\w+)"#);
    state.texts.values().find_map(|text| {
        let mut rests = setting
            .places(text)
            .into_iter()
            .map(|name| &text[name.end..line(text, name.end).end]);
        rests.find_map(|rest| Some(reference.captures(rest)?[1].to_owned()))
    })
}

/// The settings that have to change. What was added to the file since the run, and says nothing of speed, stays.
fn goal(file: &State, today: &Today, wanted: &Wanted) -> Settings {
    let (engine, winner) = (wanted.winner.engine(), setting::of_candidate(wanted.winner));
    let measured = wanted
        .baseline
        .map_or(file.settings.clone(), setting::of_candidate);
    let is_ours = |setting: &Setting, value: &Value| match setting {
        _ if references::names(&text::word(value)).next().is_some()
            && !winner.contains_key(setting) =>
        {
            false
        }
        Setting::Flag(name) => {
            !engine.role(name).is_about_access() && !engine.role(name).is_secret()
        }
        Setting::Variable(name) => variables::affects_engine(name),
        _ => false,
    };
    let dropped = measured
        .iter()
        .filter(|(setting, value)| !winner.contains_key(*setting) && is_ours(setting, value));
    let mut goal: Settings = dropped
        .map(|(setting, _)| (setting.clone(), Value::Null))
        .collect();
    let deployed = engine.spelled(wanted.deployed);
    let kept = winner.iter().filter(|(setting, value)| match setting {
        _ if measured.get(*setting) == Some(value) && file.settings.contains_key(*setting) => false,
        Setting::Flag(name) => deployed.contains_key(name) && is_ours(setting, value),
        Setting::Variable(name) => {
            is_ours(setting, value) && !variables::names_a_place(name, &text::word(value))
        }
        _ => false,
    });
    // New flags are placed beside old ones, so those go last.
    goal = kept
        .map(|(setting, value)| (setting.clone(), value.clone()))
        .chain(goal)
        .collect();
    if wanted
        .baseline
        .is_some_and(|baseline| baseline.model != wanted.winner.model)
    {
        goal.insert(Setting::Model, wanted.winner.model.as_str().into());
    }
    if today.candidate().gpus() != wanted.winner.gpus() {
        goal.insert(Setting::Gpus, wanted.winner.gpus().into());
    }
    let replicas = wanted
        .replicas
        .filter(|count| *count != u64::from(today.replicas.unwrap_or(1)));
    goal.extend(replicas.map(|count| (Setting::Replicas, count.into())));
    goal
}

/// `dir` is the sweep file's folder. Fails if `file` cannot be read as a deployment.
pub fn patch(file: &Path, dir: &Path, wanted: &Wanted) -> Result<Patch> {
    let model = &wanted.baseline.unwrap_or(wanted.winner).model;
    let mut patcher = Patcher {
        file,
        dir,
        model,
        original: Texts::new(),
        goal: Settings::new(),
    };
    let (mut state, today) = patcher.read(Texts::new())?;
    ensure!(
        today.engine == wanted.winner.engine,
        "it starts {}, and the winner needs {}; the other files of deploy/ start the winner",
        today.engine,
        wanted.winner.engine
    );
    (patcher.original, patcher.goal) = (state.texts.clone(), goal(&state, &today, wanted));
    // A diff is of bytes, so a file in another encoding than UTF-8 gets none.
    patcher
        .original
        .retain(|path, _| std::fs::read_to_string(path).is_ok_and(|text| !text.contains('\0')));
    let mut patch = Patch {
        dir: dir.canonicalize()?,
        ..Patch::default()
    };
    let before = state.settings.clone();
    for (setting, new) in patcher
        .goal
        .iter()
        .filter(|(setting, new)| value_of(&before, setting) != *new)
    {
        if value_of(&state.settings, setting) != new {
            match patcher.change(&state, setting, new) {
                Ok(next) => state = next,
                Err(instruction) => {
                    patch.by_hand.push(instruction);
                    continue;
                }
            }
        }
        patch.done.push(setting.instruction(new));
    }
    let changed = || {
        state
            .texts
            .iter()
            .filter(|(path, text)| patcher.original.get(*path).is_some_and(|old| old != *text))
    };
    while !changed().all(|(path, _)| path.starts_with(&patch.dir)) && patch.dir.pop() {}
    let diffs = changed()
        .filter_map(|(path, text)| diff::unified(path, path.strip_prefix(&patch.dir).ok()?, text));
    patch.diff = diffs.collect();
    patch.text = state.texts.values().cloned().collect::<Vec<_>>().join("\n");
    let after = patcher.read(state.texts)?.1;
    patch.served = Candidate {
        model: after.model.clone().unwrap_or_default(),
        ..after.candidate()
    };
    Ok(patch)
}
