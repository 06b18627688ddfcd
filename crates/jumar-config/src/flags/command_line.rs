//! Turns a command line as vLLM takes it into one that clap takes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Command;
use serde_json::Value;

use super::vllm::{self, Fate, SHORT_FORMS, Takes};
use super::yaml::{self, YamlConfig};

/// A command line, sorted into what clap is to see and what it is not.
#[derive(Default)]
pub struct CommandLine {
    /// What clap is to parse.
    pub arguments: Vec<OsString>,
    /// The flags that only vLLM has. The last mention of each counts.
    vllm_only: BTreeMap<String, Verdict>,
    /// vLLM's file, if `--config` names one. Its arguments are among the others already.
    pub(super) yaml: Option<YamlConfig>,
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

impl CommandLine {
    /// Sorts `arguments`, which are meant for one of the subcommands of `cli`.
    pub fn new(arguments: impl IntoIterator<Item = OsString>, cli: &Command) -> Self {
        let (mut line, mut objects) = (Self::default(), BTreeMap::<String, Value>::new());
        let mut arguments: Vec<_> = arguments.into_iter().collect();
        let fates = fates(cli, arguments.get(1));
        match insert_yaml(&mut arguments, cli, &fates) {
            Ok(yaml) => line.yaml = yaml,
            Err(error) => {
                line.vllm_only.insert("--config".into(), Verdict::Refused(error.to_string()));
            }
        }
        let mut arguments = arguments.into_iter().peekable();
        while let Some(argument) = arguments.next_if(|argument| argument != "--") {
            let Some(mut flag) = argument.to_str().and_then(Flag::of) else {
                line.arguments.push(argument);
                continue;
            };
            let fate = match flag.resolve(&fates) {
                Ok(fate) => fate,
                Err(problem) => {
                    line.vllm_only.insert(format!("--{}", flag.name), Verdict::Refused(problem));
                    continue;
                }
            };
            let name = format!("--{}", flag.name);
            let is_value = |next: &OsString| !next.as_encoded_bytes().starts_with(b"--");
            let mut take_value = || {
                let next = || Some(arguments.next_if(is_value)?.to_string_lossy().into_owned());
                flag.value.clone().or_else(next).unwrap_or_default()
            };
            let verdict = match fate {
                Fate::Ours | Fate::Synonym(_) => {
                    // Objects go last, where one would override a later mention of the whole flag.
                    if flag.keys.is_empty() {
                        objects.remove(&name);
                    }
                    match (&flag.keys[..], &flag.value) {
                        ([], None) => line.arguments.push(name.clone().into()),
                        ([], Some(value)) => line.arguments.push(format!("{name}={value}").into()),
                        (keys, _) => {
                            insert(objects.entry(name.clone()).or_default(), keys, take_value())
                        }
                    }
                    continue;
                }
                Fate::Negation => {
                    line.arguments.retain(|earlier| *earlier != *name.replacen("no-", "", 1));
                    continue;
                }
                Fate::Ignored(Takes::Nothing) => Verdict::Ignored,
                Fate::Ignored(takes) => {
                    take_value();
                    let is_item = |next: &OsString| !next.as_encoded_bytes().starts_with(b"-");
                    while takes == Takes::List && arguments.next_if(is_item).is_some() {}
                    Verdict::Ignored
                }
                Fate::Refused(why) => Verdict::Refused(format!("{name} is not supported: {why}")),
                Fate::Restricted(allowed, why) => match (take_value(), allowed.join(" or ")) {
                    (value, _) if allowed.contains(&&*value) => Verdict::Ignored,
                    (value, only) => Verdict::Refused(format!(
                        "{name} {value} is not supported, only {only}: {why}"
                    )),
                },
            };
            line.vllm_only.insert(name, verdict);
        }
        let objects = objects.iter().map(|(name, object)| format!("{name}={object}").into());
        line.arguments.extend(objects.chain(arguments));
        line
    }

    /// Fails with every flag that is refused.
    pub fn check(&self) -> Result<()> {
        let refusals = self.vllm_only.values().filter_map(|verdict| match verdict {
            Verdict::Ignored => None,
            Verdict::Refused(message) => Some(message.as_str()),
        });
        let refusals: Vec<_> = refusals.collect();
        ensure!(refusals.is_empty(), refusals.join("\n       "));
        Ok(())
    }

    /// The flags that have no effect.
    pub fn ignored(&self) -> impl Iterator<Item = String> {
        let ignored =
            self.vllm_only.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Ignored));
        ignored.map(|(name, _)| name.clone())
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

