//! One module for each command.

mod doctor;
mod plan;
mod quantize;
mod run;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::process;

/// An inference server for language and vision-language models.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over OpenAI's HTTP interface
    Serve(serve::Serve),
    /// Answer one prompt, or chat in the terminal
    Run(run::Run),
    /// Show the memory that `serve` would need with the same flags, and whether it fits
    Plan(plan::Plan),
    /// Write a W8A8 copy of a model, and report the accuracy lost
    Quantize(quantize::Quantize),
    /// Show what this machine has, and check each kernel against the reference
    Doctor(doctor::Doctor),
}

/// The whole of the binary. It is no part of the API.
pub fn command_line() -> ExitCode {
    let command = Cli::parse().command;
    process::prepare();
    let outcome = match command {
        Command::Serve(flags) => flags.run(),
        Command::Run(flags) => flags.run(),
        Command::Plan(flags) => flags.run(),
        Command::Quantize(flags) => flags.run(),
        Command::Doctor(flags) => flags.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
