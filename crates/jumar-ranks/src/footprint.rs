//! The memory of all the ranks, from that of each.

use jumar_graph::{ByPool, DeviceFootprint, Footprint, Graph};

use crate::link::link_bytes;

/// What being one of `ranks` adds to a backend's memory: its link, and the largest command
/// as it is sent and as it is decoded.
pub fn overhead(graphs: &[Graph], ranks: usize) -> u64 {
    link_bytes(ranks) + step_bytes(graphs)
}

/// Two copies of the largest command.
pub fn step_bytes(graphs: &[Graph]) -> u64 {
    let inputs = |graph: &Graph| {
        let words = graph.inputs().map(|(_, node)| {
            let rows = node.shape.rows;
            graph.extents()[rows.dim.index()].slice * rows.times * node.shape.width
        });
        // Each sequence comes with its positions, and two tables of blocks of sixteen tokens or more.
        let tables =
            graph.bounds().map_or(0, |bounds| bounds.sequences * (bounds.context / 8 + 64));
        // A layer of an adapter is a command too, of which the rank's backend makes three copies.
        let layer = graph.adapters().map_or(0, |slots| 5 * slots.largest_layer());
        2 * 4 * (words.sum::<usize>() + tables) as u64 + layer as u64
    };
    graphs.iter().map(inputs).max().unwrap_or(0)
}

/// Gives a rank its lines in the plan: one for each device, and one for host memory if it has no
/// device or has a `limit` of its own.
pub fn name(own: &mut Footprint, rank: usize, whereabouts: &str, limit: Option<u64>) {
    for device in &mut own.devices {
        device.name = format!("rank {rank} ({})", device.name);
    }
    if own.devices.is_empty() || limit.is_some() {
        own.devices.push(DeviceFootprint {
            name: format!("rank {rank} ({whereabouts})"),
            weights: own.weights,
            working: own.scratch + own.activations.iter().sum::<u64>(),
            cache_bytes: own.cache_bytes,
            swap_bytes: if limit.is_some() { own.swap_bytes } else { ByPool::default() },
            limit,
        });
    }
}

/// Adds a rank that runs in this process.
pub fn add_thread(all: &mut Footprint, rank: Footprint) {
    all.weights += rank.weights;
    all.scratch += rank.scratch;
    all.activations.iter_mut().zip(&rank.activations).for_each(|(all, own)| *all += own);
    all.cache_bytes = all.cache_bytes + rank.cache_bytes;
    all.swap_bytes = all.swap_bytes + rank.swap_bytes;
    add_process(all, rank);
}

/// Adds a rank whose memory is not this process's.
pub fn add_process(all: &mut Footprint, rank: Footprint) {
    let (ours, theirs) = (all.block_multiple.max(1), rank.block_multiple.max(1));
    all.block_multiple = (1..theirs)
        .map(|times| times * ours)
        .find(|both| both.is_multiple_of(theirs))
        .unwrap_or(ours * theirs);
    all.devices.extend(rank.devices);
    all.warm_up |= rank.warm_up;
    for note in rank.notes {
        if !all.notes.contains(&note) {
            all.notes.push(note);
        }
    }
}
