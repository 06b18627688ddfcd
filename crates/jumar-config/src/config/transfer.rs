//! Whether, and where, a server exchanges KV blocks with others.

use jumar_engine::{AllowedPeer, LinkSettings, Role};
use jumar_server::Given;

use super::Config;

/// What the operator has said about prefill and decode on different servers.
#[derive(Clone, Debug, Default)]
pub struct KvTransfer {
    /// Whether the link is opened. The rest means nothing without it.
    pub is_on: bool,
    /// The address to listen on, if not that for inference.
    pub host: Option<Given<String>>,
    /// The port, if not any that is free.
    pub port: Option<Given<u16>>,
    /// Which half of its requests the server does, if that is fixed.
    pub role: Option<Role>,
    /// The hosts that it may dial, if not this one alone.
    pub peers: Option<Vec<AllowedPeer>>,
    /// Whether blocks may cross a network in clear.
    pub allow_unencrypted: bool,
}

impl Config {
    /// The link for KV blocks, with every default filled in.
    pub(super) fn kv_link(&self) -> Option<LinkSettings> {
        let KvTransfer { is_on, host, port, role, peers, allow_unencrypted } =
            self.kv_transfer.clone();
        is_on.then(|| LinkSettings {
            host: host.unwrap_or_else(|| self.listen.host.clone()),
            port: port.unwrap_or_else(|| Given::new(0, "--kv-transfer-config.kv_port")),
            role,
            peers: peers.unwrap_or_else(AllowedPeer::loopback),
            tls: self.links.kv_tls.clone(),
            allow_unencrypted,
        })
    }
}
