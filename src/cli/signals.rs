//! Turns SIGINT, SIGTERM and SIGHUP into a request to stop.

use nix::libc::{SIGHUP, SIGINT, SIGTERM};
use tokio::signal::unix::{SignalKind, signal};

use super::console;
use super::exit::Failure;
use crate::domain::Stop;

/// Until this is called, a signal simply ends the process.
pub fn listen() -> Result<Stop, Failure> {
    let stop = Stop::default();
    // Under nohup, the user has asked for the run to outlive the terminal.
    let ignored = procfs::process::Process::myself()
        .and_then(|own| own.status())
        .map_or(0, |status| status.sigign);
    for number in [SIGINT, SIGTERM, SIGHUP]
        .into_iter()
        .filter(|number| *number != SIGHUP || ignored & (1 << (SIGHUP - 1)) == 0)
    {
        let (mut received, stop) = (
            signal(SignalKind::from_raw(number)).map_err(Failure::unable)?,
            stop.clone(),
        );
        tokio::spawn(async move {
            while received.recv().await.is_some() {
                console::note(if stop.signal().is_none() {
                    "stopping; a second signal hurries that"
                } else {
                    "hurrying"
                });
                stop.request(number);
            }
        });
    }
    Ok(stop)
}
