//! The flags of `jumar serve` and `jumar plan`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::level_filters::LevelFilter;

use super::http::{HttpFlags, SecurityFlags};
use super::{CommandLine, EngineFlags, FlagGroup, set_if_given};
use crate::{Config, Environment, mindie};

/// All that it takes to plan or start a server.
#[derive(Args)]
pub struct ServeFlags {
    /// MindIE's config.json, in place of MODEL; flags override it
    #[arg(long, value_name = "FILE", alias = "config-file")]
    config: Option<PathBuf>,
    /// vLLM's older way to give MODEL
    #[arg(long = "model", value_name = "MODEL", hide = true, conflicts_with = "model")]
    model_flag: Option<String>,
    /// Makes the same requests, in the same order, sample alike after a restart
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The least that is logged [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = level(), ignore_case = true)]
    log_level: Option<LevelFilter>,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    security: SecurityFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

fn level() -> impl TypedValueParser<Value = LevelFilter> {
    let names = ["debug", "info", "warn", "warning", "error", "critical"];
    PossibleValuesParser::new(names).try_map(|name| match name.to_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        name => name.parse(),
    })
}

impl ServeFlags {
    /// MindIE's file or the defaults, overridden by the environment and then by these flags.
    pub fn config(mut self, line: &CommandLine, environment: &Environment) -> Result<Config> {
        let model = &mut self.engine.source.model;
        *model = model.take().or(self.model_flag);
        let base = match (self.config, model) {
            (Some(file), _) => mindie::read(&file, environment)?,
            (None, Some(_)) => Config::default(),
            (None, None) => {
                let file = mindie::usual_file(environment);
                mindie::read(&file.context("give a MODEL, or --config FILE")?, environment)?
            }
        };
        let mut config = self.engine.apply_to(base, line, environment)?;
        self.http.apply(&mut config);
        self.security.check(&config)?;
        self.security.apply(&mut config);
        set_if_given(&mut config.server.api_key, &self.security.api_key(environment)?);
        if let (Some(address), None) = (config.listen.exposed_management(), &config.server.api_key)
        {
            let warning = format!(
                "/stopService is off, since anyone who can reach {address} could call it; \
                 to use it, set --api-key"
            );
            config.notes.warnings.push(warning);
        }
        config.requests.seed = self.seed;
        config.log.level = self.log_level.unwrap_or(config.log.level);
        if config.server.model_names.is_empty() {
            config.server.model_names.push(config.source.model.clone());
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};
    use jumar_graph::Setting;

    use super::*;
    use crate::Origin;

    const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/mindie-config.json");

    fn config(flags: &[&str], variables: &[(&str, &str)]) -> Result<Config> {
        let command = ServeFlags::augment_args(Command::new("serve"));
        let flags =
            ServeFlags::from_arg_matches(&command.no_binary_name(true).get_matches_from(flags))?;
        flags.config(&CommandLine::default(), &variables.iter().copied().collect())
    }

    #[test]
    fn the_flag_of_each_setting_exists_and_takes_over_from_the_file() {
        let file = config(&["--config", EXAMPLE], &[]).unwrap().origins;
        for setting in Setting::ALL {
            let flag = match setting {
                Setting::EnableExpertParallel => setting.flag().to_owned(),
                _ => format!("{}=1", setting.flag()),
            };
            let origins = config(&["--config", EXAMPLE, &flag], &[]).unwrap().origins;
            for other in Setting::ALL {
                let expected = if other == setting { &Origin::Flag } else { file.of(other) };
                assert_eq!(origins.of(other), expected, "{other:?} with {flag}");
            }
            assert!(file.key(setting).is_some() || setting == Setting::GpuMemoryUtilization);
        }
    }

    #[test]
    fn the_api_key_comes_from_the_flag_or_else_our_variable_or_else_vllms() {
        let key = |flags, variables| config(flags, variables).map(|config| config.server.api_key);
        let both = [("JUMAR_API_KEY", "ours"), ("VLLM_API_KEY", "theirs")];
        assert_eq!(key(&["M", "--api-key", "flag"], &both).unwrap().unwrap(), "flag");
        assert_eq!(key(&["M"], &both).unwrap().unwrap(), "ours");
        assert_eq!(key(&["M"], &both[1..]).unwrap().unwrap(), "theirs");
        assert!(key(&["M"], &[("JUMAR_API_KEY", "")]).is_err());
    }
}
