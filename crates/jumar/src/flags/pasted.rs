//! Turns a command line as vLLM takes it into one that clap takes.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::tolerated::{REFUSED, RESTRICTED, SWITCHES, TUNING};
use crate::settings::Settings;

const SHORT_FORMS: [(&str, &str); 5] = [
    ("-tp", "tensor-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-cc", "compilation-config"),
    ("-O", "compilation-config"),
];

/// A command line, sorted into what clap is to see and what it is not.
#[derive(Default)]
pub struct Pasted {
    pub arguments: Vec<OsString>,
    /// The flags among them.
    flags: Vec<String>,
    /// Those that only vLLM has. The last mention of each counts.
    foreign: BTreeMap<String, Verdict>,
}

enum Verdict {
    Ignored,
    Refused(String),
}

/// `--name.keys=value`, of which only the name must be there.
struct Flag {
    name: String,
    keys: Vec<String>,
    value: Option<String>,
}

impl Pasted {
    pub fn new(arguments: impl IntoIterator<Item = OsString>) -> Self {
        let (mut pasted, mut objects) = (Self::default(), BTreeMap::<String, Value>::new());
        let mut arguments = arguments.into_iter().peekable();
        while let Some(argument) = arguments.next_if(|argument| argument != "--") {
            let Some(Flag { name, keys, mut value }) = argument.to_str().and_then(Flag::of) else {
                pasted.arguments.push(argument);
                continue;
            };
            let inline = value.as_ref().map_or(String::new(), |value| format!("={value}"));
            let mut take_value = || {
                let is_value = |next: &OsString| !next.as_encoded_bytes().starts_with(b"--");
                let next = || Some(arguments.next_if(is_value)?.to_string_lossy().into_owned());
                value.take().or_else(next).unwrap_or_default()
            };
            if let Some(verdict) = judge(&name, &mut take_value) {
                pasted.foreign.insert(format!("--{name}"), verdict);
                continue;
            }
            if keys.is_empty() {
                pasted.arguments.push(format!("--{name}{inline}").into());
            } else {
                insert(objects.entry(name.clone()).or_default(), &keys, take_value());
            }
            pasted.flags.push(format!("--{name}"));
        }
        let objects = objects.iter().map(|(name, object)| format!("--{name}={object}").into());
        pasted.arguments.extend(objects.chain(arguments));
        pasted
    }

    /// Fails with every flag that is refused.
    pub fn check(&self) -> Result<()> {
        let refusals = self.foreign.values().filter_map(|verdict| match verdict {
            Verdict::Ignored => None,
            Verdict::Refused(message) => Some(message.as_str()),
        });
        let refusals: Vec<_> = refusals.collect();
        ensure!(refusals.is_empty(), refusals.join("\n       "));
        Ok(())
    }

    /// Notes the flags that are ignored, and those that take the place of a key of the file.
    pub fn account(&self, settings: &mut Settings) {
        settings.notes.ignored.extend(self.foreign.keys().cloned());
        self.flags.iter().for_each(|flag| settings.keys.remove(flag));
    }
}

impl Flag {
    fn of(argument: &str) -> Option<Self> {
        // As in `-O3`, the one flag that needs nothing before its value.
        if let Some(level) = argument.strip_prefix("-O").filter(|n| n.parse::<u8>().is_ok()) {
            return Self::of(&format!("-O={level}"));
        }
        let (path, value) =
            argument.split_once('=').map_or((argument, None), |(p, v)| (p, Some(v)));
        let mut path = path.split('.');
        let written = path.next()?;
        let name = match SHORT_FORMS.iter().find(|(short, _)| *short == written) {
            Some((_, name)) => (*name).to_owned(),
            None => written.strip_prefix("--")?.replace('_', "-"),
        };
        Some(Self { name, keys: path.map(Into::into).collect(), value: value.map(Into::into) })
    }
}

/// What becomes of a flag that only vLLM has, and nothing for any other.
fn judge(name: &str, take_value: &mut impl FnMut() -> String) -> Option<Verdict> {
    let unsupported = |why| Verdict::Refused(format!("--{name} is not supported: {why}"));
    let positive = name.strip_prefix("no-").unwrap_or(name);
    if let Some((_, why)) = REFUSED.iter().find(|(switch, _)| *switch == positive) {
        return Some(if name == positive { unsupported(why) } else { Verdict::Ignored });
    }
    if let Some((_, allowed, why)) = RESTRICTED.iter().find(|(flag, ..)| *flag == name) {
        let (value, only) = (take_value(), allowed.join(" or "));
        return Some(match allowed {
            [] => unsupported(why),
            _ if allowed.contains(&&*value) => Verdict::Ignored,
            _ => Verdict::Refused(format!("--{name} {value} is not supported, only {only}: {why}")),
        });
    }
    if TUNING.contains(&name) {
        take_value();
        return Some(Verdict::Ignored);
    }
    SWITCHES.contains(&positive).then_some(Verdict::Ignored)
}

/// As in vLLM, a value that is not JSON is a string.
fn insert(object: &mut Value, keys: &[String], value: String) {
    let place = keys.iter().fold(object, |place, key| {
        if !place.is_object() {
            *place = Value::Null;
        }
        &mut place[key]
    });
    *place = match &*value {
        "True" => true.into(),
        "False" => false.into(),
        text => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    };
}
