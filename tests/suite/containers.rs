//! A server that its launcher hands to a daemon, as Docker does. The test plays the daemon.

use nix::sys::signal::Signal;

use crate::support::{QUICK, Running, Scratch, wait_until};

fn with_daemon() -> (Scratch, Scratch, Running) {
    let scratch = Scratch::with(&QUICK.replace(
        "simulate: h100-8b",
        "gpus: [0], command: './engine run {id} {port} {gpus}', stop-command: './engine stop {id}'",
    ));
    let daemon = Scratch::new();
    let spool = daemon.path("").display().to_string();
    scratch.script(
        "engine",
        &format!(
            "cd '{spool}'\nif [ $1 = run ]; then echo $3 $4 > placed; echo \"$2 \
             ${{@:5}}\" > new; mv new order; else kill $(cat $2.pid); while [ -e $2.pid ]; \
             do sleep 0.05; done; fi"
        ),
    );
    daemon.script(
        "daemon",
        "while sleep 0.05; do\n[ -e order ] || continue; read id flags < order; rm order\n\
         (VLLM_SERVER_DEV_MODE=1 $SERVETUNE sim serve $flags & echo $! > $id.pid; wait; rm $id.pid) &\ndone",
    );
    let running = daemon.launch("./daemon", &[""]);
    (scratch, daemon, running)
}

#[test]
fn the_stop_command_ends_a_detached_server() {
    let (scratch, daemon, _running) = with_daemon();
    scratch.sweep("").exits(0);
    assert_eq!(scratch.column("out", "max_num_seqs"), ["4", "1"]);
    assert!(
        daemon
            .read("placed")
            .split_once(' ')
            .is_some_and(|(port, gpus)| port.parse::<u16>().is_ok() && gpus == "0\n")
    );
    assert_eq!(daemon.process("sim serve"), None);
}

#[test]
fn the_stop_command_runs_even_after_servetune_is_killed() {
    let (scratch, daemon, _running) = with_daemon();
    let mut run = scratch.start("run sweep.yaml --out out");
    run.wait_for("ready after");
    assert!(daemon.process("sim serve").is_some());
    run.end_with(Signal::SIGKILL);
    scratch.assert_clean_soon();
    wait_until("the detached server to end", || {
        daemon.process("sim serve").is_none()
    });
}
