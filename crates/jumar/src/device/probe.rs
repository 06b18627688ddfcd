//! Runs ops on a device in a child process, which the device is free to take down.
//!
//! A device's yes proves little: CANN says it even when the chip's kernels are not installed. The
//! child announces each thing that it is about to have the device do, so the last announcement
//! names what killed it.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jumar_ascend::Form;
use jumar_graph::conformance::{Case, Observer, Scale, Subject, Trial};
use jumar_graph::{AttentionBounds, ErrorKind, Mesh, Share};
use jumar_models::{Capacity, Model};
use jumar_ranks::{CpuSet, Threads};
use serde::{Deserialize, Serialize};

use super::chosen::Chosen;
use super::target::Target;

/// Silence for this long is a hang. CANN may compile a kernel on its first use, which is slow.
const PROBE_TIMEOUT: Duration = Duration::from_secs(600);
/// Rows in the model's graphs: those of a usual step.
const TOKENS: usize = 512;
const LOGIT_ROWS: usize = 16;
/// Random cases for each subject of the op table.
const CASES: u64 = 4;

/// Something to hold the device to.
#[derive(Clone, Serialize, Deserialize)]
pub enum Check {
    /// One of a model's ops.
    Trial(Box<Trial>),
    /// One of the op table's subjects.
    Table(Subject),
    /// A graph that is shared among the target's group.
    Sums,
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    /// Its error, and the most that rounding explains.
    Ran { error: f32, most: f32 },
    /// The device says that it cannot, and there is no other lowering.
    Refused(String),
    /// It says that it can, but did not.
    Failed(String),
}

/// A line from the child.
#[derive(Serialize, Deserialize)]
enum Report {
    Doing(String),
    Done(Verdict),
}

/// A child that is working through some checks. Dropping it ends the child.
struct Worker {
    process: Child,
    reports: Receiver<Report>,
    errors: File,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Trial(trial) => f.pad(&format!("{} ({})", trial.node, trial.title)),
            Self::Table(subject) => f.pad(&format!("{subject:?}")),
            Self::Sums => f.pad("a sum across its ranks"),
        }
    }
}

impl Check {
    /// The forms that an Ascend chip may have got wrong if it fails.
    pub fn suspects(&self) -> &'static [Form] {
        match self {
            Self::Trial(trial) => Form::behind(trial.subject),
            Self::Table(subject) => Form::behind(*subject),
            Self::Sums => &[Form::Hccl],
        }
    }
}

/// Each distinct op in a rank's share of `model`.
pub fn checks_of(model: &Model, share: Share, scale: Scale) -> Result<Vec<Check>> {
    let bounds = AttentionBounds { context: model.text.context, sequences: 1 };
    let capacity = Capacity { tokens: TOKENS, logit_rows: LOGIT_ROWS, bounds, patches: 2 * TOKENS };
    let graphs = model.graphs(capacity)?;
    let graphs =
        graphs.all().iter().map(|graph| graph.share(share)).collect::<Result<Vec<_>, _>>()?;
    let trials = Trial::all(&graphs, model, scale)?;
    Ok(trials.into_iter().map(|trial| Check::Trial(Box::new(trial))).collect())
}

/// The verdict on each check. If one fails, another child takes the rest. An error means that
/// the device could not be opened.
pub fn run(target: &Target, checks: &[Check]) -> impl Iterator<Item = Result<Verdict>> {
    let mut worker = None;
    (0..checks.len()).map(move |next| {
        let mut current =
            worker.take().map_or_else(|| Worker::start(target, &checks[next..]), Ok)?;
        let mut doing = None;
        let ending = loop {
            match current.reports.recv_timeout(PROBE_TIMEOUT) {
                Ok(Report::Doing(what)) => doing = Some(what),
                Ok(Report::Done(verdict)) => {
                    // A device that has failed may fail at everything from then on.
                    worker = (!matches!(verdict, Verdict::Failed(_))).then_some(current);
                    return Ok(verdict);
                }
                Err(RecvTimeoutError::Timeout) => {
                    break format!("it hung for {} seconds", PROBE_TIMEOUT.as_secs());
                }
                Err(RecvTimeoutError::Disconnected) => break current.last_words()?,
            }
        };
        match doing {
            Some(what) => Ok(Verdict::Failed(format!("failed at {what}: {ending}"))),
            None => bail!(ending),
        }
    })
}

