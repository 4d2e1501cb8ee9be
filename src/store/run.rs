//! The run's own journal, and a whole run as read back from its folder.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::journal::{CandidateJournal, Journal, Tail};
use super::migrate::{FORMAT_VERSION, Written};
use crate::config::Sweep;
use crate::domain::{Candidate, CandidateState, Ending, Entry, Event, Hint, JobKind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub format_version: u64,
    pub servetune_version: String,
    pub sweep: Sweep,
    /// From the run that this one was warm-started from.
    pub hints: Vec<Hint>,
    /// The command that began the run, without secrets.
    pub command: String,
    /// Whether `latest` beside the folder should point at it once it has a winner.
    pub marks_latest: bool,
    /// For a what-if report, the budgets that were really searched.
    pub derived_from: Option<String>,
    /// The run that this one is compared with when it ends, and the drop that counts, as a share.
    pub reference: Option<(std::path::PathBuf, f64)>,
    #[serde(default)]
    pub fails_inconclusive: bool,
    /// The run whose evidence this one starts with.
    pub extends: Option<std::path::PathBuf>,
}

impl Header {
    pub fn new(sweep: Sweep, command: String) -> Header {
        let servetune_version = env!("CARGO_PKG_VERSION").to_owned();
        Header {
            format_version: FORMAT_VERSION,
            servetune_version,
            sweep,
            hints: Vec::new(),
            command,
            marks_latest: false,
            derived_from: None,
            reference: None,
            fails_inconclusive: false,
            extends: None,
        }
    }
}

/// Candidates are named by their index in the sweep.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum RunEvent {
    Created(Box<Header>),
    Resumed {
        /// Under `auto`, the starts that the whole run may now make.
        most_starts: Option<usize>,
        /// Whether the jobs that have ended may be tried again.
        #[serde(default)]
        reopens: bool,
    },
    /// A job ran to its end, so the same job is not worth another server. `entries` is the length of the candidate's journal.
    JobEnded {
        candidate: usize,
        kind: JobKind,
        entries: usize,
    },
    /// It takes the next index.
    Added {
        candidate: Box<Candidate>,
    },
    Warning {
        text: String,
    },
    /// It was not started, and what the performance model expects of it.
    Predicted {
        candidate: usize,
        workload: usize,
        rate: f64,
    },
    Ended {
        ending: Ending,
    },
}

#[derive(Clone)]
pub struct Run {
    pub folder: Folder,
    pub header: Header,
    /// In the order of the sweep's candidates.
    pub states: Vec<CandidateState>,
    pub predictions: HashMap<(usize, usize), f64>,
    pub warnings: Vec<String>,
    /// Absent while it runs, and if it was killed.
    pub ending: Option<Ending>,
    /// Seconds since the Unix epoch.
    pub created_at: f64,
    pub updated_at: f64,
    /// Summed over the invocations that ended in order.
    pub wall_s: f64,
    resumed_with_starts: Option<usize>,
    ended_jobs: HashMap<usize, Vec<(JobKind, usize)>>,
}

impl Run {
    /// For a comparison. With a candidate missing, another would be taken for the winner.
    pub fn read_whole(folder: Folder) -> Result<Run> {
        let run = Run::read(folder)?;
        match run.damage().first() {
            Some((_, damage)) => anyhow::bail!(
                "{}: {damage}; `servetune resume` measures it again",
                run.folder.path.display()
            ),
            None => Ok(run),
        }
    }

    pub fn sweep(&self) -> &Sweep {
        &self.header.sweep
    }

