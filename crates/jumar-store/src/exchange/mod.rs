//! Blocks between servers. The one that has read a prompt offers its blocks in a *room*, and the one
//! that will write the answer dials it and claims them. A router tells both the room, but never sees
//! a block.
//!
//! | Caller | Listener |
//! | --- | --- |
//! | The room, and a digest of its own format | [`Answer::Wait`] every second, and then another answer |
//! | | After [`Answer::Ready`], the keys that it has |
//! | The number of a key, any number of times | The block, or an empty frame if it is gone |
//!
//! The caller hangs up when it has what it lacked, and that ends the offer.

mod allowed;
mod claim;
mod desk;
mod serve;
#[cfg(test)]
mod tests;
mod wire;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use jumar_link::{Link, SettingError};
use rustix::process::{Resource, getrlimit};

pub use self::allowed::AllowedPeer;
pub use self::claim::Claim;
use self::desk::Desk;
pub use self::desk::{DESK_BYTES, Offer, Room, Ticket};
use self::serve::Server;
#[cfg(doc)]
use self::wire::Answer;
use crate::budget::Budget;
use crate::{Format, LinkSettings, Sizes, Store};

/// A connection's frame, its records of TLS and its thread's stack.
pub const CONNECTION_BYTES: u64 = 160 << 10;
/// The lists of keys of all the connections in one direction. Each counts twice, for its copy.
pub const LIST_BYTES: u64 = 16 << 20;
/// The calls in each direction may take one in so many of the process's open files.
const FILES_FOR_EACH_CALL: usize = 8;
const IN_CLEAR: &str = "KV blocks would cross the network in clear, where they reveal their prompts \
    and can be forged; give --link-certfile and --link-ca-certs, or --allow-unencrypted-kv";

pub struct Exchange {
    link: Link,
    peers: Vec<AllowedPeer>,
    sizes: Sizes,
    timeout: Duration,
    /// One for each claim that is open.
    calls: Budget,
    lists: Budget,
    desk: Arc<Desk>,
    address: OnceLock<SocketAddr>,
}

impl Exchange {
    pub fn new(
        settings: &LinkSettings,
        sizes: Sizes,
        timeout: Duration,
    ) -> Result<Self, SettingError> {
        let remote = settings.peers.iter().find(|peer| !peer.is_loopback());
        if let Some(peer) = remote.filter(|_| settings.tls.is_none() && !settings.allow_unencrypted)
        {
            return Err(SettingError::new("--kv-peers", peer, IN_CLEAR));
        }
        let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
        let connections = sizes.connections.min(files / FILES_FOR_EACH_CALL);
        if connections < sizes.connections {
            tracing::warn!(
                "with {files} open files (ulimit -n), {connections} KV transfers run at once"
            );
        }
        let sizes = Sizes { connections, ..sizes };
        Ok(Self {
            lists: Budget::new(LIST_BYTES),
            link: Link::new(settings.tls.as_ref())?,
            peers: settings.peers.clone(),
            sizes,
            timeout,
            calls: Budget::new(sizes.connections as u64),
            desk: Arc::default(),
            address: OnceLock::new(),
        })
    }

    /// Serves the blocks of `store` for as long as that lasts.
    pub fn listen(&self, settings: &LinkSettings, store: Weak<Store>) -> Result<(), SettingError> {
        let LinkSettings { host, port, allow_unencrypted, .. } = settings;
        let of_host =
            |problem: &dyn std::fmt::Display| SettingError::new(&host.by, &host.value, problem);
        let name = host.value.trim_matches(['[', ']']);
        let mut found = (name, port.value).to_socket_addrs().map_err(|error| of_host(&error))?;
        let address = found.next().ok_or_else(|| of_host(&"it has no address"))?;
        if !(address.ip().is_loopback() || self.link.is_encrypted() || *allow_unencrypted) {
            return Err(of_host(&IN_CLEAR));
        }
        let of_port = |error| SettingError::new(&port.by, port.value, error);
        let listener = self.link.listen(address).map_err(of_port)?;
        let (address, how) =
            (listener.address(), if self.link.is_encrypted() { "under TLS" } else { "in clear" });
        let server = Server::new(store, Arc::clone(&self.desk), self.sizes, self.timeout);
        server.start(listener).map_err(of_port)?;
        tracing::info!("offering KV blocks at {address}, {how}");
        self.address.get_or_init(|| address);
        Ok(())
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.address.get().copied()
    }

    pub fn most_sockets(&self) -> usize {
        self.sizes.connections * (1 + usize::from(self.address().is_some()))
    }

    pub fn is_in_demand(&self) -> bool {
        self.desk.is_in_demand()
    }

    pub fn offer(&self, room: Room, format: Format) -> Option<Offer> {
        self.address().map(|_| self.desk.open(room, format))
    }
}
