//! Reads the keys of one JSON object, and keeps account of them.
//!
//! A key is declared by reading it, so there is no second list to keep in step. The [`Ledger`] then
//! knows which keys exist, which were ignored and which nobody asked for.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::Origin;

/// What becomes of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Works,
    /// It cannot change a result.
    Harmless,
    /// Any value but the one that switches it off stops the start.
    Refused,
}

/// A key that jumar knows.
pub struct Known {
    pub section: String,
    pub key: String,
    pub fate: Fate,
    pub given: bool,
}

/// All that reading a file has found.
#[derive(Default)]
pub struct Ledger {
    pub known: Vec<Known>,
    /// The section and the name of each key that the file has.
    pub seen: Vec<(String, String)>,
    /// Settings that the file makes, and that have no effect.
    pub ignored: Vec<String>,
    pub problems: Vec<String>,
}

/// An object of the file. One that is missing reads as empty.
pub struct Section<'a> {
    path: String,
    members: Option<&'a Map<String, Value>>,
    ledger: &'a RefCell<Ledger>,
}

impl<'a> Section<'a> {
    pub fn root(members: &'a Map<String, Value>, ledger: &'a RefCell<Ledger>) -> Self {
        Self::open(String::new(), Some(members), ledger)
    }

    fn open(
        path: String,
        members: Option<&'a Map<String, Value>>,
        ledger: &'a RefCell<Ledger>,
    ) -> Self {
        let keys = members.into_iter().flat_map(Map::keys);
        ledger.borrow_mut().seen.extend(keys.map(|key| (path.clone(), key.clone())));
        Self { path, members, ledger }
    }

    pub fn section(&self, key: &str) -> Self {
        self.within(key, self.get(key, "an object", Value::as_object))
    }

    /// The object `members`, which was found under `key` in some other way.
    pub fn within<'b>(&self, key: &str, members: Option<&'b Map<String, Value>>) -> Section<'b>
    where
        'a: 'b,
    {
        Section::open(self.path(key), members, self.ledger)
    }

    pub fn path(&self, key: &str) -> String {
        join(&self.path, key)
    }

    /// The origin of a setting that `key` decides, whether or not the file has it.
    pub fn origin(&self, key: &str) -> Origin {
        if self.has(key) { Origin::Key(self.path(key)) } else { Origin::MissingKey(self.path(key)) }
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.members.into_iter().flat_map(Map::keys).map(String::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    /// The value of `key`, if it has one that `parse` takes. Any other is recorded as a problem.
    pub fn get<T>(
        &self,
        key: &str,
        allowed: impl Display,
        parse: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Option<T> {
        let parsed = parse(self.declare(key, Fate::Works)?);
        if parsed.is_none() {
            self.reject(key, format_args!("it must be {allowed}"));
        }
        parsed
    }

    pub fn number<T: TryFrom<i64>>(&self, key: &str, range: RangeInclusive<i64>) -> Option<T> {
        let allowed = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(key, allowed, |value| whole(value).filter(|n| range.contains(n))?.try_into().ok())
    }

    pub fn switch(&self, key: &str) -> Option<bool> {
        self.get(key, "true or false", truth)
    }

    /// An empty string counts as none.
    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.get(key, "a string", Value::as_str).map(str::trim).filter(|text| !text.is_empty())
    }

    pub fn texts(&self, key: &str) -> Option<Vec<&'a str>> {
        self.get(key, "a list of strings", |value| match value {
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            one => Some(vec![one.as_str()?]),
        })
    }

    /// The meaning of one of these words, in any letter case.
    pub fn word<T: Copy>(&self, key: &str, words: &[(&str, T)]) -> Option<T> {
        let names: Vec<_> = words.iter().map(|(name, _)| *name).collect();
        self.get(key, format!("one of {}", names.join(", ")), |value| {
            meaning(value.as_str()?, words)
        })
    }

    pub fn harmless(&self, keys: &[&str]) {
        for key in keys {
            if self.declare(key, Fate::Harmless).is_some() {
                self.ignore(key);
            }
        }
    }

    /// Lists a setting among those that have no effect.
    pub fn ignore(&self, setting: impl Display) {
        self.ledger.borrow_mut().ignored.push(setting.to_string());
    }

    /// Refuses `key` unless its value is one that `is_off`.
    pub fn refuse(&self, key: &str, is_off: impl FnOnce(&Value) -> bool, why: &str) {
        if self.declare(key, Fate::Refused).is_some_and(|value| !is_off(value)) {
            self.reject(key, why);
        }
    }

    /// Records a problem with `key`, beside its value.
    pub fn reject(&self, key: &str, why: impl Display) {
        let value = self.value(key).map_or("missing".into(), |value| brief(&value.to_string()));
        self.complain(format_args!("{} is {value}: {why}", self.path(key)));
    }

    /// Records a problem that names its own place.
    pub fn complain(&self, problem: impl Display) {
        self.ledger.borrow_mut().problems.push(problem.to_string());
    }

    fn declare(&self, key: &str, fate: Fate) -> Option<&'a Value> {
        let known =
            Known { section: self.path.clone(), key: key.into(), fate, given: self.has(key) };
        self.ledger.borrow_mut().known.push(known);
        self.value(key)
    }

    fn value(&self, key: &str) -> Option<&'a Value> {
        self.members?.get(key).filter(|value| !value.is_null())
    }
}

