//! The flags for prefill and decode on different servers: vLLM's, SGLang's, and some of our own.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use jumar_engine::{AllowedPeer, Folder, Role};
use jumar_server::Given;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::store::FOLDER_BYTES;
use super::values::seconds;
use super::{FlagGroup, set_if_given};
use crate::Config;

const FLAG: &str = "--kv-transfer-config";
/// SGLang's, which its router dials unless it is given another.
const BOOTSTRAP_PORT: u16 = 8998;

#[derive(Args)]
#[command(next_help_heading = "Prefill and decode apart")]
pub struct TransferFlags {
    /// Exchange KV blocks with other servers, as in '{"kv_role": "kv_both", "kv_port": 14579}'; any kv_connector means our own link
    #[arg(long, value_name = "JSON", value_parser = TransferConfig::parse)]
    kv_transfer_config: Option<TransferConfig>,
    /// The same, for a router with --pd-disaggregation, whose requests do not say which half they are
    #[arg(long, value_enum, value_name = "ROLE")]
    disaggregation_mode: Option<Mode>,
    /// The port at which a prefill server offers blocks [default: 8998 under --disaggregation-mode]
    #[arg(long, value_name = "PORT")]
    disaggregation_bootstrap_port: Option<u16>,
    /// The prefill servers that may be dialled: addresses, networks or names, each with :PORT or :FIRST-LAST if known, between commas [default: loopback]
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    kv_peers: Option<Vec<AllowedPeer>>,
    /// When a silent peer or disk counts as failed, and the prompt is read here [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = patience)]
    kv_transfer_timeout: Option<Duration>,
    /// Exchange blocks with other hosts without TLS
    #[arg(long)]
    allow_unencrypted_kv: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Prefill,
    Decode,
}

/// What vLLM's object says that has a meaning here.
#[derive(Clone, Default)]
struct TransferConfig {
    /// Whether it has any connector but vLLM's for offloading, which talks to no other server.
    links: bool,
    role: Option<Role>,
    ip: Option<String>,
    port: Option<u16>,
    /// The settings of its connectors that offload.
    memory: Option<u64>,
    folder: Option<PathBuf>,
    ignored: Vec<String>,
}

fn patience(text: &str) -> Result<Duration> {
    let time = seconds(text)?;
    ensure!(!time.is_zero() && time.as_secs() <= 3600, "it must be above 0, and at most an hour");
    Ok(time)
}

impl FlagGroup for TransferFlags {
    fn apply(&self, config: &mut Config) {
        self.kv_transfer_config.iter().for_each(|given| given.apply(config));
        let (transfer, by) = (&mut config.kv_transfer, "--disaggregation-bootstrap-port");
        if let Some(mode) = self.disaggregation_mode {
            transfer.is_on = true;
            transfer.role = Some(match mode {
                Mode::Prefill => Role::Prefill,
                Mode::Decode => Role::Decode,
            });
            transfer.port.get_or_insert(Given::new(BOOTSTRAP_PORT, by));
        }
        set_if_given(
            &mut transfer.port,
            &self.disaggregation_bootstrap_port.map(|it| Given::new(it, by)),
        );
        set_if_given(&mut transfer.peers, &self.kv_peers);
        set_if_given(&mut config.engine.store.timeout, &self.kv_transfer_timeout);
        transfer.allow_unencrypted |= self.allow_unencrypted_kv;
        let idle = [
            (by, self.disaggregation_bootstrap_port.is_some()),
            ("--kv-peers", self.kv_peers.is_some()),
        ];
        let idle = idle.into_iter().filter(|&(_, is_given)| is_given && !transfer.is_on);
        config.notes.ignored.extend(idle.map(|(flag, _)| format!("{flag} without {FLAG}")));
    }
}

impl TransferConfig {
    fn parse(text: &str) -> Result<Self> {
        let mut all = Self::default();
        all.read(serde_json::from_str(text)?)?;
        Ok(all)
    }

