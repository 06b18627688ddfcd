//! TLS, from MindIE's file and from vLLM's flags.

use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustls::version::{TLS12, TLS13};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::pki::{Authority, Client};
use crate::support::{COMPLETIONS, ConfigFile, Server, eventually, fixture, jumar, with};
use crate::{completion, llama};

/// A MindIE home with a CA and a server certificate.
struct Home {
    folder: TempDir,
    authority: Authority,
}

impl Home {
    fn new() -> Self {
        let home = Self { folder: TempDir::new().unwrap(), authority: Authority::new("ours") };
        let server = home.authority.issue(1);
        home.write("ca/ca.pem", home.authority.pem());
        home.write("server.pem", server.certificate.pem());
        home.write("plain.key", server.key.serialize_pem());
        home.write("locked.key", server.encrypted_key("open sesame"));
        home.write("pass.txt", "open sesame\r\n");
        home
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Starts `jumar serve`, with `edits` made to the file's `ServerConfig`.
    fn serve<T>(&self, edits: Value, start: impl FnOnce(Command) -> T) -> T {
        let server = json!({
            "httpsEnabled": true,
            "tlsCaPath": "ca/",
            "tlsCaFile": ["ca.pem"],
            "tlsCert": "server.pem",
            "tlsPk": "locked.key",
            "tlsPkPwd": "pass.txt",
            "tlsCrlPath": "crl/",
        });
        let file = ConfigFile::new(fixture("llama"), json!({"server": with(&server, edits)}));
        let mut command = file.command(&["--management-port", "0"]);
        command.env("MIES_INSTALL_PATH", self.folder.path());
        start(command)
    }

    fn client(&self) -> Client<'_> {
        Client { trusts: &self.authority, shows: None, version: &TLS13 }
    }
}

