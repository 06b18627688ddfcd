//! How a configuration becomes the engine's settings on one host.

use anyhow::Result;
use jumar_engine::{Bytes, OtherModels, Resources};
use jumar_frontend::{RequestSettings, Settings};
use jumar_server::Collector;

use super::Config;

/// What the caller has found out about the machine that the engine will run on.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// This process's share of the memory that the machine or its cgroup has, if that is known.
    pub memory: Option<Bytes>,
    /// Whether the model runs anywhere but on the CPU.
    pub accelerated: bool,
    /// The most tokens of prompts that it reads in a step without stalling the streams.
    pub prompt_tokens_beside_streams: Option<usize>,
}

impl Config {
    /// The engine's settings on `host`.
    pub fn engine_settings(&self, host: Host) -> Result<Settings> {
        let resources = Resources {
            memory_limit: self.memory.limit(host.memory)?,
            cache_size: self.memory.cache_size(host.accelerated),
            replicas: self.parallel.replicas,
            groups: self.parallel.splits.data,
            prompt_tokens_beside_streams: host.prompt_tokens_beside_streams,
            other_models: OtherModels::default(),
        };
        let body_room = Bytes(self.server.max_body_bytes.unwrap_or(0));
        let traces = self.server.traces.as_ref().map_or(0, |_| Collector::PLANNED_BYTES);
        let server_room =
            Bytes(self.requests.server_room.0 + traces + self.api_keys.planned_bytes());
        let requests = RequestSettings { body_room, server_room, ..self.requests.clone() };
        let mut engine = self.engine.clone();
        engine.store.link = self.kv_link();
        Ok(Settings { engine, resources, requests })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_are_the_engines_own_within_nine_tenths_of_the_host() {
        let memory = Some(Bytes(1000));
        let host = Host { memory, accelerated: false, prompt_tokens_beside_streams: None };
        let resolved = Config::default().engine_settings(host).unwrap();
        assert_eq!(format!("{resolved:?}"), format!("{:?}", Settings::new(Bytes(900))));
    }
}