    /// Takes in one connector. A `MultiConnector` lists others, and the outermost value of a key holds.
    fn read(&mut self, mut keys: Map<String, Value>) -> Result<()> {
        let role = match take::<String>(&mut keys, "kv_role")?.as_deref() {
            None | Some("kv_both") => None,
            Some("kv_producer") => Some(Role::Prefill),
            Some("kv_consumer") => Some(Role::Decode),
            Some(other) => bail!("kv_role: {other:?} is not kv_producer, kv_consumer or kv_both"),
        };
        let mut extra: Map<_, _> =
            take(&mut keys, "kv_connector_extra_config")?.unwrap_or_default();
        let memory = number::<f64>(&mut extra, "cpu_bytes_to_use")?;
        ensure!(
            memory.is_none_or(|it| (0.0..=1e15).contains(&it)),
            "cpu_bytes_to_use: it is out of range"
        );
        self.role = self.role.or(role);
        self.ip = self.ip.take().or(take(&mut keys, "kv_ip")?);
        self.port = self.port.or(number(&mut keys, "kv_port")?);
        self.memory = self.memory.or(memory.map(|bytes| bytes as u64).filter(|&bytes| bytes > 0));
        self.folder = self.folder.take().or(take(&mut extra, "shared_storage_path")?);
        let inner: Vec<Map<String, Value>> = take(&mut extra, "connectors")?.unwrap_or_default();
        let connector = take::<String>(&mut keys, "kv_connector")?;
        self.links |= inner.is_empty() && connector.as_deref() != Some("OffloadingConnector");
        self.ignored.extend(keys.keys().chain(extra.keys()).map(|key| format!("{FLAG}.{key}")));
        inner.into_iter().try_for_each(|keys| self.read(keys))
    }

    fn apply(&self, config: &mut Config) {
        let (transfer, store) = (&mut config.kv_transfer, &mut config.engine.store);
        let by = |key| format!("{FLAG}.{key}");
        (transfer.is_on, transfer.role) = (transfer.is_on || self.links, self.role);
        set_if_given(&mut transfer.host, &self.ip.clone().map(|ip| Given::new(ip, by("kv_ip"))));
        set_if_given(&mut transfer.port, &self.port.map(|port| Given::new(port, by("kv_port"))));
        let path = self.folder.clone().map(|path| Given::new(path, by("shared_storage_path")));
        store.memory = store.memory.or(self.memory);
        store.folder =
            store.folder.take().or(path.map(|path| Folder { path, bytes: FOLDER_BYTES }));
        config.notes.ignored.extend(self.ignored.iter().cloned());
    }
}

fn take<T: DeserializeOwned>(keys: &mut Map<String, Value>, key: &str) -> Result<Option<T>> {
    serde_json::from_value(keys.remove(key).unwrap_or_default())
        .or_else(|error| bail!("{key}: {error}"))
}

/// vLLM takes a number in quotes too, and vLLM-Ascend's examples have them.
fn number<T: DeserializeOwned>(keys: &mut Map<String, Value>, key: &str) -> Result<Option<T>> {
    if let Some(Value::String(text)) = keys.get(key) {
        let number = serde_json::from_str(text)
            .ok()
            .with_context(|| format!("{key}: it is not a number"))?;
        keys.insert(key.into(), number);
    }
    take(keys, key)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(given: &Value) -> Config {
        let mut config = Config::default();
        TransferConfig::parse(&given.to_string()).unwrap().apply(&mut config);
        config
    }

    #[test]
    fn connectors_open_the_link_unless_they_only_offload() {
        let extra = json!({"cpu_bytes_to_use": 1e9, "block_size": 64});
        let offloading =
            json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra});
        let config = applied(&offloading);
        assert!(!config.kv_transfer.is_on && config.engine.store.memory == Some(1_000_000_000));
        assert_eq!(config.notes.ignored, ["--kv-transfer-config.block_size"]);

        let mooncake = json!({"kv_connector": "MooncakeConnectorV1", "kv_port": "20001"});
        let both = json!({"connectors": [mooncake, offloading]});
        let Config { kv_transfer, engine, .. } = applied(
            &json!({"kv_connector": "MultiConnector", "kv_role": "kv_producer", "kv_connector_extra_config": both}),
        );
        assert!(kv_transfer.is_on && engine.store.memory.is_some());
        assert_eq!(
            (kv_transfer.role, kv_transfer.port.unwrap().value),
            (Some(Role::Prefill), 20001)
        );
        for wrong in
            [r#"{"kv_role": "both"}"#, r#"{"kv_port": 70000}"#, r#"{"kv_port": "x"}"#, "[]"]
        {
            assert!(TransferConfig::parse(wrong).is_err(), "{wrong}");
        }
    }
}
