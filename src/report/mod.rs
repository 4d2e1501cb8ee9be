//! Tables, charts, the page and comparisons. Everything here derives from a run folder.

pub mod auto_tune;
pub mod bench;
mod best;
mod cautions;
mod changes;
mod charts;
mod classes;
mod compare;
mod curves;
mod deploy;
mod facts;
mod heat;
mod history;
mod near_miss;
mod page;

mod prometheus;
mod prose;
mod ranking;
mod rejudged;
mod row;
mod sizing;
mod status;
mod summary;
mod sweep_plot;
mod tables;
mod time_left;
mod trend;
mod what_if;

use anyhow::Result;

pub use compare::{Comparison, compare};
pub use history::History;
pub use prose::terminal;
pub use rejudged::Rejudged;
pub use status::Standing;
pub use summary::Summary;
pub use time_left::seconds_left;
pub use what_if::what_if;

use crate::store::write_atomically;

/// Writes every output, each in one step.
pub fn write_outputs(summary: &Summary) -> Result<()> {
    let mut files = vec![
        ("results.csv".to_owned(), Some(tables::results(summary)?)),
        ("changes.csv".to_owned(), tables::changes(summary)?),
        (
            "classes.csv".to_owned(),
            tables::if_any(&classes::rows(summary))?,
        ),
        ("trials.csv".to_owned(), Some(tables::trials(summary.run)?)),
        (
            "result.json".to_owned(),
            Some(format!("{:#}\n", summary.json())),
        ),
        ("report.md".to_owned(), Some(prose::markdown(summary))),
        (
            "metrics.prom".to_owned(),
            Some(prometheus::text_file(summary)),
        ),
    ];
    files.extend(best::files(summary)?);
    files.extend(deploy::files(summary)?);
    files.extend(sweep_plot::files(summary.run));
    files.extend(auto_tune::is_its_run(summary.run).then(|| {
        (
            "result.txt".to_owned(),
            Some(auto_tune::result_text(summary)),
        )
    }));
    let charts: Vec<_> = summary
        .rankings
        .iter()
        .map(|ranking| charts::Charts::of(summary.run, ranking))
        .collect();
    let written = files
        .iter()
        .filter(|(_, text)| text.is_some())
        .map(|(name, _)| name);
    let deploy_files: Vec<&String> = written.filter(|name| name.starts_with("deploy/")).collect();
    let page = page::render(summary, &charts, &deploy_files)?;
    files.push(("report.html".to_owned(), Some(page)));
    for (name, text) in files {
        let path = summary.out.join(name);
        match text {
            Some(text) => {
                write_atomically(&path, false, |file| Ok(file.write_all(text.as_bytes())?))?
            }
            // What an earlier winner left must not be deployed by mistake.
            None => std::fs::remove_file(path).unwrap_or_default(),
        }
    }
    charts::write_all(summary, &charts)
}
