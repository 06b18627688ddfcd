//! The keys of links between processes: `interNode` for ranks, and `interComm` for KV blocks.

use std::path::PathBuf;

use jumar_server::{Given, Tls};

use super::Installation;
use super::section::Section;
use super::server::locate;
use crate::Config;

/// The hosts of one model, from `BackendConfig`. Flags or a launcher can spread it over hosts too,
/// and a file that names TLS between nodes gets it then.
pub fn hosts(backend: &Section, installation: &Installation, config: &mut Config) {
    let (links, environment) = (&mut config.links, installation.environment);
    let tls = read(backend, installation, "interNode", "interNodeTlsPk");
    links.uses_rank_table = backend.switch("multiNodesInferEnabled") == Some(true);
    links.rank_tls = tls.filter(|_| links.uses_rank_table || backend.has("interNodeTLSEnabled"));
    let port = backend.number("multiNodesInferPort", 1024..=65535);
    links.master_port = port.or(links.uses_rank_table.then_some(1120));
    links.rank_table = environment.get("RANK_TABLE_FILE").map(PathBuf::from);
    let own = ["MIES_CONTAINER_IP", "HOST_IP"].map(|name| environment.get(name));
    links.own_addresses = own.into_iter().flatten().map(Into::into).collect();
}

/// TLS between prefill and decode servers, from `ServerConfig`.
pub fn inter_comm(server: &Section, installation: &Installation) -> Option<Tls> {
    read(server, installation, "interComm", "interCommPk")
}

/// The two families of keys differ only in what they call the private `key`.
fn read(section: &Section, installation: &Installation, family: &str, key: &str) -> Option<Tls> {
    let file = |key: &str, path| Given::new(locate(&installation.home, path), section.path(key));
    let named = |key: &str, usual| file(key, section.text(key).unwrap_or(usual));
    let listed = |kind, folder, usual| {
        let folder = section.text(&format!("{family}Tls{kind}Path")).unwrap_or(folder);
        let (key, folder) = (format!("{family}Tls{kind}Files"), locate(&installation.home, folder));
        let names: Vec<&str> = section.texts(&key).unwrap_or(usual);
        let names = names.into_iter().filter(|name| !name.is_empty());
        names.map(|name| Given::new(folder.join(name), section.path(&key))).collect()
    };
    let passphrase = format!("{key}Pwd");
    let tls = Tls {
        passphrase: section.text(&passphrase).map(|path| file(&passphrase, path)),
        ..Tls::mutual(
            named(&format!("{family}TlsCert"), "security/grpc/certs/server.pem"),
            named(key, "security/grpc/keys/server.key.pem"),
            listed("Ca", "security/grpc/ca/", vec!["ca.pem"]),
            listed("Crl", "security/grpc/certs/", Vec::new()),
        )
    };
    section.switch(&format!("{family}TLSEnabled")).unwrap_or(true).then_some(tls)
}
