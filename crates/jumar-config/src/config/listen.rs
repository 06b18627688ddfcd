//! Where the server listens.

use std::net::IpAddr;

use jumar_server::{Cors, Endpoint, Endpoints, Given, Tls};

/// The addresses and ports. One that is `None` is the same as the inference listener's.
#[derive(Clone)]
pub struct Listen {
    /// The address for inference.
    pub host: Given<String>,
    /// The address for both management and metrics.
    pub management_host: Option<Given<String>>,
    /// The port for inference.
    pub port: Given<u16>,
    /// The port for health, status and `/stopService`.
    pub management_port: Option<Given<u16>>,
    /// The port for `/metrics`.
    pub metrics_port: Option<Given<u16>>,
    /// The certificates for inference, management and metrics.
    pub tls: Option<[Tls; 3]>,
    /// The most connections at once, as MindIE's `maxLinkNum` sets it.
    pub max_links: Option<usize>,
    /// The pages of other origins that may call.
    pub cors: Option<Cors>,
    /// The names under which a proxy passes requests on.
    pub allowed_hosts: Vec<String>,
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            host: Given::new("127.0.0.1".into(), "--host"),
            management_host: None,
            port: Given::new(8000, "--port"),
            management_port: None,
            metrics_port: None,
            tls: None,
            max_links: None,
            cors: None,
            allowed_hosts: Vec::new(),
        }
    }
}

impl Listen {
    /// The address of a management listener that other machines can reach with no certificate.
    pub(crate) fn exposed_management(&self) -> Option<String> {
        let Endpoints { inference, management, .. } = self.endpoints();
        let (host, port) = (management.host.value, management.port.value);
        let apart = (&host, port) != (&inference.host.value, inference.port.value);
        let local = host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
        let checked = management.tls.and_then(|tls| tls.clients).is_some_and(|all| all.required);
        (apart && !local && !checked).then(|| format!("{host}:{port}"))
    }

    /// The three listeners, with every address and port filled in.
    pub fn endpoints(&self) -> Endpoints {
        let [inference, management, metrics] =
            self.tls.clone().map(|each| each.map(Some)).unwrap_or_default();
        let aside = |port: &Option<Given<u16>>, tls| Endpoint {
            host: self.management_host.as_ref().unwrap_or(&self.host).clone(),
            port: port.as_ref().unwrap_or(&self.port).clone(),
            tls,
        };
        Endpoints {
            inference: Endpoint {
                host: self.host.clone(),
                port: self.port.clone(),
                tls: inference,
            },
            management: aside(&self.management_port, management),
            metrics: aside(&self.metrics_port, metrics),
            max_links: self.max_links,
            cors: self.cors.clone(),
            allowed_hosts: self.allowed_hosts.clone(),
        }
    }
}