#[test]
fn only_a_good_client_certificate_is_served() {
    let (home, partner) = (Home::new(), Authority::new("partner"));
    let (ours, unlisted) = (&home.authority, Authority::new("unlisted"));
    let revoked = ours.issue(3);
    home.write("ca/partner.pem", partner.pem());
    home.write("ca/unlisted.pem", unlisted.pem());
    home.write("crl/ours.pem", ours.revoke(&[&revoked]));
    home.write("crl/partner.pem", partner.revoke(&[]));
    let edits = json!({
        "tlsCaFile": ["ca.pem", "partner.pem", "unlisted.pem"],
        "tlsCrlFiles": ["partner.pem", "ours.pem"],
    });
    let server = home.serve(edits, Server::spawn);
    let address = &server.address;

    home.client().is_refused(address, "CertificateRequired");
    server.await_log("the client sent no certificate");
    for (identity, alert, logged) in [
        (Authority::new("foreign").issue(2), "UnknownCA", "is not from a listed CA"),
        (Authority::new("ours").issue(2), "DecryptError", "is not from a listed CA"),
        (ours.issue_until(2, 2020), "CertificateExpired", "has expired"),
        (revoked, "CertificateRevoked", "is revoked"),
        (unlisted.issue(2), "UnknownCA", "has no revocation list here"),
    ] {
        Client { shows: Some(&identity), ..home.client() }.is_refused(address, alert);
        server.await_log(logged);
    }

    // The partner's has the serial number that our own CA revoked.
    for identity in [ours.issue(2), partner.issue(3)] {
        let client = Client { shows: Some(&identity), ..home.client() };
        let body = completion(json!({"stream": true})).to_string();
        let reply = client.call(address, COMPLETIONS, &body).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("data: [DONE]"), "{reply}");
        Client { version: &TLS12, ..client }.is_refused(address, "ProtocolVersion");
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs a second loopback address")]
fn management_has_certificates_of_its_own() {
    let (home, managers) = (Home::new(), Authority::new("managers"));
    let own = managers.issue(1);
    home.write("ca/managers.pem", managers.pem());
    home.write("management.pem", own.certificate.pem());
    home.write("management.key", own.key.serialize_pem());
    let edits = json!({
        "managementIpAddress": "127.0.0.2",
        "managementTlsCaFile": ["managers.pem"],
        "managementTlsCert": "management.pem",
        "managementTlsPk": "management.key",
        "managementTlsPkPwd": "not needed for a plain key",
    });
    let server = home.serve(edits, Server::spawn);
    let management = eventually("the management listener", || {
        let log = server.log();
        Some(log.split_once("metrics on https://")?.1.split_once('\n')?.0.to_owned())
    });

    let (user, manager) = (home.authority.issue(2), managers.issue(2));
    let to_management = Client { trusts: &managers, ..home.client() };
    Client { shows: Some(&manager), ..to_management }.is_served(&management, "/metrics");
    Client { shows: Some(&user), ..to_management }.is_refused(&management, "UnknownCA");
    Client { shows: Some(&user), ..home.client() }.is_served(&server.address, "/v1/models");
    Client { shows: Some(&manager), ..home.client() }.is_refused(&server.address, "UnknownCA");
}

#[test]
fn a_bad_file_stops_the_start_and_is_named_with_its_key() {
    let home = Home::new();
    home.write("expired.pem", home.authority.issue_until(2, 2020).certificate.pem());
    home.write("other.key", home.authority.issue(2).key.serialize_pem());
    home.write("crl/wrong.pem", home.authority.pem());
    home.write("crl/old.pem", home.authority.revoke(&[]));
    home.write("crl/new.pem", home.authority.revoke(&[&home.authority.issue(2)]));
    let yesterday = SystemTime::now() - Duration::from_secs(86_400);
    home.write("crl/stale.pem", home.authority.revoke_until(&[], yesterday));
    home.write("kmc.txt", "AAAAAgAAAAAAAAAAAAAAAQAAAAmVm0Kx3Jc8T1dQ2u5Lw9zE4o7Yb6Hn");
    for (key, value, words) in [
        ("tlsCert", json!("expired.pem"), "expired at 2020-01-01"),
        ("tlsCert", json!("plain.key"), "holds no certificate"),
        ("tlsPk", json!("other.key"), "is not the key of the first certificate"),
        ("tlsPk", json!("server.pem"), "holds no private key"),
        ("tlsPkPwd", json!("kmc.txt"), "export the key with `openssl pkey"),
        ("tlsCaFile", json!(["ca.pem", "absent.pem"]), "absent.pem: cannot read it"),
        ("tlsCrlFiles", json!(["wrong.pem"]), "holds no revocation list"),
        ("tlsCrlFiles", json!(["stale.pem"]), "the revocation list expired at"),
        ("tlsCrlFiles", json!(["old.pem", "new.pem"]), "old.pem already; keep only its newest"),
    ] {
        let output = home.serve(json!({key: value}), |mut command| command.output().unwrap());
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{message}");
        let blames = message.contains(&format!("ServerConfig.{key} "));
        assert!(blames && message.contains(words), "{message}");
    }
}

#[test]
fn ordinary_tls_asks_nothing_of_the_client() {
    let home = Home::new();
    let (certificate, key) = (home.path("server.pem"), home.path("plain.key"));
    let mut server = llama(&["--ssl-certfile", &certificate, "--ssl-keyfile", &key]);
    // Neither a client that is silent nor one that stops within its hello holds anything up.
    let _dawdlers = [server.send_raw([]), server.send_raw([22, 3, 1])];
    for version in [&TLS12, &TLS13] {
        Client { version, ..home.client() }.is_served(&server.address, "/v1/models");
    }
    // Many records each way, and more than a connection buffers.
    let long = json!({"prompt": "rope ".repeat(40_000)}).to_string();
    let reply = home.client().call(&server.address, "/tokenize", &long).unwrap();
    let tokens: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert!(tokens["count"].as_u64().unwrap() >= 40_000);

    let (mut plain, mut reply) = (server.send_raw("GET / HTTP/1.1\r\n\r\n"), String::new());
    plain.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 400") && reply.contains("use https://"), "{reply}");

    server.terminate();
    assert!(server.wait().success());
}

#[test]
fn an_optional_client_certificate_must_still_be_good() {
    let home = Home::new();
    let both = ["locked.key", "server.pem"].map(|name| fs::read(home.path(name)).unwrap());
    home.write("both.pem", both.concat());
    let [both, passphrase, ca] = ["both.pem", "pass.txt", "ca/ca.pem"].map(|name| home.path(name));
    let own = ["--ssl-certfile", &both, "--ssl-keyfile-password-file", &passphrase];
    let server = llama(&[own, ["--ssl-ca-certs", &ca, "--ssl-cert-reqs", "1"]].concat());

    let (good, foreign) = (home.authority.issue(2), Authority::new("foreign").issue(2));
    home.client().is_served(&server.address, "/health");
    Client { shows: Some(&good), ..home.client() }.is_served(&server.address, "/health");
    Client { shows: Some(&foreign), ..home.client() }.is_refused(&server.address, "UnknownCA");
}

#[test]
fn a_revocation_list_that_expires_while_serving_admits_nobody() {
    let home = Home::new();
    let expiry = SystemTime::now() + Duration::from_secs(10);
    home.write("crl/brief.pem", home.authority.revoke_until(&[], expiry));
    let server = home.serve(json!({"tlsCrlFiles": ["brief.pem"]}), Server::spawn);
    let identity = home.authority.issue(2);
    let client = Client { shows: Some(&identity), ..home.client() };
    client.is_served(&server.address, "/health");
    std::thread::sleep(expiry.duration_since(SystemTime::now()).unwrap_or_default());
    eventually("a refusal", || client.call(&server.address, "/health", "").err());
    server.await_log("the revocation list of the client's issuer has expired");
}

#[test]
fn a_certificate_is_renewed_and_a_client_revoked_under_load() {
    let home = Home::new();
    home.write("crl/list.pem", home.authority.revoke(&[]));
    let edits = json!({"tlsPk": "plain.key", "tlsCrlFiles": ["list.pem"]});
    let server = home.serve(edits, Server::spawn);
    let [ann, bob] = [2, 3].map(|serial| home.authority.issue(serial));
    let [ann_client, bob_client] =
        [&ann, &bob].map(|own| Client { shows: Some(own), ..home.client() });
    bob_client.is_served(&server.address, "/health");

    // The new certificate comes some time before its key. The old pair serves in between.
    let (renewed, body) = (home.authority.issue(4), completion(json!({})).to_string());
    let serve_until = |line| {
        eventually(line, || {
            let reply = ann_client.call(&server.address, COMPLETIONS, &body).unwrap();
            assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
            server.log().contains(line).then_some(())
        });
    };
    home.write("server.pem", renewed.certificate.pem());
    home.write("crl/list.pem", home.authority.revoke(&[&bob]));
    serve_until("keeping the old TLS files");
    home.write("plain.key", renewed.key.serialize_pem());
    serve_until("reloaded the TLS files");
    let is_refused = || bob_client.call(&server.address, "/health", "").err();
    assert!(eventually("a refusal", is_refused).to_string().contains("CertificateRevoked"));

    let other = Authority::new("other");
    let moved = other.issue(5);
    home.write("server.pem", moved.certificate.pem());
    home.write("plain.key", moved.key.serialize_pem());
    let trusting = Client { trusts: &other, ..ann_client };
    eventually("the new certificate", || trusting.call(&server.address, "/health", "").ok());
}

#[test]
fn authorities_that_would_check_nobody_stop_the_start() {
    for demand in [&[][..], &["--ssl-cert-reqs", "0"]] {
        let files = ["--ssl-certfile", "server.pem", "--ssl-ca-certs", "ca.pem"];
        let output = jumar().arg("serve").arg(fixture("llama")).args(files).args(demand).output();
        let message = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(message.contains("error: --ssl-ca-certs: no client would be asked"), "{message}");
    }
}

#[test]
fn clients_with_different_certificates_share_no_prefix_cache() {
    let home = Home::new();
    let server = home.serve(json!({"maxLinkNum": 8}), |mut command| {
        command.args(["--block-size", "16", "--enable-prefix-caching"]);
        Server::spawn(command)
    });
    let (ann, bob) = (home.authority.issue(2), home.authority.issue(3));
    let cached = |(identity, salt)| {
        let body = completion(json!({"prompt": (10..50).collect::<Vec<_>>(), "cache_salt": salt}));
        let client = Client { shows: Some(identity), ..home.client() };
        let reply = client.call(&server.address, COMPLETIONS, &body.to_string()).unwrap();
        let reply: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!([(&ann, None), (&bob, None), (&ann, None)].map(cached), [0, 0, 32]);
    let salt = Some("shared");
    assert_eq!([(&ann, salt), (&bob, salt), (&bob, salt)].map(cached), [0, 0, 32]);
}

#[test]
fn kv_blocks_go_only_to_a_peer_with_a_sound_certificate() {
    let home = Home::new();
    let (revoked, foreign) = (home.authority.issue(2), Authority::new("theirs").issue(3));
    home.write("crl.pem", home.authority.revoke(&[&revoked]));
    for (name, own) in
        [("sound", home.authority.issue(4)), ("revoked", revoked), ("foreign", foreign)]
    {
        home.write(name, own.certificate.pem() + own.key.serialize_pem().as_str());
    }
    let serve = |name| {
        let [own, authority, list] = [name, "ca/ca.pem", "crl.pem"].map(|file| home.path(file));
        let files = ["--link-certfile", &own, "--link-ca-certs", &authority, "--link-crl", &list];
        llama(&[&files[..], &["--kv-transfer-config", "{}"]].concat())
    };
    let (prefill, request) = (serve("sound"), completion(json!({"prompt": vec![30; 70]})));
    for (name, cached) in [("sound", 64), ("revoked", 0), ("foreign", 0)] {
        let first = with(&request, json!({"kv_transfer_params": {"do_remote_decode": true}}));
        let (decode, ticket) = (serve(name), prefill.ask(&first)["kv_transfer_params"].take());
        let reply = decode.ask(&with(&request, json!({"kv_transfer_params": ticket})));
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached, "{name}");
        assert_eq!(decode.log().contains("certificate"), cached == 0, "{}", decode.log());
    }
    prefill.await_log("revoked");
}