    /// As if it had only this server, with the index that each of those candidates has here.
    pub fn of_server(&self, name: &Option<String>) -> (Run, Vec<usize>) {
        let candidates = &self.sweep().candidates;
        let places: Vec<usize> = (0..candidates.len())
            .filter(|it| candidates[*it].server == *name)
            .collect();
        let own = |index: usize| places.binary_search(&index).ok();
        let mut part = self.clone();
        part.header.sweep = self.sweep().of_server(name);
        if let Some(quality) = &mut part.header.sweep.quality
            && !places.iter().any(|it| candidates[*it].baseline)
        {
            quality.todays = Some(quality.reference(candidates, &self.states));
        }
        let hints = self.header.hints.iter();
        part.header.hints = hints
            .filter_map(|it| {
                Some(Hint {
                    candidate: own(it.candidate)?,
                    ..it.clone()
                })
            })
            .collect();
        let states = part.states.into_iter().zip(candidates);
        part.states = states
            .filter(|(_, it)| it.server == *name)
            .map(|(state, _)| state)
            .collect();
        let predictions = part.predictions.into_iter();
        part.predictions = predictions
            .filter_map(|((index, workload), rate)| Some(((own(index)?, workload), rate)))
            .collect();
        let jobs = part.ended_jobs.into_iter();
        part.ended_jobs = jobs
            .filter_map(|(index, jobs)| Some((own(index)?, jobs)))
            .collect();
        (part, places)
    }

    /// Begins a run in a new folder, and locks it.
    pub fn create(folder: Folder, header: Header, at: f64) -> Result<(Run, Journal<RunEvent>)> {
        std::fs::create_dir_all(&folder.path)
            .with_context(|| format!("cannot create {}", folder.path.display()))?;
        let (mut journal, earlier) =
            Journal::open(&folder.path.join(Folder::RUN_JOURNAL), folder.durable)?;
        ensure!(
            earlier.is_empty(),
            "{} already holds a run",
            folder.path.display()
        );
        let entry = Entry {
            at,
            event: RunEvent::Created(Box::new(header)),
        };
        journal.append(&entry)?;
        Ok((Run::fold(folder, vec![entry])?, journal))
    }

    /// Opens a run to go on with it, and locks it.
    pub fn reopen(folder: Folder) -> Result<(Run, Journal<RunEvent>)> {
        let written = Written::read(&folder)?;
        let (journal, entries) =
            Journal::open(&folder.path.join(Folder::RUN_JOURNAL), folder.durable)?;
        let mut run = Run::fold(folder, entries)?;
        written.complete(&mut run.header.sweep, &mut run.states);
        Ok((run, journal))
    }

    pub fn read(folder: Folder) -> Result<Run> {
        let written = Written::read(&folder)?;
        let entries = Tail::new(folder.path.join(Folder::RUN_JOURNAL)).read()?;
        let mut run = Run::fold(folder, entries)?;
        written.complete(&mut run.header.sweep, &mut run.states);
        Ok(run)
    }

    /// The header with the candidates that were added since, without their journals.
    pub fn read_header(folder: &Folder) -> Result<Header> {
        Written::read(folder)?;
        let entries = Tail::new(folder.path.join(Folder::RUN_JOURNAL)).read()?;
        Ok(Run::without_states(folder.clone(), entries)?.header)
    }

    fn fold(folder: Folder, entries: Vec<Entry<RunEvent>>) -> Result<Run> {
        let mut run = Run::without_states(folder, entries)?;
        let candidates = run.sweep().candidates.iter();
        run.states = candidates
            .map(|candidate| run.folder.state(&candidate.id))
            .collect::<Result<_>>()?;
        Ok(run)
    }

    fn without_states(folder: Folder, entries: Vec<Entry<RunEvent>>) -> Result<Run> {
        let mut entries = entries.into_iter();
        let Some(Entry {
            at,
            event: RunEvent::Created(header),
        }) = entries.next()
        else {
            bail!(
                "{} does not begin as a run's journal does",
                Folder::RUN_JOURNAL
            )
        };
        let (predictions, warnings) = (HashMap::new(), header.sweep.warnings.clone());
        let mut run = Run {
            folder,
            header: *header,
            states: Vec::new(),
            predictions,
            warnings,
            ending: None,
            created_at: at,
            updated_at: at,
            wall_s: 0.0,
            resumed_with_starts: None,
            ended_jobs: HashMap::new(),
        };
        entries.for_each(|entry| run.apply(entry));
        let is_plain = |id: &str| !id.is_empty() && !id.contains('/') && !id.starts_with('.');
        let sweep = run.sweep();
        ensure!(
            !sweep.workloads.is_empty()
                && sweep
                    .candidates
                    .iter()
                    .all(|candidate| is_plain(&candidate.id)),
            "{} is damaged",
            Folder::RUN_JOURNAL
        );
        Ok(run)
    }