impl Ledger {
    /// Goes through the keys that nobody asked for, and gives the paths of those to pass over.
    ///
    /// MindIE passes over all of them. But one that resembles a missing key, which would have had
    /// an effect, is a mistake that its author wants to hear of.
    pub fn unknown_keys(&mut self) -> Vec<String> {
        let mut unknown_keys = Vec::new();
        for (section, key) in &self.seen {
            if self.known.iter().any(|known| (&known.section, &known.key) == (section, key)) {
                continue;
            }
            let path = join(section, key);
            let Some(meant) = self.likeliest(section, key) else {
                unknown_keys.push(path);
                continue;
            };
            let name = match &meant.section == section {
                true => meant.key.clone(),
                false => join(&meant.section, &meant.key),
            };
            if meant.given || meant.fate == Fate::Harmless {
                unknown_keys.push(format!("{path} (did you mean {name}?)"));
            } else {
                self.problems.push(format!("{path} is not a known key: did you mean {name}?"));
            }
        }
        unknown_keys
    }

    /// A key of this section that differs by a slip or two, or the same key in another section.
    fn likeliest(&self, section: &str, key: &str) -> Option<&Known> {
        let plain = |key: &str| key.trim().to_lowercase().replace(['_', '-'], "");
        let key = plain(key);
        let slips = (key.len() / 4).min(2);
        let near = self.known.iter().filter_map(|known| {
            let (elsewhere, other) = (known.section != section, plain(&known.key));
            let comparable = other.len().abs_diff(key.len()) <= slips;
            let distance = comparable.then(|| strsim::osa_distance(&key, &other))?;
            (distance <= if elsewhere { 0 } else { slips })
                .then_some(((distance, elsewhere), known))
        });
        near.min_by_key(|(remoteness, _)| *remoteness).map(|(_, known)| known)
    }
}

fn join(section: &str, key: &str) -> String {
    if section.is_empty() { key.into() } else { format!("{section}.{key}") }
}

pub fn brief(text: &str) -> String {
    text.char_indices().nth(80).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// A whole number, even in quotes or with a decimal point. `"1.024"` is not one, nor `"1,024"`.
pub fn whole(value: &Value) -> Option<i64> {
    let number = match value {
        Value::String(text) => return text.trim().trim_end_matches(".0").parse().ok(),
        other => other.as_f64()?,
    };
    (number.fract() == 0.0).then_some(number as i64)
}

pub fn truth(value: &Value) -> Option<bool> {
    let words = [("true", true), ("1", true), ("false", false), ("0", false)];
    meaning(&value.as_str().map_or_else(|| value.to_string(), str::to_owned), &words)
}

pub fn meaning<T: Copy>(text: &str, words: &[(&str, T)]) -> Option<T> {
    words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())).map(|&(_, value)| value)
}

pub fn is_false(value: &Value) -> bool {
    truth(value) == Some(false)
}

/// Whether it is one of these `words`, in any letter case.
pub fn is_word(words: &[&str]) -> impl FnOnce(&Value) -> bool {
    |value| value.as_str().is_some_and(|text| words.iter().any(|w| w.eq_ignore_ascii_case(text)))
}
