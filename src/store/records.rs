//! A trial's per-request records as CSV, and the rest of its measurement as JSON beside them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::folder::{Folder, write_atomically};
use crate::domain::{CandidateState, Measurement, Record, Trial, TrialRun};

impl Folder {
    fn trial_file(&self, id: &str, number: usize, extension: &str) -> PathBuf {
        self.candidate_dir(id)
            .join(format!("trial-{number:03}.{extension}"))
    }

    /// Call before the trial is journaled. Files of a trial that never was are replaced by the next one's.
    pub fn save_measurement(
        &self,
        id: &str,
        number: usize,
        measurement: &Measurement,
    ) -> Result<()> {
        write_atomically(&self.trial_file(id, number, "csv"), self.durable, |file| {
            let mut table = csv::Writer::from_writer(file);
            measurement
                .records
                .iter()
                .try_for_each(|record| table.serialize(record))?;
            Ok(table.flush()?)
        })?;
        write_atomically(&self.trial_file(id, number, "json"), self.durable, |file| {
            Ok(serde_json::to_writer(file, measurement)?)
        })
    }

    /// Takes a trial's files over from a candidate in another run's folder.
    pub fn copy_measurement(
        &self,
        id: &str,
        (from, old_id): (&Folder, &str),
        number: usize,
    ) -> Result<()> {
        ["csv", "json"].into_iter().try_for_each(|extension| {
            let copy = self.trial_file(id, number, extension);
            std::fs::copy(from.trial_file(old_id, number, extension), &copy)
                .map(drop)
                .with_context(|| format!("cannot write {}", copy.display()))
        })
    }

    /// Whether the table has a line for each request that ended, and the summary can be read.
    pub(super) fn has_records(&self, id: &str, trial: &Trial) -> bool {
        let read = |extension| std::fs::read(self.trial_file(id, trial.number, extension));
        let rows =
            read("csv").map(|table| memchr::memchr_iter(b'\n', &table).count().saturating_sub(1));
        rows.is_ok_and(|rows| rows >= trial.completed + trial.failed)
            && read("json")
                .is_ok_and(|summary| serde_json::from_slice::<Measurement>(&summary).is_ok())
    }

    pub fn load_run(&self, id: &str, trial: &Trial) -> Result<TrialRun> {
        let (summary, table) = (
            self.trial_file(id, trial.number, "json"),
            self.trial_file(id, trial.number, "csv"),
        );
        let read = || -> Result<Measurement> {
            let records: Vec<Record> = csv::Reader::from_path(&table)?
                .into_deserialize()
                .collect::<Result<_, _>>()?;
            ensure!(
                records.len() >= trial.completed + trial.failed,
                "it is cut short; `servetune resume` measures it again"
            );
            Ok(Measurement {
                records,
                ..serde_json::from_slice(&std::fs::read(&summary)?)?
            })
        };

        let measurement = read()
            .with_context(|| format!("cannot read {} and the .json beside it", table.display()))?;
        Ok(TrialRun {
            trial: trial.clone(),
            measurement,
        })
    }

    /// The trials that count for a workload, with their records.
    pub fn load_runs(
        &self,
        id: &str,
        state: &CandidateState,
        workload: usize,
    ) -> Result<Vec<TrialRun>> {
        state
            .trials_of(workload)
            .map(|trial| self.load_run(id, trial))
            .collect()
    }
}
