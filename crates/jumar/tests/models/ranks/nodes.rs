//! Jobs that are started by a command on each host. Here the hosts meet on loopback, through a relay
//! that sees all that a wire would.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::mpi::{reply, signal};
use super::{OPT_IN, TWO, two_hosts};
use crate::support::pki::{Authority, Identity};
use crate::support::{self, Server, eventually, fixture, spare_port};
use crate::{assert_fails, bits, copy, edit_tensors, probe};

/// Passes connections on to a port, and keeps the bytes of each direction of each.
struct Relay {
    port: u16,
    streams: Arc<Mutex<Vec<Vec<u8>>>>,
    /// Once it is set, everything is dropped and nothing is closed.
    is_cut: Arc<AtomicBool>,
}

impl Relay {
    fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (streams, is_cut) = Default::default();
        let relay = Self { port: listener.local_addr().unwrap().port(), streams, is_cut };
        let (streams, is_cut) = (relay.streams.clone(), relay.is_cut.clone());
        let pump = move |mut from: TcpStream, mut to: TcpStream| {
            let index = streams.lock().map(|mut all| (all.len(), all.push(Vec::new())).0).unwrap();
            let mut buffer = [0; 1 << 16];
            while let Ok(bytes @ 1..) = from.read(&mut buffer) {
                if !is_cut.load(SeqCst) {
                    streams.lock().unwrap()[index].extend(&buffer[..bytes]);
                    _ = to.write_all(&buffer[..bytes]);
                }
            }
            match is_cut.load(SeqCst) {
                true => std::mem::forget((from, to)),
                false => _ = to.shutdown(Shutdown::Write),
            }
        };
        thread::spawn(move || {
            for near in listener.incoming().map(Result::unwrap) {
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    to.set_nodelay(true).unwrap();
                    let (pump, ends) = (pump.clone(), [from, to].map(|it| it.try_clone().unwrap()));
                    let [from, to] = ends;
                    thread::spawn(move || pump(from, to));
                }
            }
        });
        relay
    }

    fn has_seen(&self, bytes: &[u8]) -> bool {
        self.streams.lock().unwrap().iter().any(|all| contains(all, bytes))
    }
}

/// An authority, and the files of the hosts that trust it.
pub struct Certificates {
    pub authority: Authority,
    pub revoked: Identity,
    folder: TempDir,
}

impl Certificates {
    pub fn new() -> Self {
        let (authority, folder) = (Authority::new("ours"), TempDir::new().unwrap());
        let revoked = authority.issue(13);
        fs::write(folder.path().join("ca.pem"), authority.pem()).unwrap();
        fs::write(folder.path().join("crl.pem"), authority.revoke(&[&revoked])).unwrap();
        Self { authority, revoked, folder }
    }

    /// The flags of a host that shows `own`.
    pub fn flags(&self, own: &Identity) -> Vec<String> {
        let file =
            tempfile::Builder::new().disable_cleanup(true).tempfile_in(&self.folder).unwrap();
        fs::write(&file, own.certificate.pem() + &own.key.serialize_pem()).unwrap();
        let folder = self.folder.path().display();
        vec![
            format!("--link-certfile={}", file.path().display()),
            format!("--link-ca-certs={folder}/ca.pem"),
            format!("--link-crl={folder}/crl.pem"),
        ]
    }

    pub fn of_master(&self) -> Vec<String> {
        self.flags(&self.authority.issue_for("127.0.0.1", 1))
    }
}

/// Host number `node` of two, which takes rank 0 to be at `port`.
pub fn host(node: usize, port: u16, flags: &[String]) -> Command {
    let mut command = support::jumar();
    command.arg("serve").arg(fixture("qwen3")).args([
        "--threads",
        "1",
        "--port",
        "0",
        "--nnodes",
        "2",
    ]);
    command.args([format!("--node-rank={node}"), format!("--master-port={port}")]).args(flags);
    command
}

/// Both hosts, with a relay between them.
fn job([first, second]: [&[String]; 2]) -> (Server, Server, Relay) {
    let port = spare_port();
    let relay = Relay::to(port);
    let follower = Server::launch(host(1, relay.port, second));
    (Server::spawn(host(0, port, first)), follower, relay)
}

