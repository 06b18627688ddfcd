//! MindIE's `config.json`, written for one test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Server, jumar, with};

/// `conf/config.json` in a home of its own, for a model called `tiny`.
pub struct ConfigFile(TempDir);

impl ConfigFile {
    /// `parts` may have keys under `log`, `server`, `backend`, `deploy`, `model` and `schedule`.
    pub fn new(model: impl AsRef<Path>, mut parts: Value) -> Self {
        let named = json!({"modelName": "tiny", "modelWeightPath": model.as_ref()});
        let model = with(&named, parts.get("model").cloned().unwrap_or(json!({})));
        parts["deploy"]["ModelConfig"] = json!([model]);
        parts["backend"]["ModelDeployConfig"] = parts["deploy"].take();
        parts["backend"]["ScheduleConfig"] = parts["schedule"].take();
        let file = json!({
            "LogConfig": parts["log"],
            "ServerConfig": parts["server"],
            "BackendConfig": parts["backend"],
        });
        let config = Self(TempDir::new().unwrap());
        fs::create_dir(config.home().join("conf")).unwrap();
        fs::write(config.path(), file.to_string()).unwrap();
        config
    }

    pub fn home(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self) -> PathBuf {
        self.home().join("conf/config.json")
    }

    /// Serves it on any one free port, with one thread.
    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = jumar();
        command.args(["serve", "--port", "0", "--metrics-port", "0", "--threads", "1", "--config"]);
        command.arg(self.path()).args(flags);
        command
    }

    pub fn serve(&self, flags: &[&str]) -> Server {
        Server::spawn(self.command(flags))
    }
}
