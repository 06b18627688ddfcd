//! `ServerConfig`.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jumar_server::{Clients, Dialect, Given, Tls};

use super::Installation;
use super::section::{Section, is_false};
use crate::{Config, KvTransfer, Listen};

/// The folder that MindIE's clients put their pictures in.
const MEDIA_FOLDER: &str = "/data/multimodal_inputs";

pub fn read(server: &Section, installation: &Installation, config: &mut Config) {
    config.listen = listeners(server, installation);
    config.links.kv_tls = super::links::inter_comm(server, installation);
    config.kv_transfer = transfer(server, config.links.kv_tls.is_none());

    let seconds = |key, most| Duration::from_secs(server.number(key, 1..=most).unwrap_or(600));
    let ours = &mut config.server;
    ours.dialect = Dialect::Mindie;
    ours.full_text = server.switch("fullTextEnabled").unwrap_or(false);
    ours.token_timeout = Some(seconds("tokenTimeout", 3600));
    ours.e2e_timeout = Some(seconds("e2eTimeout", 65535));
    let body = server.number("maxRequestLength", 1..=100).unwrap_or(40u64) << 20;
    ours.max_body_bytes = Some(body);

    let access = &mut config.requests.media.access;
    access.local_path = Some(PathBuf::from(MEDIA_FOLDER)).filter(|folder| folder.is_dir());

    server.refuse("distDPServerEnabled", is_false, "only rank 0 can serve; set it to false");
    server.refuse("layerwiseDisaggregated", is_false, "layers cannot be split; set it to false");
    server.harmless(&[
        "openAiSupport",
        "maxJsonDepth",
        "HealthCheckConfig",
        "kmcKsfMaster",
        "kmcKsfStandby",
        "layerwiseDisaggregatedRoleType",
        "layerwiseDisaggregatedMasterIpAddress",
        "layerwiseDisaggregatedSlaveIpAddress",
        "layerwiseDisaggregatedDataPort",
        "layerwiseDisaggregatedCrtlPort",
    ]);
}

/// The file names no role: under `dmi`, each request says which half it is.
fn transfer(server: &Section, allow_unencrypted: bool) -> KvTransfer {
    let is_on = server.word("inferMode", &[("standard", false), ("dmi", true)]).unwrap_or(false);
    let port = server.number("interCommPort", 1024..=65535);
    if port.is_some() && !is_on {
        server.ignore("interCommPort");
    }
    let port = is_on.then(|| Given::new(port.unwrap_or(1121), server.path("interCommPort")));
    KvTransfer { is_on, port, allow_unencrypted, ..KvTransfer::default() }
}

fn listeners(server: &Section, installation: &Installation) -> Listen {
    let open_to_all = server.switch("allowAllZeroIpListening").unwrap_or(false);
    let address = |key, variable| {
        const ALLOWED: &str = "an IPv4 or IPv6 address";
        let parse = |text: &str| text.trim().trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let in_file = server.get(key, ALLOWED, |value| parse(value.as_str()?));
        let (ip, by) = match installation.variable(server, (variable, ALLOWED), parse) {
            Some(ip) => (ip, variable.to_owned()),
            None => (in_file?, server.path(key)),
        };
        if ip.to_canonical().is_unspecified() && !open_to_all {
            server.complain(format_args!(
                "{by} is \"{ip}\": that listens on every network; give one address, or set \
                 allowAllZeroIpListening to true"
            ));
        }
        Some(Given::new(ip.to_string(), by))
    };
    let port = |key, usual: Option<u16>| {
        Some(Given::new(server.number(key, 1024..=65535).or(usual)?, server.path(key)))
    };
    let loopback = Given::new("127.0.0.1".into(), server.path("ipAddress"));
    Listen {
        host: address("ipAddress", "MIES_CONTAINER_IP").unwrap_or(loopback),
        management_host: address("managementIpAddress", "MIES_CONTAINER_MANAGEMENT_IP"),
        port: port("port", Some(1025)).expect("it has a default"),
        management_port: port("managementPort", None),
        metrics_port: port("metricsPort", Some(1027)),
        max_links: Some(server.number("maxLinkNum", 1..=4096).unwrap_or(1000)),
        tls: certificates(server, installation),
        ..Listen::default()
    }
}

/// Those of the three listeners. What one leaves out comes from the one before it.
fn certificates(server: &Section, installation: &Installation) -> Option<[Tls; 3]> {
    let authorities = server.text("tlsCaPath").unwrap_or("security/ca/");
    let usual = |key, path| Given::new(installation.home.join(path), server.path(key));
    let clients = Clients {
        authorities: vec![Given::new(
            locate(&installation.home, authorities).join("ca.pem"),
            server.path("tlsCaFile"),
        )],
        revocations: Vec::new(),
        required: true,
    };
    let mut tls = Tls {
        certificate: usual("tlsCert", "security/certs/server.pem"),
        key: usual("tlsPk", "security/keys/server.key.pem"),
        passphrase: None,
        clients: Some(clients),
        only_1_3: true,
    };
    let families = [
        ("tls", "security/certs/"),
        ("managementTls", "security/management/certs/"),
        ("metricsTls", "security/metrics/certs/"),
    ];
    let all = families.map(|(family, revocations)| {
        let file = |suffix| {
            let key = format!("{family}{suffix}");
            Some(Given::new(locate(&installation.home, server.text(&key)?), server.path(&key)))
        };
        let files = |suffix, folder| {
            let (key, folder) = (format!("{family}{suffix}"), locate(&installation.home, folder));
            let names = server.texts(&key)?.into_iter().filter(|name| !name.is_empty());
            Some(names.map(|name| Given::new(folder.join(name), server.path(&key))).collect())
        };
        let revocations = server.text(&format!("{family}CrlPath")).unwrap_or(revocations);
        replace(&mut tls.certificate, file("Cert"));
        replace(&mut tls.key, file("Pk"));
        replace(&mut tls.passphrase, file("PkPwd").map(Some));
        if let Some(clients) = &mut tls.clients {
            // Lists that other authorities signed would have every client refused.
            if let Some(own) = files("CaFile", authorities) {
                (clients.authorities, clients.revocations) = (own, Vec::new());
            }
            replace(&mut clients.revocations, files("CrlFiles", revocations));
        }
        tls.clone()
    });
    // MindIE's default is on, but a file that names no certificate cannot mean that.
    server.switch("httpsEnabled").unwrap_or(server.has("tlsCert")).then_some(all)
}

fn replace<T>(old: &mut T, new: Option<T>) {
    if let Some(new) = new {
        *old = new;
    }
}

/// MindIE puts even an absolute path under its home. If nothing is there, it means what it says.
pub fn locate(home: &Path, path: &str) -> PathBuf {
    let inside = home.join(path.trim_start_matches('/'));
    if inside.exists() { inside } else { home.join(path) }
}
