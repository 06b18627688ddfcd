//! The flags of `jumar serve` and `jumar plan`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;

use super::http::{HttpFlags, SecurityFlags};
use super::lora::LoraFlags;
use super::observability::ObservabilityFlags;
use super::pooling::PoolingFlags;
use super::transfer::TransferFlags;
use super::{CommandLine, EngineFlags, FlagGroup};
use crate::{Config, Environment, mindie};

/// All that it takes to plan or start a server.
#[derive(Args)]
pub struct ServeFlags {
    /// MindIE's config.json or vLLM's YAML file; flags override it
    #[arg(long, value_name = "FILE", alias = "config-file")]
    config: Option<PathBuf>,
    /// vLLM's older way to give MODEL
    #[arg(long = "model", value_name = "MODEL", hide = true, conflicts_with = "model")]
    model_flag: Option<String>,
    /// Makes the same requests, in the same order, sample alike after a restart
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    security: SecurityFlags,
    #[command(flatten)]
    observability: ObservabilityFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    pooling: PoolingFlags,
    #[command(flatten)]
    lora: LoraFlags,
    #[command(flatten)]
    transfer: TransferFlags,
}

impl ServeFlags {
    /// MindIE's file or the defaults, overridden by the environment and then by these flags.
    pub fn config(mut self, line: &CommandLine, environment: &Environment) -> Result<Config> {
        let model = &mut self.engine.source.model;
        *model = model.take().or(self.model_flag);
        if model.is_none() {
            let has_file = self.config.is_some() || mindie::usual_file(environment).is_some();
            let in_yaml = || line.yaml.as_ref()?.model.clone();
            *model = self.security.take_model(has_file)?.or_else(in_yaml);
        }
        let mut base = match (self.config, model) {
            (Some(file), None) if line.yaml.is_some() => {
                bail!("{} names no model; add a `model` key, or give a MODEL", file.display())
            }
            (Some(file), _) if line.yaml.is_none() => mindie::read(&file, environment)?,
            (Some(_), _) | (None, Some(_)) => Config::default(),
            (None, None) => {
                let file = mindie::usual_file(environment);
                mindie::read(&file.context("give a MODEL, or --config FILE")?, environment)?
            }
        };
        // The flags for offloading override what a connector says of it.
        self.transfer.apply(&mut base);
        let mut config = self.engine.apply_to(base, line, environment)?;
        self.http.apply(&mut config);
        self.security.check(&config)?;
        self.security.apply(&mut config);
        self.security.apply_keys(&mut config, environment)?;
        self.observability.apply(&mut config, environment)?;
        if let Some(address) = config.listen.exposed_management()
            && !config.api_keys.are_required()
        {
            let warning = format!(
                "/stopService is off, since anyone who can reach {address} could call it; \
                 to use it, set --api-key"
            );
            config.notes.warnings.push(warning);
        }
        config.requests.seed = self.seed;
        if config.server.model_names.is_empty() {
            config.server.model_names.push(config.source.model.clone());
        }
        self.pooling.apply(&mut config)?;
        self.lora.apply(&mut config, environment)?;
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
                Setting::EplbConfig => "--enable-eplb".into(),
                Setting::SpeculativeConfig => format!(r#"{}={{"method": "none"}}"#, setting.flag()),
                _ => format!("{}=1", setting.flag()),
            };
            let origins = config(&["--config", EXAMPLE, &flag], &[]).unwrap().origins;
            for other in Setting::ALL {
                let expected = if other == setting { &Origin::Flag } else { file.of(other) };
                assert_eq!(origins.of(other), expected, "{other:?} with {flag}");
            }
            let may_lack_key =
                matches!(setting, Setting::GpuMemoryUtilization | Setting::EplbConfig);
            assert!(file.key(setting).is_some() || may_lack_key);
        }
    }

    #[test]
    fn the_flags_for_offloading_override_a_connectors_keys() {
        let extra = r#"{"cpu_bytes_to_use": 5, "shared_storage_path": "theirs"}"#;
        let connector = format!(r#"--kv-transfer-config={{"kv_connector_extra_config": {extra}}}"#);
        let sizes = ["--kv-offloading-size=1", "--kv-offloading-dir-size=2"];
        let store = config(&["model", &connector, sizes[0], sizes[1]], &[]).unwrap().engine.store;
        let folder = store.folder.unwrap();
        assert_eq!((store.memory, folder.bytes), (Some(1 << 30), 2 << 30));
        assert_eq!(folder.path.value.to_str(), Some("theirs"));
        let ignored = config(&["model", sizes[1]], &[]).unwrap().notes.ignored;
        assert_eq!(ignored, ["--kv-offloading-dir-size without a folder"]);
    }

    #[test]
    fn a_certificate_from_a_flag_keeps_the_files_revocation_lists() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let keys =
            r#""BackendConfig": {"interNodeTLSEnabled": true, "interNodeTlsCrlFiles": ["x"],"#;
        let text = std::fs::read_to_string(EXAMPLE).unwrap().replace(r#""BackendConfig": {"#, keys);
        std::fs::write(&file, text).unwrap();
        let path = file.path().to_str().unwrap();
        let flags = ["--config", path, "--link-certfile=a", "--link-ca-certs=b"];
        let tls = config(&flags, &[]).unwrap().links.rank_tls.unwrap();
        assert_eq!(
            (&*tls.certificate.by, tls.clients.unwrap().revocations.len()),
            ("--link-certfile", 1)
        );
    }

    #[test]
    fn the_api_key_comes_from_the_flag_or_else_our_variable_or_else_vllms() {
        let keys = |flags, variables| config(flags, variables).map(|config| config.api_keys.listed);
        let both = [("JUMAR_API_KEY", "ours"), ("VLLM_API_KEY", "theirs")];
        assert_eq!(keys(&["M", "--api-key", "flag", "more"], &both).unwrap(), ["flag", "more"]);
        assert_eq!(keys(&["M"], &both).unwrap(), ["ours"]);
        assert_eq!(keys(&["M"], &both[1..]).unwrap(), ["theirs"]);
        assert!(keys(&["M"], &[("JUMAR_API_KEY", "")]).is_err());
    }

    #[test]
    fn a_model_after_the_keys_is_not_one_of_them() {
        let (file, folder) = (&["--config", EXAMPLE][..], env!("CARGO_MANIFEST_DIR"));
        for (file, model) in [(&[][..], "team/model"), (&[], folder), (file, folder)] {
            let config = config(&[file, &["--api-key", "a", model]].concat(), &[]).unwrap();
            assert_eq!((&*config.source.model, config.api_keys.listed), (model, vec!["a".into()]));
        }
        assert_eq!(config(&["M", "--api-key", "a", "b/c"], &[]).unwrap().api_keys.listed.len(), 2);
    }

    #[test]
    fn a_key_with_a_slash_never_replaces_the_model_of_a_file() {
        let with_key = |key| config(&["--config", EXAMPLE, "--api-key", "a", key], &[]);
        assert_eq!(with_key("c2Vj/cmV0+Lw==").unwrap().api_keys.listed.len(), 2);
        let error = with_key("c2Vj/cmV0").err().unwrap().to_string();
        assert!(error.contains("a key or a model") && !error.contains("c2Vj"), "{error}");
    }
}
