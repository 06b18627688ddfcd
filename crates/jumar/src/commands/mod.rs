//! One module for each command.

mod completions;
mod doctor;
mod plan;
mod quantize;
mod run;
mod serve;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::flags::Pasted;
use crate::log::{self, Log};
use crate::{output, process, ranks};

/// An inference server for language and vision-language models.
#[derive(Parser)]
#[command(version, args_override_self = true, term_width = 0)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over OpenAI's, vLLM's, TGI's and MindIE's HTTP interfaces
    Serve(serve::Serve),
    /// Answer one prompt, or chat in the terminal
    Run(run::Run),
    /// Show the memory that `serve` would need with the same flags, and whether it fits
    Plan(plan::Plan),
    /// Write a W8A8 copy of a model, and report the accuracy lost
    Quantize(quantize::Quantize),
    /// Show what this machine has, and check each kernel against the reference
    Doctor(doctor::Doctor),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Completions),
    /// Try ops on a device, for a parent process that must outlive it
    #[command(hide = true)]
    TryDevice,
}

/// The whole of the binary. It is no part of the API.
pub fn command_line() -> ExitCode {
    process::prepare();
    let outcome = dispatch(&Pasted::new(std::env::args_os(), &Cli::command()));
    log::flush();
    ranks::conclude(outcome.and(output::finish()))
}

fn dispatch(line: &Pasted) -> Result<()> {
    line.check()?;
    let command = Cli::parse_from(&line.arguments).command;
    // Only the server has settings for its log.
    if !matches!(command, Command::Serve(_)) {
        Log::default().start();
    }
    match command {
        Command::Serve(flags) => flags.run(line),
        Command::Run(flags) => flags.run(line),
        Command::Plan(flags) => flags.run(line),
        Command::Quantize(flags) => flags.run(),
        Command::Doctor(flags) => flags.run(),
        Command::Completions(flags) => flags.run(),
        Command::TryDevice => crate::device::probe::child(),
    }
}
