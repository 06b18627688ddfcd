//! The binary on the stand-in for CANN, which `tools/ascend/run` builds with a C++ compiler.

mod failures;
mod faults;
mod int8_cache;
mod serving;
mod sizes;
mod splits;

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{self, Server};

const B910: &str = "Ascend910B3";
const P310: &str = "Ascend310P3";
const FIRST_910: &str = "Ascend910ProB";
const TWO_RANKS: [&str; 2] = ["--tensor-parallel-size", "2"];
/// A start clears the cache and runs the largest step, so all that is kept small.
const SMALL: [&str; 6] = [
    "--kv-cache-memory-bytes",
    "16MiB",
    "--max-num-batched-tokens",
    "96",
    "--max-model-len",
    "1024",
];
/// As for our own kernels.
const ROUNDED: (f64, f64) = (0.1, 0.02);
const INT8: (f64, f64) = (0.5, 0.1);
/// The limits of `tools/parity` at precision 16, which allow for a residual and a cache in bf16.
const BF16: (f64, f64) = (0.25, 0.06);

/// A machine with two chips. Dropping it checks that they have refused no call.
struct StandIn {
    chip: &'static str,
    folder: TempDir,
    settings: Vec<(String, String)>,
}

impl StandIn {
    fn new(chip: &'static str) -> Self {
        Self { chip, folder: TempDir::new().unwrap(), settings: Vec::new() }
    }

    /// The same, with the variable `ASCEND_STANDIN_{setting}`.
    fn with(mut self, setting: &str, value: &str) -> Self {
        self.settings.push((format!("ASCEND_STANDIN_{setting}"), value.into()));
        self
    }

    /// Runs `inner` with the stand-in as the installed toolkit.
    fn around(&self, inner: &Command) -> Command {
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/ascend/run"));
        command.arg(self.chip).arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.envs(self.settings.clone()).env("ASCEND_STANDIN_REPORT", self.folder.path());
        command.env("ASCEND_STANDIN_FAULT_FILE", self.folder.path().join("faults"));
        command
    }

    fn command(&self, name: &str, model: impl AsRef<OsStr>, flags: &[&str]) -> Command {
        let mut inner = support::jumar();
        self.around(
            inner.arg(name).arg(model).args(["--device", "ascend:0", "--threads", "1"]).args(flags),
        )
    }

    fn output(&self, name: &str, model: impl AsRef<OsStr>, flags: &[&str]) -> Output {
        self.command(name, model, flags).output().unwrap()
    }

    /// Starts as `serve` does, but ends if that works.
    fn start(&self, model: impl AsRef<OsStr>, flags: &[&str]) -> Output {
        self.output("run", model, &[&["--prompt", "hi", "--max-tokens", "1"], flags].concat())
    }

    /// Serves a tiny model.
    fn serve(&self, fixture: &str, flags: &[&str]) -> Server {
        self.serve_folder(support::fixture(fixture), &[&SMALL, flags].concat())
    }

    fn serve_folder(&self, model: impl AsRef<OsStr>, flags: &[&str]) -> Server {
        Server::spawn(self.command("serve", model, &[&["--port", "0"], flags].concat()))
    }

    /// Replaces the faults of the servers that are running.
    fn inject(&self, faults: &str) {
        let draft = self.folder.path().join("draft");
        fs::write(&draft, faults).unwrap();
        fs::rename(draft, self.folder.path().join("faults")).unwrap();
    }

    /// One of the stand-in's counts, as of the server's latest wait.
    fn count(&self, server: &Server, name: &str) -> u64 {
        let counts =
            crate::read_json(self.folder.path().join(format!("counts-{}.json", server.pid())));
        counts[name].as_u64().unwrap_or(0)
    }

    /// The server's distinct calls of one operation.
    fn calls(&self, server: &Server, operation: &str) -> Vec<Value> {
        let log =
            fs::read_to_string(self.folder.path().join(format!("calls-{}.jsonl", server.pid())));
        let calls =
            log.as_ref().unwrap().lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        calls.filter(|call| call["operation"] == operation).collect()
    }

    /// Why calls have been refused since this was last asked.
    fn take_refusals(&self) -> String {
        let files = fs::read_dir(&self.folder).unwrap().map(Result::unwrap);
        let refusals =
            files.filter(|file| file.file_name().to_string_lossy().starts_with("refusals"));
        let take = |file: fs::DirEntry| {
            let text = fs::read_to_string(file.path()).unwrap();
            fs::remove_file(file.path()).unwrap();
            text
        };
        refusals.map(take).collect()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        let refusals = self.take_refusals();
        assert!(refusals.is_empty() || std::thread::panicking(), "{refusals}");
    }
}
