//! Runs the user's own evaluation against a server that is up.

use std::time::Duration;

use super::LiveServer;
use crate::domain::text;
use crate::server::command;
use crate::store::read_log;

/// Sends its standard output to the file named by `$0`, so that a warning at its exit is not taken for its last line.
const SPLIT_OUTPUT: [&str; 3] = ["/bin/sh", "-c", r#"exec "$@" >"$0""#];

impl LiveServer {
    /// Below a supervisor like a server's, so that nothing of it outlives the run.
    pub(super) async fn run_quality_command(&self) -> Result<f64, String> {
        let (sweep, unable) = (&self.site.sweep, |error: std::io::Error| error.to_string());
        let quality = sweep.quality.as_ref().ok_or("the sweep has no `quality`")?;
        let output = tempfile::NamedTempFile::new().map_err(unable)?;

        let filled = quality.words.iter().map(|word| {
            word.replace("{url}", &self.url)
                .replace("{model}", &self.served_name)
        });
        let words = SPLIT_OUTPUT
            .into_iter()
            .map(str::to_owned)
            .chain([output.path().display().to_string()])
            .chain(filled);
        let log = self.log.with_file_name("quality.log");
        let log_start = log.metadata().map_or(0, |file| file.len());
        let mut process = command::spawn_beside(sweep, words.collect(), &log)
            .await
            .map_err(unable)?;
        let ending = tokio::time::timeout(
            Duration::from_secs_f64(quality.timeout_s.min(1e9)),
            process.ended(),
        )
        .await;
        process.stop(&self.site.stop).await;
        let last_line = |text: String| {
            text.lines()
                .rfind(|line| !line.trim().is_empty())
                .map(|line| text::excerpt(line, 200))
        };
        let ending = ending.map_err(|_| {
            format!(
                "it took over {}; raise quality.timeout",
                text::duration(quality.timeout_s)
            )
        })?;
        if !ending.succeeded {
            let complaint = last_line(read_log(&log, log_start)).map(|line| format!(": {line}"));
            return Err(ending.description + &complaint.unwrap_or_default());
        }
        let line = last_line(read_log(output.path(), 0)).ok_or("it printed nothing")?;
        let score = line.parse::<f64>().ok().filter(|score| score.is_finite());
        score.ok_or_else(|| format!("its last line of output is `{line}`, and should be a number"))
    }
}
