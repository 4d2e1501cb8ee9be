//! What one report is about.

use std::ops::Deref;
use std::path::PathBuf;

use anyhow::Result;

use crate::conclude::Summary;
use crate::conclude::gate::{Comparison, compare};
use crate::config::Target;
use crate::domain::{Ending, EngineName};
use crate::store::{Folder, Run};

pub struct Report<'a> {
    summary: Summary<'a>,
    /// With the reference run, once `compare_with_reference` has been called.
    pub comparison: Option<Comparison>,
    /// Where the outputs go.
    pub out: PathBuf,
}

impl<'a> Deref for Report<'a> {
    type Target = Summary<'a>;

    fn deref(&self) -> &Summary<'a> {
        &self.summary
    }
}

impl<'a> Report<'a> {
    pub fn of(run: &'a Run) -> Report<'a> {
        Report {
            summary: Summary::of(run),
            comparison: None,
            out: run.folder.path.clone(),
        }
    }

    pub fn compare_with_reference(&mut self) -> Result<()> {
        if let Some((dir, threshold)) = &self.run.header.reference
            && !matches!(self.run.ending, Some(Ending::Signal(_)) | None)
        {
            let reference = Run::read(Folder::at(dir))?;
            self.comparison = Some(compare(&Summary::of(&reference), self, *threshold)?);
        }
        Ok(())
    }

    /// What the figures were measured on.
    pub fn source(&self) -> String {
        let release = |engine: EngineName| Some(format!("{engine} {}", self.versions(engine)?));
        let releases = EngineName::ALL
            .into_iter()
            .filter_map(release)
            .reduce(|a, b| format!("{a} and {b}"));
        let server = releases.unwrap_or("a server".to_owned());
        match (&self.run.sweep().target, self.seen(|info| &info.gpu_model)) {
            _ if self.is_simulated() => "SIMULATED: not measured on a GPU".to_owned(),
            (Target::Url(endpoint), _) => format!("{server} at {}", endpoint.url),
            (_, Some(gpu)) => format!("{server} on {gpu}"),
            _ => match self.seen(|info| &info.device).as_deref() {
                Some("cpu") => format!("{server} on a CPU"),
                Some(device) => format!("{server} on a `{device}` device"),
                None => format!("{server}, on hardware that it did not name"),
            },
        }
    }
}
