//! The long stretch of each workload on which the performance model runs, so that reports do not need the dataset.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use serde::{Deserialize, Serialize};

use super::{Run, write_atomically};
use crate::domain::{Shape, Traffic};
use crate::rate::Demand;
use crate::workload::Workload;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Row {
    time_at_1_per_s: f64,
    input_tokens: u32,
    output_tokens: u32,
    shared_tokens: u32,
    prefix_group: u32,
    class: u8,
    priority: u8,
    conversation: u32,
    history_tokens: u32,
    pause_s: f32,
}

impl Run {
    fn traffic_file(&self, workload: usize) -> PathBuf {
        self.folder.path.join(format!("traffic-{workload}.csv"))
    }

    /// A synthetic workload follows from its settings, and is not stored.
    pub fn keep_traffic(&self, workload: usize, traffic: &Traffic) -> Result<()> {
        if !self.sweep().workloads[workload].spec.has_dataset()
            || self.traffic_file(workload).exists()
        {
            return Ok(());
        }
        write_atomically(&self.traffic_file(workload), self.folder.durable, |file| {
            let mut table = csv::Writer::from_writer(file);

            let mut requests = traffic.unit_times.iter().zip(&traffic.shapes);
            requests.try_for_each(|(time, shape)| {
                table.serialize(Row {
                    time_at_1_per_s: *time,
                    input_tokens: shape.input,
                    output_tokens: shape.output,
                    shared_tokens: shape.shared,
                    prefix_group: shape.group,
                    class: shape.class,
                    priority: shape.priority,
                    conversation: shape.conversation,
                    history_tokens: shape.history,
                    pause_s: shape.pause_s,
                })
            })?;
            Ok(table.flush()?)
        })
    }

    /// The workload as it was measured.
    pub fn demand(&self, workload: usize) -> Result<Demand> {
        let named = &self.sweep().workloads[workload];
        Ok(Demand {
            slo: named.slo.clone(),
            traffic: self.traffic(workload)?.into(),
            fleet: named.fleet,
        })
    }

    pub fn traffic(&self, workload: usize) -> Result<Traffic> {
        let (named, path) = (
            &self.sweep().workloads[workload],
            self.traffic_file(workload),
        );
        if !named.spec.has_dataset() {
            return Ok(Workload::synthetic(named.spec.clone(), named.context)?.long_run());
        }
        let read = || -> Result<Traffic> {
            let rows = csv::Reader::from_path(&path)?.into_deserialize();
            let requests = rows.map(|row| {
                row.map(|row: Row| {
                    let shape = Shape {
                        input: row.input_tokens,
                        output: row.output_tokens,
                        shared: row.shared_tokens,
                        group: row.prefix_group,
                        class: row.class,
                        priority: row.priority,
                        conversation: row.conversation,
                        history: row.history_tokens,
                        pause_s: row.pause_s,
                    };
                    (shape, row.time_at_1_per_s)
                })
            });
            let (shapes, unit_times): (Vec<_>, _) = requests.collect::<Result<_, _>>()?;
            ensure!(!shapes.is_empty(), "it has no rows");
            Ok(Traffic { shapes, unit_times })
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}
