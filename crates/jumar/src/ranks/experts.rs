//! Writes down the experts' counts and their map, in the files that MindIE and vLLM-Ascend write.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use jumar_config::Splits;
use jumar_graph::{ExpertLayout, ExpertLoad, Phase};
use jumar_ranks::{Event, Observer};
use serde_json::json;

/// MindIE adds the running totals to its files after so many steps of a phase.
const STEPS_PER_DUMP: u64 = 8;

/// What writes the files that `splits` asks for. A failure is logged once, and fails no request.
pub fn observer(splits: &Splits) -> Option<Observer> {
    let (folder, record) = (splits.counts_folder.clone(), splits.map_record.clone());
    let (has_warned, begun) = (AtomicBool::new(false), Mutex::new([false; 2]));
    let is_wanted = folder.is_some() || record.is_some();
    let observe = move |load: &ExpertLoad, event: Event| {
        let (path, written) = match (event, &folder, &record) {
            (Event::Counted(phase), Some(folder), _)
                if load.steps[phase as usize].is_multiple_of(STEPS_PER_DUMP) =>
            {
                let mut begun = begun.lock().unwrap_or_else(PoisonError::into_inner);
                let appends = std::mem::replace(&mut begun[phase as usize], true);
                (folder, dump(folder, load, phase, appends))
            }
            (Event::Rebalanced, _, Some(record)) => (record, write_map(record, load)),
            _ => return,
        };
        if let Err(error) = written
            && !has_warned.swap(true, Relaxed)
        {
            tracing::warn!("cannot write the experts' load to {}: {error}", path.display());
        }
    };
    is_wanted.then(|| Arc::new(observe) as Observer)
}

/// A file for each rank gets a row for each layer, with a column for each of the rank's slots. The
/// totals of an earlier run are replaced, since they would make the series fall.
fn dump(folder: &Path, load: &ExpertLoad, phase: Phase, appends: bool) -> io::Result<()> {
    let name = if phase == Phase::Prefill { "prefill" } else { "decode" };
    fs::create_dir_all(folder.join(name))?;
    for rank in 0..load.layers[0].layout.groups() {
        let mut text = String::new();
        for layer in &load.layers {
            let counts = layer.slots[phase as usize][layer.layout.span(rank)].iter();
            text += &(Vec::from_iter(counts.map(u64::to_string)).join(",") + "\n");
        }
        let path = folder.join(name).join(format!("{name}_{rank}.csv"));
        let file = if appends {
            OpenOptions::new().append(true).create(true).open(path)
        } else {
            File::create(path)
        };
        file?.write_all(text.as_bytes())?;
    }
    Ok(())
}

/// The file is replaced whole, so that a server that starts meanwhile never reads half of it.
fn write_map(path: &Path, load: &ExpertLoad) -> io::Result<()> {
    let layer = |(number, layout): (usize, &ExpertLayout)| {
        let device = |group| json!({"device_id": group, "device_expert": layout.held(group)});
        let devices = Vec::from_iter((0..layout.groups()).map(device));
        json!({"layer_id": number, "device_count": devices.len(), "device_list": devices})
    };
    let layers = Vec::from_iter(load.layers.iter().map(|it| &it.layout).enumerate().map(layer));
    let map = json!({"moe_layer_count": layers.len(), "layer_list": layers});
    let partial = PathBuf::from(format!("{}.partial", path.display()));
    fs::write(&partial, map.to_string() + "\n")?;
    fs::rename(partial, path)
}
