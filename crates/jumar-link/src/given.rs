//! Settings that know where they came from, so that an error can name the flag or key to change.

use std::fmt::Display;

/// A setting, with the name under which the operator knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Given<T> {
    /// The setting.
    pub value: T,
    /// The flag, config key or variable that an error should blame.
    pub by: String,
}

impl<T> Given<T> {
    /// `value`, as chosen `by` a flag, key or variable.
    pub fn new(value: T, by: impl Into<String>) -> Self {
        Self { value, by: by.into() }
    }
}

/// Why a setting, or the file that it names, cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{by} {value}: {problem}")]
pub struct SettingError {
    by: String,
    value: String,
    problem: String,
}

impl SettingError {
    /// The `problem` with the `value` that was chosen `by` a flag, key or variable.
    pub fn new(by: &str, value: impl Display, problem: impl Display) -> Self {
        Self { by: by.into(), value: value.to_string(), problem: problem.to_string() }
    }
}
