//! Where the server listens.

use std::net::IpAddr;

use jumar_server::{Cors, Endpoint, Endpoints, Given, Tls};

/// What is `None` follows the inference listener.
#[derive(Clone)]
pub struct Listen {
    pub host: Given<String>,
    /// For both management and metrics.
    pub management_host: Option<Given<String>>,
    pub port: Given<u16>,
    pub management_port: Option<Given<u16>>,
    pub metrics_port: Option<Given<u16>>,
    /// For inference, management and metrics.
    pub tls: Option<[Tls; 3]>,
    pub max_links: Option<usize>,
    pub cors: Option<Cors>,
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
    pub fn exposed_management(&self) -> Option<String> {
        let Endpoints { inference, management, .. } = self.endpoints();
        let (host, port) = (management.host.value, management.port.value);
        let apart = (&host, port) != (&inference.host.value, inference.port.value);
        let local = host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
        let checked = management.tls.and_then(|tls| tls.clients).is_some_and(|all| all.required);
        (apart && !local && !checked).then(|| format!("{host}:{port}"))
    }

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
