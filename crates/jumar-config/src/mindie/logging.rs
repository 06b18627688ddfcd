//! `LogConfig`, and the variables that took its place in MindIE 3.

use tracing::level_filters::LevelFilter;

use super::Installation;
use super::section::{Section, meaning};
use crate::{Console, Log, Rotation};

const LEVELS: &[(&str, LevelFilter)] = &[
    ("Verbose", LevelFilter::DEBUG),
    ("Debug", LevelFilter::DEBUG),
    ("Info", LevelFilter::INFO),
    ("Warning", LevelFilter::WARN),
    ("Warn", LevelFilter::WARN),
    ("Error", LevelFilter::ERROR),
    ("Critical", LevelFilter::ERROR),
    ("None", LevelFilter::OFF),
];

pub fn read(log: &Section, installation: &Installation) -> Log {
    log.harmless(&["dynamicLogLevel", "dynamicLogLevelValidHours", "dynamicLogLevelValidTime"]);
    let allowed = ("MINDIE_LOG_LEVEL", "DEBUG, INFO, WARN, ERROR or CRITICAL");
    let level = installation.variable(log, allowed, |text| meaning(text, LEVELS));
    let level = level.or(log.word("logLevel", LEVELS)).unwrap_or(LevelFilter::INFO);
    let console = match installation.switch(log, "MINDIE_LOG_TO_STDOUT") {
        None => Console::Stderr,
        Some(true) => Console::Stdout,
        Some(false) => Console::Silent,
    };
    Log { level, console, file: file(log, installation), ..Log::default() }
}

/// The server's value in a list such as `info; llm:error; server:debug`. An entry that names no
/// component is for all of them, and a later entry outranks an earlier one.
pub fn for_server(list: &str) -> Option<&str> {
    // What comes before the colon in a path such as `/logs/12:00` is no component.
    let is_name = |name: &str| name.trim().chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let values = list.rsplit(';').filter_map(|entry| match entry.split_once(':') {
        Some((name, value)) if is_name(name) => {
            matches!(&*name.trim().to_ascii_lowercase(), "server" | "").then_some(value)
        }
        _ => Some(entry),
    });
    values.map(str::trim).find(|value| !value.is_empty())
}

/// There is a file only if something asks for one, since the console has the log anyway.
fn file(log: &Section, installation: &Installation) -> Option<Rotation> {
    let allowed = ("MINDIE_LOG_ROTATE", "like \"-fs 20 -r 10\"");
    let (size, count) = installation.variable(log, allowed, rotation).unwrap_or_default();
    let size = size.or(log.number("logFileSize", 0..=500));
    let count = count.or(log.number("logFileNum", 0..=64));
    let folder = installation.value("MINDIE_LOG_PATH");
    let path = folder.map(|folder| format!("{folder}/jumar.log"));
    let path = path.as_deref().or(log.text("logPath"));

    let mentioned = path.is_some() || size.is_some() || count.is_some();
    let wanted = installation.switch(log, "MINDIE_LOG_TO_FILE").unwrap_or(mentioned);
    let (bytes, kept) = (size.unwrap_or(20) << 20, count.unwrap_or(20));
    let path = installation.home.join(path.unwrap_or("logs/mindservice.log"));
    (wanted && bytes > 0 && kept > 0).then_some(Rotation { path, bytes, kept })
}

/// The megabytes and the number of files in `-fs 20 -r 10`. Rotation by time is passed over.
fn rotation(text: &str) -> Option<(Option<u64>, Option<usize>)> {
    let (mut size, mut count, mut words) = (None, None, text.split_whitespace());
    while let Some(option) = words.next() {
        match (option, words.next()?.parse::<u16>()) {
            ("-fs", number) => size = Some(number.ok()?.into()),
            ("-r", number) => count = Some(number.ok()?.into()),
            _ => {}
        }
    }
    Some((size, count))
}
