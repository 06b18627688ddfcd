//! Lines that stand among those of the log, but cannot go through it.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// From here on, notices are JSON, as the log's lines are.
pub fn use_json() {
    IS_JSON.store(true, Ordering::Relaxed);
}

/// The line that says why the process ends.
pub fn error(message: &str) -> String {
    as_json("ERROR", message).unwrap_or_else(|| format!("error: {message}"))
}

pub fn warning(message: &str) -> String {
    as_json("WARN", message).unwrap_or_else(|| message.into())
}

fn as_json(level: &str, message: &str) -> Option<String> {
    let line = || serde_json::json!({"level": level, "message": message}).to_string();
    IS_JSON.load(Ordering::Relaxed).then(line)
}
