//! Tables, charts, the page and comparisons. Nothing is decided here.

pub mod auto_tune;
pub mod bench;
mod best;
mod cells;
mod charts;
mod classes;
mod comparison;
mod curves;
mod deploy;
mod facts;
mod fleet;
mod heat;
mod history;
mod json;
mod page;
pub mod predicted;
mod prometheus;
mod prose;
mod replicas;
mod servers;
mod status;
mod subject;
mod sweep_plot;
mod tables;

use anyhow::Result;

pub use history::History;
pub use prose::terminal;
pub use status::Standing;
pub use subject::Report;

use crate::conclude::frontier::Frontier;
use crate::store::write_atomically;

/// Writes every output, each in one step.
pub fn write_outputs(report: &Report) -> Result<()> {
    let mut files = vec![
        ("results.csv".to_owned(), Some(tables::results(report)?)),
        ("changes.csv".to_owned(), tables::changes(report)?),
        (
            "classes.csv".to_owned(),
            tables::if_any(&classes::rows(report))?,
        ),
        ("trials.csv".to_owned(), Some(tables::trials(report.run)?)),
        (
            "result.json".to_owned(),
            Some(format!("{:#}\n", report.json())),
        ),
        ("report.md".to_owned(), Some(prose::markdown(report))),
        (
            "metrics.prom".to_owned(),
            Some(prometheus::text_file(report)),
        ),
    ];
    files.extend(best::files(report)?);
    files.extend(deploy::files(report)?);
    files.extend(sweep_plot::files(report.run));
    files.extend(auto_tune::is_its_run(report.run).then(|| {
        (
            "result.txt".to_owned(),
            Some(auto_tune::result_text(report)),
        )
    }));
    let (mut charts, mut points) = (Vec::new(), Vec::new());
    for ranking in &report.rankings {
        let frontier = Frontier::measured(ranking);
        points.extend(tables::frontier(&frontier, &ranking.workload.name));
        charts.push(charts::Charts::of(report.run, ranking, &frontier));
    }
    files.push(("frontier.csv".to_owned(), tables::if_any(&points)?));
    let written = files
        .iter()
        .filter(|(_, text)| text.is_some())
        .map(|(name, _)| name);
    let deploy_files: Vec<&String> = written.filter(|name| name.starts_with("deploy/")).collect();
    let page = page::render(report, &charts, &deploy_files)?;
    files.push(("report.html".to_owned(), Some(page)));
    for (name, text) in files {
        let path = report.out.join(name);
        match text {
            Some(text) => {
                write_atomically(&path, false, |file| Ok(file.write_all(text.as_bytes())?))?
            }
            // What an earlier winner left must not be deployed by mistake.
            None => std::fs::remove_file(path).unwrap_or_default(),
        }
    }
    charts::write_all(report, &charts)
}
