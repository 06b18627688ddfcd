//! Speaks of a setting by the name that its operator used.

use std::collections::BTreeMap;

use anyhow::{Error, anyhow};

/// The path of the key in MindIE's file that stands for a flag.
///
/// Every crate names flags in its errors, and knows nothing of the file.
#[derive(Clone, Debug, Default)]
pub struct Keys(BTreeMap<&'static str, String>);

impl Keys {
    pub fn insert(&mut self, flag: &'static str, path: String) {
        self.0.insert(flag, path);
    }

    /// For when the flag itself was given.
    pub fn remove(&mut self, flag: &str) {
        self.0.remove(flag);
    }

    pub fn get(&self, flag: &str) -> Option<&str> {
        self.0.get(flag).map(String::as_str)
    }

    /// The flag that an error begins with becomes a whole path, and any other a bare key.
    pub fn translate(&self, error: Error) -> Error {
        let text = error.to_string();
        let whole = text.split_once(':').and_then(|(flag, rest)| Some((self.get(flag)?, rest)));
        match whole {
            Some((path, rest)) => anyhow!("{path}:{}", self.reword(rest)),
            None => anyhow!(self.reword(&text)),
        }
    }

    /// Puts bare keys in the place of flags.
    pub fn reword(&self, text: &str) -> String {
        let in_flag = |c: char| c.is_ascii_lowercase() || c == '-';
        let reword = |piece: &str| {
            let (word, rest) = piece.split_at(piece.find(|c| !in_flag(c)).unwrap_or(piece.len()));
            let name = self.get(word).and_then(|path| path.rsplit('.').next()).unwrap_or(word);
            format!("{name}{rest}")
        };
        text.split_inclusive(|c| !in_flag(c)).map(reword).collect()
    }
}