impl Worker {
    fn start(target: &Target, checks: &[Check]) -> Result<Self> {
        let errors = tempfile::tempfile()?;
        let mut process = Command::new(std::env::current_exe()?)
            .arg("try-device")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors.try_clone()?)
            .spawn()
            .context("cannot start the process that tries the device")?;
        let (output, (sender, reports)) = (process.stdout.take(), mpsc::channel());
        std::thread::spawn(move || {
            let lines = output.into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n'));
            // A driver may print there too.
            let reports =
                lines.map_while(Result::ok).flat_map(|line| serde_json::from_slice(&line));
            reports.for_each(|report| _ = sender.send(report));
        });
        let mut worker = Self { process, reports, errors };
        let job = serde_json::to_string(&(target, checks))?;
        // If it has died already, its last words say why.
        _ = writeln!(worker.process.stdin.as_mut().context("it has no input")?, "{job}");
        Ok(worker)
    }

    /// The error that it ended with.
    fn last_words(&mut self) -> Result<String> {
        let (status, mut text) = (self.process.wait()?, Vec::new());
        self.errors.rewind()?;
        self.errors.read_to_end(&mut text)?;
        let text = String::from_utf8_lossy(&text);
        // An error of ours comes last, and may go on with advice.
        let starts = text.rmatch_indices("error: ");
        let start = starts.into_iter().find(|&(at, _)| at == 0 || text[..at].ends_with('\n'));
        let error = start.map(|(at, prefix)| text[at + prefix.len()..].trim_end());
        let last = text.lines().last().unwrap_or_default();
        Ok(error.map_or_else(|| format!("the process ended with {status}. {last}"), String::from))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// `jumar try-device`.
pub fn child() -> Result<()> {
    let job = std::io::stdin().lines().next().context("this command is for jumar itself")??;
    let (target, checks): (Target, Vec<Check>) = serde_json::from_str(&job)?;
    // The input ends when the parent does, and a hung device must not keep us alive then.
    std::thread::spawn(|| {
        std::io::stdin().lines().for_each(drop);
        std::process::exit(1);
    });
    let observer: Observer = Arc::new(|what: &str| send(&Report::Doing(what.into())));
    let open = |index| Target { index, ..target.clone() }.open(Some(observer.clone()));
    let backend = open(target.index)?;
    for check in checks {
        let measured = match check {
            Check::Sums => {
                sum(target.group.iter().map(|&index| open(index)).collect::<Result<_>>()?)
            }
            Check::Trial(trial) => (trial.run(backend.backend(), backend.magnitudes()))
                .map(|error| (error, backend.tolerance(trial.subject))),
            Check::Table(subject) => table(subject, &backend),
        };
        let verdict = match measured {
            Ok((error, most)) => Verdict::Ran { error: error.min(f32::MAX), most },
            Err(error) if error.kind == ErrorKind::Unsupported => {
                Verdict::Refused(error.to_string())
            }
            Err(error) => Verdict::Failed(error.problem),
        };
        send(&Report::Done(verdict));
    }
    Ok(())
}

fn table(subject: Subject, backend: &Chosen) -> jumar_graph::Result<(f32, f32)> {
    let mut worst = 0f32;
    for seed in 0..CASES {
        let case = Case::new(subject, seed)?;
        worst = worst.max(case.run(backend.backend())?.error(&case.expected()?));
    }
    Ok((worst, backend.tolerance(subject)))
}

/// Each rank holds a part of an embedding table, so looking it up takes a sum.
fn sum(ranks: Vec<Chosen>) -> jumar_graph::Result<(f32, f32)> {
    let (most, homes) = (ranks[0].tolerance(Subject::Embed), CpuSet::allowed().divide(ranks.len()));
    let mesh = Mesh::tensor(ranks.len());
    let ranks = ranks.into_iter().map(Chosen::into_backend).zip(homes).collect();
    let case = Case::small(Subject::Embed)?;
    Ok((case.run(&Threads { ranks, mesh })?.error(&case.expected()?), most))
}

fn send(report: &Report) {
    // The newline before it ends whatever a driver has left unfinished.
    _ = writeln!(std::io::stdout(), "\n{}", serde_json::to_string(report).unwrap_or_default());
}
