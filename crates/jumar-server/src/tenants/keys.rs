//! API keys, from flags and from a file. Only their hashes are kept.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use jumar_link::file_watch::FileWatch;

/// The tenants of listed keys are called this and a number. No line of a file may take such a name,
/// as its key would get their prefix cache and their right to stop the server.
const LISTED_PREFIX: &str = "key-";
const MAX_KEYS: usize = 1024;
/// No word is both a name and a key. So swapped columns, which would publish a secret as a tenant's
/// name and make a team's name its key, are always refused.
const MAX_NAME_BYTES: usize = 24;
const MIN_KEY_BYTES: usize = 32;
const MAX_FILE_BYTES: u64 = 1 << 20;
/// A full file while it is read, its tenants, and their lines in the pages of `/metrics`.
const FILE_MEMORY: u64 = 16 << 20;

/// The name of each key's tenant. Looking up a hash tells an observer nothing about a key.
pub(super) type Names = HashMap<blake3::Hash, String>;

/// The bearer tokens that open the guarded routes. With none, those are open to all.
#[derive(Clone, Default)]
pub struct ApiKeys {
    /// Their tenants are called `key-1`, `key-2` and so on.
    pub listed: Vec<String>,
    /// A file with a tenant's name and a key on each line.
    pub file: Option<PathBuf>,
    /// All tenants use one prefix cache.
    pub share_prefix_cache: bool,
}

/// Keys that have been read and checked. That needs no engine, so a bad file can be reported before
/// weights are read.
#[derive(Default)]
pub struct Keys {
    pub(super) names: Names,
    pub(super) file: Option<(KeyFile, FileWatch)>,
    pub(super) share_prefix_cache: bool,
}

pub(super) struct KeyFile {
    path: PathBuf,
    /// The keys from flags, which hold whatever the file says.
    listed: Names,
}

/// What is wrong with a file of keys. It never quotes the file.
#[derive(Debug, thiserror::Error)]
#[error("--api-key-file {}: {problem}", path.display())]
pub struct KeyFileError {
    path: PathBuf,
    problem: String,
}

impl ApiKeys {
    /// Whether requests must show a key.
    pub fn are_required(&self) -> bool {
        !self.listed.is_empty() || self.file.is_some()
    }

    /// The most memory that they and their tenants can take.
    pub fn planned_bytes(&self) -> u64 {
        if self.file.is_some() { FILE_MEMORY } else { 0 }
    }

    /// Reads the file, if there is one.
    pub fn open(&self) -> Result<Keys, KeyFileError> {
        let name = |(key, number): (&String, usize)| {
            (hash(key.as_bytes()), format!("{LISTED_PREFIX}{number}"))
        };
        let listed: Names = self.listed.iter().zip(1..).map(name).collect();
        let share_prefix_cache = self.share_prefix_cache;
        let Some(path) = &self.file else {
            return Ok(Keys { names: listed, file: None, share_prefix_cache });
        };
        let (file, watch) =
            (KeyFile { path: path.clone(), listed }, FileWatch::new(vec![path.clone()]));
        let names = file.read()?;
        if names.is_empty() {
            return Err(file.blame("it has no keys; write `NAME KEY` on each line".into()));
        }
        Ok(Keys { names, file: Some((file, watch)), share_prefix_cache })
    }
}

impl KeyFile {
    /// Its keys, together with the listed ones.
    fn read(&self) -> Result<Names, KeyFileError> {
        let text = read_text(&self.path).map_err(|problem| self.blame(problem))?;
        parse(&text, &self.listed).map_err(|problem| self.blame(problem))
    }

    /// The same, once the server runs. A shell empties a file before its program has written a byte,
    /// so only a file with something in it, such as a comment, revokes keys.
    pub fn read_again(&self) -> Result<Names, KeyFileError> {
        match read_text(&self.path) {
            Ok(text) if text.is_empty() => {
                Err("it is empty; leave a comment to revoke all keys".into())
            }
            text => text.and_then(|text| parse(&text, &self.listed)),
        }
        .map_err(|problem| self.blame(problem))
    }

