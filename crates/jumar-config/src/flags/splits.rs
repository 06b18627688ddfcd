//! The flags that split one model in other ways than by tensor, and that balance its experts.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use jumar_graph::{Balancing, Setting};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::set_if_given;
use super::values::{count, json};
use crate::config::splits::{read_map, rebalancing};
use crate::{Config, Origin};

const MOST_REDUNDANT: usize = 1 << 16;

#[derive(Args)]
pub struct SplitFlags {
    /// Ranks of a tensor group that deal the positions of their KV cache among them [default: 1]
    #[arg(long, value_name = "N", value_parser = count(512))]
    decode_context_parallel_size: Option<usize>,
    /// Tensor groups that each take some of a step's tokens [default: 1]
    #[arg(long, value_name = "N", value_parser = count(64))]
    prefill_context_parallel_size: Option<usize>,
    /// Move experts between ranks while serving, to even out their load
    #[arg(long)]
    enable_eplb: bool,
    /// How they move: step_interval [3000], window_size [1000] and num_redundant_experts [0]
    #[arg(long, value_name = "JSON", value_parser = json::<Map<String, Value>>)]
    eplb_config: Option<Map<String, Value>>,
    /// vLLM-Ascend's settings, of which eplb_config is read: expert_map_path, dynamic_eplb and others
    #[arg(long, value_name = "JSON", value_parser = json::<Map<String, Value>>)]
    additional_config: Option<Map<String, Value>>,
}

/// The keys of a flag's object that have not been read yet.
struct Keys {
    name: String,
    members: Map<String, Value>,
}

impl SplitFlags {
    pub fn apply(&self, config: &mut Config) {
        let splits = &mut config.parallel.splits;
        set_if_given(&mut splits.sequence, &self.decode_context_parallel_size);
        set_if_given(&mut splits.context, &self.prefill_context_parallel_size);
        config.origins.set_flags(&[
            (Setting::DecodeContextParallelSize, self.decode_context_parallel_size.is_some()),
            (Setting::PrefillContextParallelSize, self.prefill_context_parallel_size.is_some()),
        ]);
    }

    /// Reads the two objects, and any map that they name.
    pub fn balance(&self, config: &mut Config) -> Result<()> {
        let mut eplb = Keys::of("--eplb-config", &self.eplb_config);
        if self.enable_eplb {
            let (interval, window) = (eplb.take("step_interval")?, eplb.take("window_size")?);
            let schedule = rebalancing(interval.unwrap_or(3000), window.unwrap_or(1000));
            let balancing = &mut config.parallel.splits.balancing;
            balancing.rebalancing = Some(schedule.context("--eplb-config")?);
            eplb.redundant(balancing)?;
            config.origins.set(Setting::EplbConfig, Origin::Flag);
        }
        let mut additional = Keys::of("--additional-config", &self.additional_config);
        let mut nested =
            Keys::of("--additional-config.eplb_config", &additional.take("eplb_config")?);
        // Earlier releases of vLLM-Ascend have these keys at the top.
        additional.ascend(config)?;
        nested.ascend(config)?;
        for Keys { name, members } in [eplb, additional, nested] {
            config.notes.ignored.extend(members.keys().map(|key| format!("{name}.{key}")));
        }
        Ok(())
    }
}

impl Keys {
    fn of(name: &str, members: &Option<Map<String, Value>>) -> Self {
        Self { name: name.into(), members: members.clone().unwrap_or_default() }
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.members.remove(key).unwrap_or_default();
        serde_json::from_value(value)
            .map_err(|error| anyhow::anyhow!("{}.{key}: {error}", self.name))
    }

    fn redundant(&mut self, balancing: &mut Balancing) -> Result<()> {
        set_if_given(&mut balancing.redundant, &self.take::<usize>("num_redundant_experts")?);
        let (name, most) = (&self.name, MOST_REDUNDANT);
        ensure!(
            balancing.redundant <= most,
            "{name}.num_redundant_experts: it must be at most {most}"
        );
        Ok(())
    }

    fn ascend(&mut self, config: &mut Config) -> Result<()> {
        let (name, splits) = (self.name.clone(), &mut config.parallel.splits);
        let (map, record) =
            (self.take::<PathBuf>("expert_map_path")?, self.take("expert_map_record_path")?);
        let is_dynamic = self.take("dynamic_eplb")? == Some(true) || record.is_some();
        if let Some(path) = &map {
            let map =
                read_map(path).map_err(|error| anyhow::anyhow!("{name}.expert_map_path: {error}"));
            splits.balancing.map = Some(map?);
        }
        if is_dynamic {
            let steps = self.take("expert_heat_collection_interval")?.unwrap_or(600);
            let schedule =
                rebalancing(steps, steps).map_err(|error| anyhow::anyhow!("{name}: {error}"));
            (splits.balancing.rebalancing, splits.map_record) = (Some(schedule?), record);
            self.redundant(&mut splits.balancing)?;
        }
        if is_dynamic || map.is_some() {
            config.origins.set(Setting::EplbConfig, Origin::Key(name));
        }
        Ok(())
    }
}
