//! Where each setting came from, so that a message can use the name that the operator used.

use std::collections::BTreeMap;

use jumar_graph::{Error, ErrorKind, Setting};

/// What gave a setting its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Nothing did, so it has jumar's default.
    Default,
    /// MindIE's file leaves out the key at this path, so it has MindIE's default.
    MissingKey(String),
    /// The key at this path of MindIE's file.
    Key(String),
    /// The environment variable of this name.
    Variable(&'static str),
    /// The setting's flag.
    Flag,
}

/// The origin of each [`Setting`].
#[derive(Clone, Debug, Default)]
pub struct Origins(BTreeMap<Setting, Origin>);

impl Origins {
    /// What gave `setting` its value.
    pub fn of(&self, setting: Setting) -> &Origin {
        self.0.get(&setting).unwrap_or(&Origin::Default)
    }

    /// Whether the operator chose the value, as opposed to leaving a default in place.
    pub fn is_explicit(&self, setting: Setting) -> bool {
        !matches!(self.of(setting), Origin::Default | Origin::MissingKey(_))
    }

    /// The path of the key in MindIE's file that decides `setting`, if one does.
    pub fn key(&self, setting: Setting) -> Option<&str> {
        match self.of(setting) {
            Origin::Key(path) | Origin::MissingKey(path) => Some(path),
            _ => None,
        }
    }

    /// The key, without its path, or the variable or the flag that changes `setting`.
    pub fn name(&self, setting: Setting) -> &str {
        match self.of(setting) {
            Origin::Default | Origin::Flag => setting.flag(),
            Origin::Key(path) | Origin::MissingKey(path) => {
                path.rsplit_once('.').map_or(path.as_str(), |(_, key)| key)
            }
            Origin::Variable(name) => name,
        }
    }

    /// The message of `error`, with each of its settings named after its origin.
    pub fn describe(&self, error: &Error) -> String {
        let place = match error.kind {
            ErrorKind::Setting(setting) => self.key(setting).unwrap_or(self.name(setting)),
            ErrorKind::Unsupported | ErrorKind::Other => &error.place,
        };
        error.message(place, |setting| self.name(setting))
    }

    pub(crate) fn set(&mut self, setting: Setting, origin: Origin) {
        self.0.insert(setting, origin);
    }

    /// Makes its flag the origin of each setting whose flag was given.
    pub(crate) fn set_flags(&mut self, given: &[(Setting, bool)]) {
        let given = given.iter().filter(|(_, is_given)| *is_given);
        self.0.extend(given.map(|&(setting, _)| (setting, Origin::Flag)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_names_each_setting_after_its_origin() {
        let error = Error::of_setting(Setting::KvCacheMemoryBytes, "it is too small")
            .with_advice("lower", Setting::MaxModelLen);
        let mut origins = Origins::default();
        assert_eq!(origins.describe(&error), error.to_string());

        origins.set(Setting::KvCacheMemoryBytes, Origin::Key("Model.npuMemSize".into()));
        origins.set(Setting::MaxModelLen, Origin::MissingKey("Deploy.maxSeqLen".into()));
        assert_eq!(origins.describe(&error), "Model.npuMemSize: it is too small; lower maxSeqLen");

        origins.set_flags(&[(Setting::KvCacheMemoryBytes, true), (Setting::MaxModelLen, false)]);
        let expected = "--kv-cache-memory-bytes: it is too small; lower maxSeqLen";
        assert_eq!(origins.describe(&error), expected);
    }

    #[test]
    fn text_that_only_looks_like_a_flag_is_left_alone() {
        let mut origins = Origins::default();
        origins.set(Setting::BlockSize, Origin::Key("Schedule.cacheBlockSize".into()));
        let error = Error::at("--block-size", "/models/--block-size has no config.json");
        assert_eq!(origins.describe(&error), error.to_string());
    }
}
