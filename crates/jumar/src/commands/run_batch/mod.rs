//! `jumar run-batch`.
//!
//! Replies are appended in the order of the requests, each under an id that is a digest of its
//! request. So the output is its own record of progress, and a run that was killed goes on from it.

mod body;
mod input;
mod output;
mod remote;
mod window;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use jumar_config::{BatchFlags, CommandLine, Config};
use jumar_server::InProcess;

use self::input::Input;
use self::output::Output;
use self::remote::Url;
use self::window::Window;
use crate::launch::Launch;
use crate::{process, ranks};

/// How often the log tells of progress, where there is no terminal for a bar.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// Every plan has room for a body of this size.
const SMALL_LINE_BYTES: usize = 2 << 20;

#[derive(Args)]
pub struct RunBatch {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    model: BatchFlags,
}

#[derive(Args)]
struct Files {
    /// The requests, in OpenAI's batch format: a file, or a URL to GET
    #[arg(long, short, value_name = "FILE")]
    input_file: String,
    /// The replies: a file, or a URL to PUT. A run that was cut short goes on from what is there
    #[arg(long, short, value_name = "FILE")]
    output_file: String,
    /// Discard the output file from its first line that is not a reply to this input
    #[arg(long)]
    overwrite: bool,
    /// Where the replies are kept until they have been sent to a URL
    #[arg(long, value_name = "DIR", default_value = ".")]
    output_tmp_dir: PathBuf,
    /// Gives each request that has no seed one that follows from this and from its place
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl RunBatch {
    pub fn run(self, line: &CommandLine) -> Result<()> {
        let config = self.model.config(line, &process::environment())?;
        if ranks::lead_or_follow(&config)?.is_break() {
            return Ok(());
        }
        config.notes.log();
        self.files.answer(config)
    }
}

impl Files {
    fn answer(self, mut config: Config) -> Result<()> {
        let url = Url::of(&self.output_file);
        if let Some((output, input)) = url.as_ref().zip(Url::of(&self.input_file)) {
            ensure!(!output.is(&input), "--output-file {output}: it is the input file too");
        }
        let mut input = Input::open(&self.input_file, &config, self.seed)?;
        // A bad line stops the run now, and not after hours.
        let (total, mut longest) = input.lines()?.try_fold((0, 0), |(count, longest), line| {
            line.map(|line| (count + 1, line.bytes().max(longest)))
        })?;
        if longest > SMALL_LINE_BYTES {
            longest = input.refuse_over(Launch::estimate(&config)?.planned.budget.body)?;
        }

        let path = match &url {
            Some(url) => self.output_tmp_dir.join(url.file_name()),
            None => self.output_file.clone().into(),
        };
        let mut lines = input.lines()?.peekable();
        let mut output = Output::open(&path, &input, &mut lines, self.overwrite)?;
        if output.lines > 0 {
            tracing::info!(
                "{} of {total} requests were answered by an earlier run, and {} of those failed. \
                 None is sent again unless you delete {}",
                output.lines,
                output.failed,
                path.display()
            );
        }

        if output.lines < total {
            let places =
                config.engine.max_num_seqs * config.parallel.replicas * config.parallel.splits.data;
            let window = Window::new(places, longest);
            config.requests.server_room = window.planned_bytes();
            let models = Launch::prepare(&config)?.start()?;
            let server = InProcess::new(models, config.server)?;

            let bar = process::progress("answering", total).with_position(output.lines);
            let mut reported = Instant::now();
            process::runtime()?.block_on(window.answer_all(&server, lines, |reply| {
                output.append(reply)?;
                bar.inc(1);
                if bar.is_hidden() && reported.elapsed() > REPORT_INTERVAL {
                    tracing::info!("answered {} of {total} requests", output.lines);
                    reported = Instant::now();
                }
                Ok(())
            }))?;
            bar.finish_and_clear();
        }

        output.finish()?;
        if let Some(url) = &url {
            url.upload(&path)?;
            std::fs::remove_file(&path)
                .map_err(|error| anyhow!("cannot remove {}: {error}", path.display()))?;
        }
        let place = url.map_or(self.output_file.clone(), |url| url.to_string());
        if let Some(error) = output.first_error.as_ref().filter(|_| output.failed == total) {
            bail!("every request failed, as {place} shows. The first error is {error}");
        }
        tracing::info!(
            "{place} is complete: {} answered, {} failed",
            total - output.failed,
            output.failed
        );
        Ok(())
    }
}