/// The lines of vLLM-Ascend's guides for two hosts, which have no `--nnodes`.
#[test]
fn hosts_may_be_given_by_their_data_parallel_groups() {
    let shared = format!("-dp 2 -ep -dpl 1 -dpa 127.0.0.1 -dpp {} --threads 1", spare_port());
    let host = |more: &str| {
        let mut command = support::jumar();
        command.arg("serve").arg(fixture("qwen3_moe")).args([OPT_IN, "--port=0"]);
        command.args(shared.split(' ')).args(more.split(' '));
        command
    };
    let (_follower, request) = (Server::launch(host("--headless -dpr 1")), probe(40, 3, 4));
    let master = Server::spawn(host("-dpr 0"));
    assert!(master.log().contains("2 processes"), "{}", master.log());
    assert_eq!(bits(&master, &request), bits(&Server::start(fixture("qwen3_moe"), &[]), &request));
}

/// The token ids of a `request` and one of its activations, as they would cross a link in clear.
pub fn secrets(request: &Value) -> [Vec<u8>; 2] {
    let prompt: Vec<u16> = serde_json::from_value(request["prompt"].clone()).unwrap();
    let varint =
        |&id: &u16| if id < 128 { vec![id as u8] } else { vec![id as u8 | 128, (id >> 7) as u8] };
    let ids: Vec<u8> = prompt.iter().flat_map(varint).collect();
    // The first sum of a step has each token's embedding from the one rank that holds it.
    let (model, mut embedding) = (copy("qwen3"), Vec::new());
    edit_tensors(model.path().join("model.safetensors"), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let start = usize::from(prompt[0]) * table.shape[1];
        table.change(|all| {
            embedding.extend(all[start..][..8].iter().flat_map(|it| it.to_le_bytes()))
        });
    });
    [ids, embedding]
}

pub fn contains(all: &[u8], bytes: &[u8]) -> bool {
    all.windows(bytes.len()).any(|it| it == bytes)
}

#[test]
fn under_tls_the_wire_shows_no_token_id_or_activation() {
    let request = probe(40, 3, 4);
    let expected = bits(&Server::start(fixture("qwen3"), &TWO), &request);

    let (certificates, clear) = (Certificates::new(), vec![OPT_IN.to_owned()]);
    let encrypted =
        [certificates.of_master(), certificates.flags(&certificates.authority.issue(2))];
    for (flags, is_seen) in [([&clear[..], &clear], true), ([&encrypted[0], &encrypted[1]], false)]
    {
        let (mut master, mut follower, relay) = job(flags);
        assert_eq!(bits(&master, &request), expected);
        assert_eq!(secrets(&request).map(|it| relay.has_seen(&it)), [is_seen; 2]);
        follower.terminate();
        assert!(master.wait().success() && follower.wait().success());
    }
}

#[test]
fn a_host_that_is_refused_learns_why_and_the_right_one_joins_past_a_silent_crowd() {
    let (certificates, port) = (Certificates::new(), spare_port());
    let master = Server::launch(host(0, port, &certificates.of_master()));
    let good = certificates.flags(&certificates.authority.issue(2));
    let with = |more: &str| [&good[..], &[more.to_owned()]].concat();
    for (flags, told, logged) in [
        (certificates.flags(&certificates.revoked), "it is revoked", "certificate is revoked"),
        (
            certificates.flags(&Authority::new("theirs").issue(2)),
            "not from a CA that is listed there",
            "not from a listed CA",
        ),
        (vec![OPT_IN.into()], "the peer uses TLS", "the peer does not"),
        (with("--master-addr=localhost"), "does not name localhost", "does not name this host"),
        (with("--nnodes=3"), "expects 3 ranks on 3 hosts", "has 2 ranks on 2 hosts"),
    ] {
        assert_fails(host(1, port, &flags).output().unwrap(), &[told]);
        master.await_log(logged);
    }
    let _silent: Vec<_> =
        (0..300).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    let _follower = Server::launch(host(1, port, &with("--distributed-timeout-seconds=25")));
    master.await_log("listening on");
}

