//! The flags that extend the prefix cache to host memory and to disk.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use jumar_engine::{Bytes, Folder};
use jumar_server::Given;

use super::FlagGroup;
use super::values::gibibytes;
use crate::Config;

/// The default of `--kv-offloading-dir-size`.
pub const FOLDER_BYTES: u64 = 16 << 30;

#[derive(Args)]
#[command(next_help_heading = "KV blocks beyond the device")]
pub struct OffloadingFlags {
    /// GiB of host memory that extend the prefix cache, for all ranks and replicas
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    kv_offloading_size: Option<Bytes>,
    /// vLLM's choice of a store; ours serves for both
    #[arg(long, value_enum, value_name = "NAME", hide = true)]
    kv_offloading_backend: Option<Offloader>,
    /// A folder that extends the prefix cache, and keeps it across restarts
    #[arg(long, value_name = "DIR")]
    kv_offloading_dir: Option<PathBuf>,
    /// GiB that the blocks in that folder may take [default: 16]
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    kv_offloading_dir_size: Option<Bytes>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Offloader {
    Native,
    Lmcache,
}

impl FlagGroup for OffloadingFlags {
    fn apply(&self, config: &mut Config) {
        let store = &mut config.engine.store;
        if let Some(Bytes(bytes)) = self.kv_offloading_size {
            store.memory = Some(bytes).filter(|&bytes| bytes > 0);
        }
        if let Some(path) = &self.kv_offloading_dir {
            let path = Given::new(path.clone(), "--kv-offloading-dir");
            store.folder = Some(Folder { path, bytes: FOLDER_BYTES });
        }
        match (&mut store.folder, self.kv_offloading_dir_size) {
            (Some(folder), Some(Bytes(bytes))) => folder.bytes = bytes,
            (None, Some(_)) => {
                config.notes.ignored.push("--kv-offloading-dir-size without a folder".into())
            }
            (_, None) => {}
        }
        if self.kv_offloading_backend == Some(Offloader::Lmcache) {
            config.notes.ignored.push("--kv-offloading-backend lmcache".into());
        }
    }
}
