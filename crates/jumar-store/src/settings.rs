//! What the operator decides about the store, and what the plan gives it.

use std::path::PathBuf;
use std::time::Duration;

use jumar_link::{Given, Tls};

use crate::AllowedPeer;
use crate::exchange::{CONNECTION_BYTES, DESK_BYTES, LIST_BYTES};

/// The tiers. With none of them, there is no store.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The bytes of host memory. Without it, the plan gives some only to a server that makes offers.
    pub memory: Option<u64>,
    /// The tier on disk.
    pub folder: Option<Folder>,
    /// The link to other servers.
    pub link: Option<LinkSettings>,
    /// A disk or a peer that is silent for this long has failed.
    pub timeout: Duration,
}

/// Where blocks are kept on disk.
#[derive(Clone, Debug)]
pub struct Folder {
    /// It is made if it is missing.
    pub path: Given<PathBuf>,
    /// The most that its files may take.
    pub bytes: u64,
}

/// How blocks go between servers.
#[derive(Clone, Debug)]
pub struct LinkSettings {
    /// The address or the name to listen on.
    pub host: Given<String>,
    /// The port, or 0 for any.
    pub port: Given<u16>,
    /// Which half of its requests the server does, if that is fixed.
    pub role: Option<Role>,
    /// The only hosts and ports that it dials.
    pub peers: Vec<AllowedPeer>,
    /// Without it, blocks go in clear.
    pub tls: Option<Tls>,
    /// Whether blocks may go to or come from other hosts in clear.
    pub allow_unencrypted: bool,
}

/// A half of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Reading the prompt, and offering its blocks.
    Prefill,
    /// Taking them, and writing the answer. A server that does only this does not listen.
    Decode,
}

/// The limits on a store's memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    /// The tier in host memory.
    pub memory: u64,
    /// The largest block.
    pub block: u64,
    /// Blocks on their way to a device from each tier, and as much again on their way to peers.
    pub reading: u64,
    /// Blocks on their way from a device, and as much again on their way to the disk.
    pub writing: u64,
    /// How many peers may call at once, and how many it may be calling.
    pub connections: usize,
}

impl Settings {
    /// Whether there is a store at all.
    pub fn is_on(&self) -> bool {
        self.extends_prefix_cache() || self.link.is_some()
    }

    /// Whether the blocks of every request are kept, and not only those that are offered to a peer.
    pub fn extends_prefix_cache(&self) -> bool {
        self.memory.is_some() || self.folder.is_some()
    }

    /// Whether it offers blocks to peers.
    pub fn listens(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.role != Some(Role::Decode))
    }

    /// The most memory that a store of these `sizes` takes besides its tier.
    pub fn working_bytes(&self, sizes: &Sizes) -> u64 {
        let Sizes { reading, writing, .. } = *sizes;
        let disk =
            self.folder.as_ref().map(|it| reading + writing + crate::disk::working_bytes(it.bytes));
        let calls = reading + sizes.connections as u64 * CONNECTION_BYTES + LIST_BYTES;
        u64::from(sizes.memory > 0) * reading
            + u64::from(self.extends_prefix_cache() || self.listens()) * writing
            + disk.unwrap_or(0)
            + u64::from(self.link.is_some()) * calls
            + u64::from(self.listens()) * (calls + DESK_BYTES)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self { memory: None, folder: None, link: None, timeout: Duration::from_secs(10) }
    }
}