    /// Replaces an abbreviation or a synonym by the flag that it stands for, and gives its fate.
    /// An unknown flag is left to clap, which suggests another.
    fn resolve(&mut self, fates: &BTreeMap<String, Fate>) -> Result<Fate, String> {
        let fitting = fates.range(self.name.clone()..);
        let fitting: Vec<_> =
            fitting.take_while(|(name, _)| name.starts_with(&self.name)).collect();
        let (name, &fate) = match fitting[..] {
            [] => return Ok(Fate::Ours),
            [only] => only,
            [exact, ..] if *exact.0 == self.name => exact,
            _ => {
                let names = fitting.iter().take(8).map(|(name, _)| format!("--{name}"));
                let (count, names) = (fitting.len(), names.collect::<Vec<_>>().join(", "));
                return Err(format!("--{} fits {count} flags, such as {names}", self.name));
            }
        };
        self.name.clone_from(name);
        if let Fate::Synonym(meaning) = fate
            && let Some(meant) = Self::of(meaning)
        {
            *self = Self { value: meant.value.or(self.value.take()), ..meant };
        }
        Ok(fate)
    }
}

/// If `--config` names a file of vLLM's, puts its flags before the others, which then override them.
fn insert_yaml(
    arguments: &mut Vec<OsString>,
    cli: &Command,
    fates: &BTreeMap<String, Fate>,
) -> Result<Option<YamlConfig>> {
    let command = arguments.get(1).and_then(|name| cli.find_subcommand(name));
    let command = command.filter(|it| it.get_arguments().any(|flag| flag.get_id() == "config"));
    let named = |(index, argument): (usize, &OsString)| {
        let flag = Flag::of(argument.to_str()?)
            .filter(|it| matches!(&*it.name, "config" | "config-file"))?;
        flag.value.map(PathBuf::from).or_else(|| Some(arguments.get(index + 1)?.into()))
    };
    let (Some(command), Some(path)) = (command, arguments.iter().enumerate().rev().find_map(named))
    else {
        return Ok(None);
    };
    let yaml = yaml::read(&path, command, |name| fates.contains_key(name))?;
    if let Some(YamlConfig { arguments: own, .. }) = &yaml {
        // The flag is repeated after them, so that a list that ends the file cannot take MODEL.
        arguments.splice(2..2, own.iter().map(Into::into).chain(["--config".into(), path.into()]));
    }
    Ok(yaml)
}