    fn blame(&self, problem: String) -> KeyFileError {
        KeyFileError { path: self.path.clone(), problem }
    }
}

pub(super) fn hash(key: &[u8]) -> blake3::Hash {
    blake3::hash(key.trim_ascii())
}

/// Whether `name` is that of a key from a flag or a variable.
pub(super) fn is_listed(name: &str) -> bool {
    name.strip_prefix(LISTED_PREFIX).is_some_and(|number| number.parse::<usize>().is_ok())
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| format!("cannot read it: {error}"))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(text)
}

/// The `listed` keys, and those of `text`.
fn parse(text: &str, listed: &Names) -> Result<Names, String> {
    let is_name = |name: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        name.len() <= MAX_NAME_BYTES && name.bytes().all(is_plain)
    };
    let mut names = listed.clone();
    // Editors on Windows put a byte order mark before the first line.
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let (name, key) = match words.take(3).collect::<Vec<_>>()[..] {
            [] => continue,
            [name, _] if is_listed(name) => {
                return Err(format!(
                    "line {number}: names such as {LISTED_PREFIX}1 are kept for the keys of --api-key"
                ));
            }
            [_, key] if key.len() < MIN_KEY_BYTES => {
                return Err(format!(
                    "line {number}: a key has at least {MIN_KEY_BYTES} characters, and follows its name"
                ));
            }
            [name, key] if is_name(name) => (name, key),
            [_, _] => {
                return Err(format!(
                    "line {number}: a name is up to {MAX_NAME_BYTES} ASCII letters, digits, dots, \
                     dashes and underscores"
                ));
            }
            _ => return Err(format!("line {number} must be a name and a key, as in `NAME KEY`")),
        };
        if names.insert(hash(key.as_bytes()), name.into()).is_some() {
            return Err(format!("line {number} has the same key as a flag or an earlier line"));
        }
        if names.len() > listed.len() + MAX_KEYS {
            return Err(format!("it has more than {MAX_KEYS} keys"));
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_have_several_keys() {
        let names = parse(
            "\u{feff}# teams\r\nann old-0123456789abcdefghijklmnopqrstab\r\n\n  ann\tnew#0123456789abcdefghijklmnopqrstab  # since May\n\
             bob bob-0123456789abcdefghijklmnopqrstab",
            &Names::new(),
        )
        .unwrap();
        let name = |key: &str| {
            names[&hash(format!("{key}0123456789abcdefghijklmnopqrstab").as_bytes())].as_str()
        };
        assert_eq!((names.len(), ["old-", "new#", "bob-"].map(name)), (3, ["ann", "ann", "bob"]));
    }

    #[test]
    fn a_file_can_take_neither_the_name_nor_the_key_of_a_flag() {
        let [a, b] = ["a", "b"].map(|letter| letter.repeat(MIN_KEY_BYTES));
        let listed =
            ApiKeys { listed: vec![a.clone()], ..ApiKeys::default() }.open().unwrap().names;
        for line in [format!("key-1 {b}"), format!("key-2 {b}"), format!("ann {a}")] {
            assert!(parse(&line, &listed).unwrap_err().starts_with("line 1"), "{line}");
        }
        let names = parse(&format!("key-makers {b}"), &listed).unwrap();
        assert_eq!([a, b].map(|key| is_listed(&names[&hash(key.as_bytes())])), [true, false]);
    }

    #[test]
    fn a_bad_line_is_named_by_its_number_and_not_quoted() {
        for line in [
            "KEY1",
            "ann KEY1 more",
            "an/n KEY1",
            "bob KEY0",
            "bob #KEY1",
            "KEY1 bob",
            "bob secret",
            "secret-4b7a9c35d1f8a platform-engineering",
            "KEY1 platform-engineering-of-the-whole-company",
        ] {
            let text =
                format!("ann KEY0\n{line}").replace("KEY", "secret-0123456789abcdefghijklmnopqrst");
            let problem = parse(&text, &Names::new()).unwrap_err();
            assert!(problem.starts_with("line 2") && !problem.contains("secret"), "{problem}");
        }
    }
}
