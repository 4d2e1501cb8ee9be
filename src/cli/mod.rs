//! The command line: arguments, one file for each command, and live progress.

mod auto_tune;
mod bench;
mod compare;
mod console;
mod doctor;
mod exit;
mod invocation;
mod plan;
mod predict;
mod progress;
mod report;
mod resume;
mod run;
mod signals;
mod starter_file;
mod starters;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::store::Folder;
use exit::{Exit, Failure, Outcome};

const EXAMPLES: &str = "\
Examples:
  servetune init meta-llama/Llama-3.1-8B-Instruct > sweep.yaml
  servetune plan sweep.yaml
  servetune predict sweep.yaml --gpu H100 --gpu L40S
  servetune doctor sweep.yaml
  servetune run sweep.yaml --set slo.p95-ttft=300ms
  servetune report results/sweep/latest --slo p95-ttft=200ms --out results/what-if
  servetune bench --base-url http://127.0.0.1:8000 --request-rate 5 --num-prompts 200

Exit codes:
  0 a winner, 1 nothing could be measured or written, 2 bad input, 3 none meets the budget,
  4 a regression, 5 the time limit came first, 128+N ended by signal N";

/// Finds the `vllm serve` flags and the request rate that carry the most traffic within a latency budget.
#[derive(Parser)]
#[command(name = "servetune", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a sweep
    Run(run::Arguments),
    /// Check a sweep file and show what it would do; starts nothing and uses no network
    Plan(run::SweepFile),
    /// Say which GPUs a sweep needs, how many and at what cost, without any GPU
    Predict(predict::Arguments),
    /// Check this machine, and a sweep file on it, for whatever would end a run early; loads no model
    Doctor(doctor::Arguments),
    /// Continue a run that stopped
    Resume(resume::Arguments),
    /// Say how far a run has come, and how long it has left
    Status(status::Arguments),
    /// Rebuild a run's outputs, or judge it under another budget
    Report(report::Arguments),
    /// Compare two runs, and exit 4 if the old winner has regressed
    Compare(compare::Arguments),
    /// Write the trend over many runs as history.csv and a chart
    History(compare::HistoryArguments),
    /// Send one load run to a running endpoint, with the flags of `vllm bench serve`
    Bench(Box<bench::Arguments>),
    /// Print a starter sweep file for a model on this machine
    Init(starters::InitArguments),
    /// Print the sweep file for auto_tune.sh, an env file, a batch JSON or --serve-params
    Import(starters::ImportArguments),
    /// Stand in for vLLM's auto_tune.sh or, given a JSON file, batch_auto_tune.sh
    AutoTune(auto_tune::Arguments),
    /// The bundled simulator
    #[command(subcommand)]
    Sim(Sim),
    /// Print the sweep file's JSON Schema, for editors
    Schema,
    /// Print completions for a shell
    #[command(after_help = "Example:\n  servetune completions bash > \
             ~/.local/share/bash-completion/completions/servetune")]
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Guard,
    #[command(hide = true)]
    Work { dir: PathBuf, id: String },
    #[command(hide = true)]
    Pod,
    #[command(hide = true)]
    PodLink,
}

#[derive(Subcommand)]
enum Sim {
    /// Serve a simulated model behind vLLM's HTTP interface
    #[command(after_help = crate::sim::HELP)]
    Serve {
        /// The model's name, and flags as for `vllm serve`
        #[arg(
            value_name = "MODEL [FLAGS]",
            required = true,
            allow_hyphen_values = true,
            trailing_var_arg = true
        )]
        words: Vec<String>,
    },
}

pub fn main() -> ExitCode {
    let arguments = Arguments::try_parse_from(bench::respell(std::env::args_os()))
        .unwrap_or_else(|error| bench::explain(error).exit());
    crate::config::secrets::mask_inherited();
    let outcome = match arguments.command {
        // The supervisor blocks its signals before any other thread exists.
        Command::Guard => crate::server::supervisor::run()
            .map(|()| Exit::SUCCESS)
            .map_err(Failure::unable),
        command => {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(Failure::unable)
                .and_then(|runtime| {
                    let outcome = runtime.block_on(dispatch(command, arguments.json));
                    // A fit that a signal cut short may still be running, and nobody needs it.
                    runtime.shutdown_background();
                    outcome
                })
        }
    };
    ExitCode::from(outcome.unwrap_or_else(Failure::show).0)
}

async fn dispatch(command: Command, json: bool) -> Outcome {
    match command {
        Command::Run(arguments) => run::run(arguments, json).await,
        Command::Plan(file) => plan::plan(file, json).await,
        Command::Predict(arguments) => predict::predict(arguments, json).await,
        Command::Doctor(arguments) => doctor::doctor(arguments, json).await,
        Command::Resume(arguments) => resume::resume(arguments, json).await,
        Command::Status(arguments) => status::status(arguments, json),
        Command::Report(arguments) => report::report(arguments, json),
        Command::Compare(arguments) => compare::compare(arguments, json),
        Command::History(arguments) => compare::history(arguments, json),
        Command::Bench(arguments) => bench::bench(*arguments, json).await,
        Command::Init(arguments) => starters::init(arguments).await,
        Command::Import(arguments) => starters::import(arguments),
        Command::AutoTune(arguments) => auto_tune::auto_tune(arguments, json).await,
        Command::Sim(Sim::Serve { words }) => {
            crate::load::raise_file_limit(0).map_err(Failure::unable)?;
            Ok(Exit(crate::sim::serve(&words).await as u8))
        }
        Command::Schema => console::result(format!("{:#}", crate::config::json_schema())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "servetune", &mut script);
            console::result(String::from_utf8_lossy(&script))
        }
        Command::Work { dir, id } => {
            let (stop, progress) = (signals::listen()?, progress::Progress::new());
            let job = crate::run::run_submitted_job(
                Folder::at(dir),
                &id,
                stop,
                progress.observer(),
                progress.notes(),
            );
            job.await.map(|()| Exit::SUCCESS).map_err(Failure::unable)
        }
        Command::Pod => {
            let work = crate::run::kubernetes::run_pod(signals::listen()?);
            work.await.map(|()| Exit::SUCCESS).map_err(Failure::unable)
        }
        Command::PodLink => {
            let relay = crate::run::kubernetes::relay();
            relay.await.map(|()| Exit::SUCCESS).map_err(Failure::unable)
        }
        Command::Guard => unreachable!("the supervisor runs without a runtime"),
    }
}