/// The fate of each flag of vLLM's, of `serve` and of the `chosen` command, by its name without the
/// dashes. Those of other commands would make abbreviations ambiguous.
fn fates(cli: &Command, chosen: Option<&OsString>) -> BTreeMap<String, Fate> {
    let mut fates = vllm::fates();
    fates.extend(["help", "version"].map(|name| (name.into(), Fate::Ours)));
    let commands =
        [cli.find_subcommand("serve"), chosen.and_then(|name| cli.find_subcommand(name))];
    for flag in commands.into_iter().flatten().flat_map(Command::get_arguments) {
        for name in flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()) {
            fates.insert(name.into(), Fate::Ours);
            if !flag.get_action().takes_values() && !name.starts_with("no-") {
                fates.entry(format!("no-{name}")).or_insert(Fate::Negation);
            }
        }
    }
    fates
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

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::ServeFlags;

    fn cli() -> Command {
        Command::new("jumar").subcommand(ServeFlags::augment_args(Command::new("serve")))
    }

    fn sorted(line: &str) -> CommandLine {
        CommandLine::new(line.split(' ').map(Into::into), &cli())
    }

    fn passed_on(line: &str) -> String {
        sorted(line).arguments.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn every_flag_of_vllm_serve_works_or_is_ignored_whole_or_is_refused_by_name() {
        let cli = cli();
        let serve = cli.find_subcommand("serve").unwrap();
        for row in include_str!("../../../../fixtures/vllm/serve-flags.txt").lines() {
            let (takes, names) = row.split_once(' ').unwrap();
            let long = names.split(' ').next().unwrap();
            let negative = (takes == "switch").then(|| long.replacen("--", "--no-", 1));
            for name in names.split(' ').chain(negative.as_deref()).filter(|name| *name != "-q") {
                let values = match takes {
                    "switch" => "",
                    "value" => " a",
                    _ => " a b",
                };
                // A switch must not take the model for its value.
                let model = if takes == "switch" { " MODEL" } else { "" };
                let line = sorted(&format!("{name}{values}{model}"));
                let mut passed_on =
                    line.arguments.iter().filter_map(|word| Flag::of(word.to_str()?));
                match (line.check(), passed_on.next()) {
                    (Err(error), _) => assert!(error.to_string().starts_with(long), "{error}"),
                    (Ok(()), Some(flag)) => {
                        let mut ours = serve.get_arguments().filter_map(|flag| flag.get_long());
                        assert!(ours.any(|ours| ours == flag.name), "{name} has no fate");
                    }
                    (Ok(()), None) => {
                        assert_eq!(line.arguments.join("".as_ref()), model.trim(), "{name}")
                    }
                }
            }
        }
    }

    #[test]
    fn an_abbreviation_that_fits_one_flag_is_that_flag() {
        assert_eq!(passed_on("--served-model qwen"), "--served-model-name qwen");
        assert_eq!(passed_on("--max_model=9 --trust-remote M"), "--max-model-len=9 M");
        assert_eq!(passed_on("--limit-mm.image 1"), r#"--limit-mm-per-prompt={"image":1}"#);
        assert_eq!(passed_on("--model M --wombat"), "--model M --wombat");
        let error = sorted("--max-num 4").check().unwrap_err().to_string();
        assert!(error.contains("--max-num-seqs") && error.contains("--max-num-batched-tokens"));
    }

    /// What `jumar serve --config FILE MODEL` becomes, if the file holds `text`.
    fn with_file(text: &str) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let path = file.path().to_str().unwrap();
        let line = sorted(&format!("jumar serve --config={path} MODEL"));
        line.check()?;
        Ok(line.arguments[2..].join(" ".as_ref()).to_str().unwrap().replace(path, "FILE"))
    }

    #[test]
    fn the_keys_of_a_yaml_file_become_flags_ahead_of_the_others() {
        let text = "# A comment\n---\nmodel: other\nmax_model_len: -1\ntrust-remote-code: yes\n\
                    enable-prefix-caching: false\nenforce-eager: false\nrevision:\n\
                    allowed-origins: ['*']\nhf-overrides: {a: {b: true}}\n\
                    served-model-name:\n  - a\n  - 7\n";
        let expected = r#"--max-model-len=-1 --no-enable-prefix-caching --allowed-origins=["*"] \
            --hf-overrides={"a":{"b":true}} --served-model-name a 7 --config FILE --config=FILE MODEL"#;
        assert_eq!(with_file(text).unwrap(), expected.replace("\\\n            ", ""));
    }

    #[test]
    fn a_file_is_vllms_or_mindies_by_its_content() {
        assert!(with_file(r#"{"port": 1}"#).unwrap().starts_with("--port=1"));
        let model = r#"{"model_type": "qwen3", "dtype": "auto"}"#;
        for text in [r#"{"ServerConfig": {"port": 1}}"#, "// note\n{}", "{", "", model] {
            assert_eq!(with_file(text).unwrap(), "--config=FILE MODEL", "{text}");
        }
    }

    #[test]
    fn a_fault_in_a_yaml_file_is_named_and_its_keys_are_not_quoted() {
        for (line, word) in [
            ("wombat: 1", "wombat"),
            ("grpc: true", "--grpc"),
            ("config: more.yaml", "another file"),
            ("port: [1", "line"),
            ("api-key-file:", "api-key-file is empty"),
            ("ssl_certfile: []", "ssl_certfile is empty"),
            ("quantization: no", "quantization takes a value"),
        ] {
            let error = with_file(&format!("api-key: secret\n{line}")).unwrap_err().to_string();
            assert!(error.contains(word) && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn a_whole_value_overrides_the_dotted_keys_before_it() {
        assert_eq!(
            passed_on("--limit-mm-per-prompt.image 8 --limit-mm-per-prompt {}"),
            "--limit-mm-per-prompt {}"
        );
    }

    #[test]
    fn synonyms_and_negations_become_our_flags() {
        assert_eq!(
            passed_on("--shutdown-timeout 5 -ep"),
            "--drain-timeout 5 --enable-expert-parallel"
        );
        assert_eq!(
            passed_on("--spec-method ngram --spec-tokens=3"),
            r#"--speculative-config={"method":"ngram","num_speculative_tokens":3}"#
        );
        assert!(passed_on("--language-model-only M").ends_with(r#"{"image": 0, "video": 0} M"#));
        assert_eq!(passed_on("--allow-credentials M --no-allow-credentials"), "M");
    }
}
