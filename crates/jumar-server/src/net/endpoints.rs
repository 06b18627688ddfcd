//! Where the operator asks the server to listen.

use super::{Cors, Given, Tls};

/// One address to listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an IP address.
    pub host: Given<String>,
    /// 0 lets the system choose.
    pub port: Given<u16>,
    /// Without it, plain HTTP.
    pub tls: Option<Tls>,
}

/// The address of each [`Plane`]. Equal addresses share one listener, which has the TLS of the
/// first of them; the files of the others are never opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoints {
    /// For generation and the page.
    pub inference: Endpoint,
    /// For health, status and control.
    pub management: Endpoint,
    /// For `/metrics`.
    pub metrics: Endpoint,
    /// MindIE's `maxLinkNum`: each listener serves this many connections, and twice as many wait.
    /// Without it, as many are served as the memory plan allows, and none wait.
    pub max_links: Option<usize>,
    /// Which web pages may call the inference listener. Without it, only its own.
    pub cors: Option<Cors>,
    /// `--allowed-hosts`: the names by which clients reach the server through a proxy, or `*`.
    pub allowed_hosts: Vec<String>,
}

impl Endpoints {
    /// Everything on one listener.
    pub fn single(endpoint: Endpoint) -> Self {
        let (management, metrics) = (endpoint.clone(), endpoint.clone());
        let (max_links, cors, allowed_hosts) = Default::default();
        Self { inference: endpoint, management, metrics, max_links, cors, allowed_hosts }
    }
}

/// A group of routes that can have a listener to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    /// Generation.
    Inference,
    /// Health, status and control.
    Management,
    /// Prometheus.
    Metrics,
}
