//! The splits of one model beyond that by tensor, and the balancing of its experts.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use jumar_graph::{Balancing, Error, Mesh, Rebalancing, Setting};
use serde::Deserialize;

/// The most ranks that deal one cache among them. More would leave each too little of a block.
const MOST_INTERLEAVED: usize = 32;

/// How the ranks of one model are arranged. Those that are left over split it by tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Splits {
    /// See [`Mesh::data`].
    pub data: usize,
    /// See [`Mesh::context`].
    pub context: usize,
    /// See [`Mesh::sequence`].
    pub sequence: usize,
    /// The ranks that each take a slice of an expert, if experts are dealt to ranks at all.
    pub expert_slices: usize,
    /// Whether rows are to be [exchanged](Mesh::exchanges), even if nothing else calls for that.
    pub exchanges: bool,
    /// Where experts are put.
    pub balancing: Balancing,
    /// The folder for MindIE's files of counts.
    pub counts_folder: Option<PathBuf>,
    /// The file that gets the map after each rebalancing.
    pub map_record: Option<PathBuf>,
    /// The entries of MindIE's `models` that have asked for an exchange or for balancing.
    pub families: Vec<String>,
}

impl Default for Splits {
    fn default() -> Self {
        Self {
            data: 1,
            context: 1,
            sequence: 1,
            expert_slices: 1,
            exchanges: false,
            balancing: Balancing::default(),
            counts_folder: None,
            map_record: None,
            families: Vec::new(),
        }
    }
}

impl Splits {
    /// The tensor groups.
    pub fn groups(&self) -> usize {
        self.data * self.context
    }

    /// Whether anything asks for experts to be counted, mapped or moved.
    pub fn balances(&self) -> bool {
        self.balancing != Balancing::default() || self.counts_folder.is_some()
    }

    /// The mesh of so many `ranks`, which each have whole experts or slices if `expert_parallel`.
    pub fn mesh(&self, ranks: usize, expert_parallel: bool) -> Result<Mesh, Error> {
        let &Self { data, context, sequence, expert_slices, .. } = self;
        let (groups, tensor) = (self.groups(), ranks / self.groups());
        let check = |is_sound: bool, setting: Setting, problem: String| {
            if is_sound { Ok(()) } else { Err(Error::of_setting(setting, problem)) }
        };
        let rows =
            if data > 1 { Setting::DataParallelSize } else { Setting::PrefillContextParallelSize };
        check(
            data == 1 || context == 1,
            Setting::PrefillContextParallelSize,
            "groups divide either the sequences or the rows of each, so it excludes data parallelism \
             within one model"
                .into(),
        )?;
        check(
            tensor * groups == ranks,
            rows,
            format!("{ranks} ranks do not make {groups} equal groups"),
        )?;
        check(
            sequence.is_power_of_two()
                && sequence <= MOST_INTERLEAVED
                && tensor.is_multiple_of(sequence),
            Setting::DecodeContextParallelSize,
            format!(
                "it must be a power of two up to {MOST_INTERLEAVED} that divides the {tensor} ranks of a \
                 tensor group"
            ),
        )?;
        check(
            !expert_parallel || ranks.is_multiple_of(expert_slices),
            Setting::EnableExpertParallel,
            format!("{ranks} ranks do not make equal groups of {expert_slices}"),
        )?;
        let expert_groups = if expert_parallel { ranks / expert_slices } else { 1 };
        let is_asked = self.exchanges || self.balances();
        let exchanges = expert_parallel && ranks > 1 && (groups > 1 || is_asked);
        Ok(Mesh { data, context, tensor, sequence, expert_groups, exchanges })
    }
}

/// A rebalancing after each `interval` of steps, which goes by the last `window` of them.
pub(crate) fn rebalancing(interval: usize, window: usize) -> Result<Rebalancing> {
    let allowed = 1..=1 << 30;
    ensure!(
        allowed.contains(&interval) && allowed.contains(&window),
        "steps must be from 1 to 2^30"
    );
    Ok(Rebalancing { interval, window })
}

#[derive(Deserialize)]
struct MapFile {
    moe_layer_count: usize,
    layer_list: Vec<MapLayer>,
}

#[derive(Deserialize)]
struct MapLayer {
    device_count: usize,
    device_list: Vec<MapDevice>,
}

#[derive(Deserialize)]
struct MapDevice {
    device_expert: Vec<usize>,
}

/// The lists of the map that MindIE and vLLM-Ascend read. Like them, it goes by their order.
pub(crate) fn read_map(path: &Path) -> Result<Vec<Vec<Vec<usize>>>> {
    let read = || {
        let MapFile { moe_layer_count, layer_list } =
            serde_json::from_value(crate::mindie::load(path)?.into())?;
        let listed = layer_list.len();
        ensure!(
            listed == moe_layer_count,
            "moe_layer_count is {moe_layer_count}, but it lists {listed}"
        );
        let lists = |(layer, MapLayer { device_count, device_list }): (usize, MapLayer)| {
            let listed = device_list.len();
            ensure!(
                listed == device_count,
                "layer {layer} lists {listed} of {device_count} devices"
            );
            Ok(device_list.into_iter().map(|device| device.device_expert).collect())
        };
        layer_list.into_iter().enumerate().map(lists).collect::<Result<_>>()
    };
    read().map_err(|error| anyhow!("{}: {error}", path.display()))
}
