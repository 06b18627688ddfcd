//! MindIE Service's `config.json`, and the variables that go with it.
//!
//! There is a module for each part of the file. A key that is left out takes MindIE's default.

mod backend;
mod links;
mod logging;
mod lora;
mod model;
mod schedule;
mod section;
mod server;
mod splits;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use jsonc_parser::ParseOptions;
use jsonc_parser::errors::ParseError;
use serde_json::{Map, Value};

use self::section::{Ledger, Section, brief, truth};
use crate::{Config, Environment};

const LARGEST_FILE: u64 = 10 << 20;

/// The installation of MindIE that the file belongs to.
struct Installation<'a> {
    /// What the file's relative paths start from.
    home: PathBuf,
    environment: &'a Environment,
}

/// The file that the environment points to, if it does.
pub fn usual_file(environment: &Environment) -> Option<PathBuf> {
    let named = environment.get("MIES_CONFIG_JSON_PATH").map(PathBuf::from);
    named.or_else(|| Some(installed_home(environment)?.join("conf/config.json")))
}

/// The config in the file at `path`, or everything that is wrong with it.
pub fn read(path: &Path, environment: &Environment) -> Result<Config> {
    let located = |error| anyhow!("{}: {error}", path.display());
    let document = load(path).map_err(located)?;
    let home = installed_home(environment).unwrap_or_else(|| home_of(path));
    let (mut config, mut ledger) = interpret(&document, &Installation { home, environment });

    let unknown_keys = ledger.unknown_keys();
    match &ledger.problems[..] {
        [] => {}
        [only] => bail!("{}: {only}", path.display()),
        all => bail!("{} has {} problems:\n  {}", path.display(), all.len(), all.join("\n  ")),
    }
    config.notes.ignored.append(&mut ledger.ignored);
    if !unknown_keys.is_empty() {
        let warning =
            format!("{}: passing over unknown keys: {}", path.display(), unknown_keys.join(", "));
        config.notes.warnings.push(warning);
    }
    config.file = Some(path.to_owned());
    Ok(config)
}

fn interpret(document: &Map<String, Value>, installation: &Installation) -> (Config, Ledger) {
    let (mut config, ledger) = (Config::default(), RefCell::default());
    let root = Section::root(document, &ledger);
    root.harmless(&["Version", "EnableDynamicAdjustTimeoutConfig"]);
    config.log = logging::read(&root.section("LogConfig"), installation);
    server::read(&root.section("ServerConfig"), installation, &mut config);
    backend::read(&root.section("BackendConfig"), installation, &mut config);
    (config, ledger.into_inner())
}

/// The object in a JSON file, as an editor may have saved it.
pub(crate) fn load(path: &Path) -> Result<Map<String, Value>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "at over 10 MiB, it is not a config file");
    // A byte order mark takes precedence over the encoding named here.
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
        bail!("line {line} is not valid {}; save the file as UTF-8", encoding.name());
    }
    // With commas optional, a slip such as `[1 0]` for `[10]` would be read as something else.
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    let quoted = |error: ParseError| {
        let line = text.lines().nth(error.line_display() - 1).unwrap_or_default().trim();
        anyhow!("{error}: {}", brief(line))
    };
    match jsonc_parser::parse_to_serde_value(&text, &options).map_err(quoted)? {
        Value::Object(document) if document.contains_key("model_type") => {
            bail!("this is a model's config, not MindIE's; give its folder as MODEL")
        }
        Value::Object(document) => Ok(document),
        Value::Null => bail!("it is empty"),
        _ => bail!("it must hold one object, between braces"),
    }
}

fn installed_home(environment: &Environment) -> Option<PathBuf> {
    let package = environment.get("MINDIE_LLM_HOME_PATH");
    let package = package.filter(|folder| Path::new(folder).join("__init__.py").exists());
    package.or(environment.get("MIES_INSTALL_PATH")).map(PathBuf::from)
}

/// MindIE would look beside its binary. Ours is not in its tree, but the file usually still is.
fn home_of(file: &Path) -> PathBuf {
    let mut home = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    home.pop();
    if home.ends_with("conf") {
        home.pop();
    }
    home
}

impl Installation<'_> {
    /// The value of the variable `name` that applies to us.
    fn value(&self, name: &str) -> Option<&str> {
        let text = self.environment.get(name)?;
        if name.starts_with("MINDIE_LOG_") { logging::for_server(text) } else { Some(text) }
    }

    /// The value of the variable `name`, if `parse` takes it. Any other is a problem of `section`.
    fn variable<T>(
        &self,
        section: &Section,
        (name, allowed): (&str, &str),
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.value(name)?;
        let parsed = parse(text);
        if parsed.is_none() {
            section.complain(format_args!("the variable {name} is {text:?}: it must be {allowed}"));
        }
        parsed
    }

    fn switch(&self, section: &Section, name: &str) -> Option<bool> {
        self.variable(section, (name, "0, 1, true or false"), |text| truth(&text.into()))
    }
}