#[test]
fn a_partition_ends_both_hosts_with_its_cause() {
    let certificates = Certificates::new();
    let flags = [certificates.of_master(), certificates.flags(&certificates.authority.issue(2))];
    let (master, follower, relay) = job([&flags[0], &flags[1]]);
    assert_a_partition_ends(master, follower, || relay.is_cut.store(true, SeqCst));
}

pub fn assert_a_partition_ends(mut master: Server, mut follower: Server, cut: impl FnOnce()) {
    bits(&master, &probe(20, 0, 4));
    cut();
    let began = Instant::now();
    let reply = reply(master.send(&probe(20, 1, 4)));
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("silent for 5 s"), "{reply}");
    // The silence is counted in beats, which a busy machine stretches.
    assert!(began.elapsed() < Duration::from_secs(15));
    for (host, other) in [(&mut master, "rank 1 on"), (&mut follower, "rank 0 on")] {
        assert!(!host.wait().success());
        let log = host.log();
        assert!(log.lines().any(|it| it.starts_with("error: ") && it.contains(other)), "{log}");
    }
}

#[test]
fn hosts_that_are_missing_or_unprotected_or_unlike_are_named() {
    let (port, clear) = (spare_port(), |more: &str| [OPT_IN, more].map(String::from));
    let fails = |node, flags: &[String], words: &[&str]| {
        assert_fails(host(node, port, flags).output().unwrap(), words)
    };
    fails(0, &[], &["2 hosts", "in clear", "--link-certfile", OPT_IN]);
    let hasty = clear("--distributed-timeout-seconds=0.2");
    fails(0, &hasty, &["rank 1: did not join"]);
    fails(1, &hasty, &["rank 0 at 127.0.0.1", "cannot be reached"]);
    fails(2, &hasty, &["--node-rank", "below --nnodes"]);
    fails(0, &clear("--tensor-parallel-size=3"), &["--tensor-parallel-size", "3 ranks"]);
    thread::scope(|scope| {
        scope.spawn(|| fails(1, &clear("--kernels=portable"), &["portable kernels on rank 1"]));
        fails(0, &[OPT_IN.into()], &["portable kernels on rank 1"]);
    });
}

/// Each host starts a second rank, and has a stage.
#[test]
fn mindies_files_make_a_pipeline_of_two_hosts_under_tls() {
    let authority = Authority::new("ours");
    let (config, table) =
        two_hosts(2, json!({"multiNodesInferPort": spare_port()}), json!({"pp": 2}));
    let own = authority.issue_for("127.0.0.1", 1);
    for (path, text) in [
        ("ca/ca.pem", authority.pem()),
        ("certs/server.pem", own.certificate.pem()),
        ("keys/server.key.pem", own.key.serialize_pem()),
    ] {
        let path = config.home().join("security/grpc").join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
    let host = |address: &str| {
        let mut command = config.command(&["--device", "cpu"]);
        command.env("RANK_TABLE_FILE", &table).env("MIES_CONTAINER_IP", address);
        command.env("HOME", config.home());
        command
    };
    let mut follower = Server::launch(host("127.0.0.2"));
    let mut master = Server::spawn(host("127.0.0.1"));
    let request = support::with(&probe(200, 1, 8), json!({"model": "tiny"}));
    let same =
        Server::start(fixture("qwen3"), &[&TWO[..], &["--served-model-name", "tiny"]].concat());
    let logprobs = |server: &Server| bits(server, &request)[0]["logprobs"]["token_logprobs"].take();
    assert_eq!(logprobs(&master), logprobs(&same));

    let children = format!("/proc/{0}/task/{0}/children", follower.pid());
    let child: u32 = fs::read_to_string(children).unwrap().trim().parse().unwrap();
    signal(child, "KILL");
    for host in [&mut master, &mut follower] {
        assert!(!host.wait().success());
        eventually("the cause", || host.log().contains("rank 3 on").then_some(()));
    }
}