    pub fn apply(&mut self, Entry { at, event }: Entry<RunEvent>) {
        let since_last = at - std::mem::replace(&mut self.updated_at, at);
        self.wall_s += if matches!(event, RunEvent::Resumed { .. }) {
            0.0
        } else {
            since_last
        };
        match event {
            RunEvent::Created(_) => self.ending = None,
            RunEvent::Resumed {
                most_starts,
                reopens,
            } => {
                (self.ending, self.resumed_with_starts) = (None, most_starts);
                self.ended_jobs.retain(|_, _| !reopens);
            }
            RunEvent::JobEnded {
                candidate,
                kind,
                entries,
            } => self
                .ended_jobs
                .entry(candidate)
                .or_default()
                .push((kind, entries)),
            RunEvent::Added { candidate } => {
                self.header.sweep.candidates.push(*candidate);
                self.states.push(CandidateState::default());
            }
            RunEvent::Warning { text } => self.warnings.push(text),
            RunEvent::Predicted {
                candidate,
                workload,
                rate,
            } => {
                self.predictions.insert((candidate, workload), rate);
            }
            RunEvent::Ended { ending } => self.ending = Some(ending),
        }
    }

    /// How often a server has been started.
    pub fn starts(&self) -> usize {
        self.states.iter().map(CandidateState::launches).sum()
    }

    /// Without those that were lost, which must cost neither the search nor the winner's confirmation anything.
    pub fn chosen_starts(&self) -> usize {
        let lost = self.states.iter().map(CandidateState::lost_starts).sum();
        self.starts().saturating_sub(lost)
    }

    /// The jobs that a candidate has had, and that are not to be repeated.
    pub fn jobs_of(&self, index: usize) -> impl Iterator<Item = JobKind> {
        let ended = self.ended_jobs.get(&index).into_iter().flatten();
        let since = self.states[index].renewed_at_entry;
        ended.filter_map(move |(kind, entries)| (*entries >= since).then_some(*kind))
    }

    /// Call before anything is appended to a run that was reopened.
    pub fn raise_version(&mut self) -> Result<()> {
        self.header.format_version = FORMAT_VERSION;
        Written::read(&self.folder)?.raise_version(&self.folder)
    }

    /// For each server. Only `auto` has such a limit.
    pub fn most_starts(&self) -> Option<usize> {
        let auto = self.sweep().auto.as_ref()?;
        Some(self.resumed_with_starts.unwrap_or(auto.max_starts))
    }

    /// For a candidate that no job holds.
    pub fn append(&mut self, index: usize, entry: Entry<Event>) -> Result<()> {
        let mut journal = CandidateJournal::open(&self.folder, &self.sweep().candidates[index].id)?;
        journal.append(entry)?;
        self.states[index] = journal.state;
        self.settle(index)
    }

    /// Reads what a job has written for a candidate.
    pub fn reload(&mut self, index: usize) -> Result<()> {
        let state = self.folder.state(&self.sweep().candidates[index].id)?;
        if state.entries > self.states[index].entries {
            self.states[index] = state;
            self.settle(index)?;
        }
        Ok(())
    }

    /// The first thing of its kind that any server of this run said about itself.
    pub fn first_info<T>(
        &self,
        pick: impl Fn(&crate::domain::ServerInfo) -> Option<T>,
    ) -> Option<T> {
        self.states
            .iter()
            .flat_map(CandidateState::own_infos)
            .find_map(pick)
    }
}
