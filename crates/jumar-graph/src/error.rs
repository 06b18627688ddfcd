//! The error of building, planning, loading or running a graph.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Setting;

/// Something wrong at a named place: a node, a tensor, a file or a setting.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub struct Error {
    /// The node, tensor, file or flag at fault.
    pub place: String,
    /// What was needed there and what was found.
    pub problem: String,
    /// What a caller may decide by. The text above is only for people.
    pub kind: ErrorKind,
    /// A change to a setting that would remove the problem.
    pub advice: Option<Advice>,
}

/// The errors that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The value of this setting cannot be used.
    Setting(Setting),
    /// A device says that it cannot run a node, as opposed to trying and failing.
    Unsupported,
    /// Any other.
    Other,
}

/// What to do to a setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advice {
    /// The words before the setting's name, such as "lower".
    action: String,
    setting: Setting,
}

impl Error {
    /// An error at `place`.
    pub fn at(place: impl ToString, problem: impl ToString) -> Self {
        let (place, problem) = (place.to_string(), problem.to_string());
        Self { place, problem, kind: ErrorKind::Other, advice: None }
    }

    /// An error in the value of `setting`.
    pub fn of_setting(setting: Setting, problem: impl ToString) -> Self {
        Self { kind: ErrorKind::Setting(setting), ..Self::at(setting.flag(), problem) }
    }

    /// A device's refusal to run `node`.
    pub fn unsupported(node: impl ToString, problem: impl ToString) -> Self {
        Self { kind: ErrorKind::Unsupported, ..Self::at(node, problem) }
    }

    /// Ends the message with `action`, such as "lower", and the name of `setting`.
    pub fn with_advice(self, action: &str, setting: Setting) -> Self {
        Self { advice: Some(Advice { action: action.into(), setting }), ..self }
    }

    /// The message, with other names for the place and for the setting in the advice.
    pub fn message<'a>(&self, place: &str, name: impl Fn(Setting) -> &'a str) -> String {
        let problem = &self.problem;
        match &self.advice {
            Some(Advice { action, setting }) => {
                format!("{place}: {problem}; {action} {}", name(*setting))
            }
            None => format!("{place}: {problem}"),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message(&self.place, Setting::flag))
    }
}
