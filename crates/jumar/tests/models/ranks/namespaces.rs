//! Two hosts as network namespaces with a virtual cable between them, which can be tapped and cut.
//! Making those takes root, so these tests run only when they are asked for.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::mpi::{Job, MPIEXEC, serve};
use super::nodes::{self, Certificates, assert_a_partition_ends, contains, secrets};
use super::{OPT_IN, TWO};
use crate::store::{LINK, files, in_folder, outcome, second_leg};
use crate::support::pki::Authority;
use crate::support::{Server, eventually, fixture};
use crate::{assert_fails, bits, probe};

/// Set aside for documentation, and known only inside the namespaces.
const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const MASTER_PORT: u16 = 29501;

/// The names of the namespaces, which are removed when this is dropped.
struct Hosts([String; 2]);

fn ip(arguments: &str) -> bool {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    output.is_ok_and(|output| output.status.success())
}

impl Hosts {
    fn new() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = || format!("jumar-{}-{}", std::process::id(), MADE.fetch_add(1, SeqCst));
        let hosts = Self([name(), name()]);
        let [first, second] = &hosts.0;
        assert!(ip(&format!("netns add {first}")), "making a namespace needs iproute2 and root");
        assert!(ip(&format!("netns add {second}")));
        assert!(ip(&format!("-n {first} link add cable type veth peer name cable netns {second}")));
        for (host, address) in hosts.0.iter().zip(ADDRESSES) {
            assert!(ip(&format!("-n {host} address add {address}/24 dev cable")));
            assert!(ip(&format!("-n {host} link set cable up")));
            assert!(ip(&format!("-n {host} link set lo up")));
        }
        // Until the cable is running, the other host is out of reach.
        for host in &hosts.0 {
            let show = || Command::new("ip").args(["-n", host, "link", "show", "cable"]).output();
            let is_up = || String::from_utf8_lossy(&show().unwrap().stdout).contains("state UP");
            eventually("the cable", || is_up().then_some(()));
        }
        hosts
    }

    /// Does some `work` on a thread of a host. The sockets and processes that it makes are there.
    #[expect(unsafe_code, reason = "a foreign call")]
    fn on<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/{}", self.0[host])).unwrap();
        let enter_and_work = || {
            // SAFETY: the descriptor is open, and the call takes no pointer.
            assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }

    fn cut(&self) {
        assert!(ip(&format!("-n {} link set cable down", self.0[1])));
    }

    /// All the packets that cross the cable during some `work`, end to end.
    #[expect(unsafe_code, reason = "foreign calls")]
    fn capture(&self, work: impl FnOnce()) -> Vec<u8> {
        const ROOM: libc::c_int = 1 << 28;
        let protocol = (libc::ETH_P_ALL as u16).to_be().into();
        // SAFETY: the descriptor is new, and the option's pointer and length are those of `ROOM`.
        let mut tap = self.on(1, || unsafe {
            let tap = libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_NONBLOCK, protocol);
            let room = std::ptr::from_ref(&ROOM).cast();
            assert_eq!(libc::setsockopt(tap, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, room, 4), 0);
            File::from_raw_fd(tap)
        });
        work();
        let (mut all, mut packet) = (Vec::new(), vec![0; 1 << 17]);
        while let Ok(length) = tap.read(&mut packet) {
            // Those on the host's own loopback have no Ethernet address.
            all.extend(Some(&packet[..length]).filter(|it| it[..6] != [0; 6]).unwrap_or_default());
        }
        all
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| _ = ip(&format!("netns delete {host}")));
    }
}

/// The command of a host in a job of two.
fn rank(node: usize, flags: &[String]) -> Command {
    let mut command = nodes::host(node, MASTER_PORT, flags);
    command.args(["--master-addr", ADDRESSES[0]]);
    command
}

/// A server that offers blocks at the first host's address, or takes them from there.
fn linked(node: usize, flags: &[String]) -> Server {
    let link = format!(r#"--kv-transfer-config={{"kv_ip": "{}"}}"#, ADDRESSES[0]);
    let own = [if node == 0 { &link } else { LINK }, "--kv-peers", ADDRESSES[0]];
    let flags = own.into_iter().chain(flags.iter().map(String::as_str));
    Server::start(fixture("qwen3"), &Vec::from_iter(flags))
}

/// The flags of two hosts whose certificates are sound.
fn sound(certificates: &Certificates) -> [Vec<String>; 2] {
    let master = certificates.authority.issue_for(ADDRESSES[0], 1);
    [master, certificates.authority.issue(2)].map(|own| certificates.flags(&own))
}

/// The flags of hosts whose certificates are not, with what each is told and what the other logs.
fn unsound(certificates: &Certificates) -> [(Vec<String>, &'static str, &'static str); 2] {
    let foreign = certificates.flags(&Authority::new("theirs").issue(2));
    [
        (certificates.flags(&certificates.revoked), "it is revoked", "certificate is revoked"),
        (foreign, "not from a CA that is listed there", "not from a listed CA"),
    ]
}

#[test]
#[ignore = "it needs the right to make network namespaces"]
fn under_tls_a_capture_shows_no_token_id_or_activation() {
    let (hosts, certificates, request) = (Hosts::new(), Certificates::new(), probe(100, 3, 4));
    let expected = bits(&Server::start(fixture("qwen3"), &TWO), &request);
    let clear = [(); 2].map(|()| vec![OPT_IN.to_owned()]);
    for (flags, is_seen) in [(clear, true), (sound(&certificates), false)] {
        let packets = hosts.capture(|| {
            let _follower = hosts.on(1, || Server::launch(rank(1, &flags[1])));
            assert_eq!(
                hosts.on(0, || bits(&Server::spawn(rank(0, &flags[0])), &request)),
                expected
            );
        });
        assert!(packets.len() > 100_000, "{} bytes", packets.len());
        assert_eq!(secrets(&request).map(|it| contains(&packets, &it)), [is_seen; 2]);
    }
}

#[test]
#[ignore = "it needs the right to make network namespaces"]
fn under_tls_a_capture_shows_no_kv_block() {
    let (hosts, certificates, request) = (Hosts::new(), Certificates::new(), probe(100, 3, 4));
    let clear = [(); 2].map(|()| vec!["--allow-unencrypted-kv".to_owned()]);
    for ([mut first, second], is_seen) in [(clear, true), (sound(&certificates), false)] {
        let folder = TempDir::new().unwrap();
        first.push(in_folder(&folder));
        let mut prefill = hosts.on(0, || linked(0, &first));
        let packets = hosts.capture(|| {
            let decode = hosts.on(1, || linked(1, &second));
            let leg = hosts.on(0, || second_leg(&prefill, &request));
            assert_eq!(hosts.on(1, || outcome(decode.ask(&leg)).1), 96);
        });
        prefill.terminate();
        prefill.wait();
        // A block follows a header of 40 bytes in its file, and starts with keys.
        let blocks = Vec::from_iter(files(&folder).iter().map(|it| fs::read(it).unwrap()));
        assert!(blocks.len() == 3 && packets.len() > 3 * blocks[0].len());
        assert!(blocks.iter().all(|block| contains(&packets, &block[40..72]) == is_seen));
    }
}

#[test]
#[ignore = "it needs the right to make network namespaces"]
fn a_rank_with_a_wrong_certificate_is_refused_and_a_partition_ends_the_job() {
    let (hosts, certificates) = (Hosts::new(), Certificates::new());
    let [first, second] = sound(&certificates);
    let master = hosts.on(0, || Server::launch(rank(0, &first)));
    for (flags, told, logged) in unsound(&certificates) {
        assert_fails(hosts.on(1, || rank(1, &flags).output().unwrap()), &[told]);
        master.await_log(logged);
    }
    drop(master);
    let follower = hosts.on(1, || Server::launch(rank(1, &second)));
    hosts.on(0, || {
        assert_a_partition_ends(Server::spawn(rank(0, &first)), follower, || hosts.cut())
    });
}

#[test]
#[ignore = "it needs the right to make network namespaces"]
fn a_peer_with_a_wrong_certificate_or_behind_a_partition_reads_the_prompt_itself() {
    let (hosts, certificates, request) = (Hosts::new(), Certificates::new(), probe(100, 3, 4));
    let [first, mut second] = sound(&certificates);
    let prefill = hosts.on(0, || linked(0, &first));
    let expected = hosts.on(0, || bits(&prefill, &request));
    let assert_falls_back = |decode: &Server| {
        let leg = hosts.on(0, || second_leg(&prefill, &request));
        assert!(hosts.on(1, || outcome(decode.ask(&leg))) == (expected.clone(), 0));
    };
    for (flags, told, logged) in unsound(&certificates) {
        let decode = hosts.on(1, || linked(1, &flags));
        assert_falls_back(&decode);
        decode.await_log(told);
        prefill.await_log(logged);
    }

    second.push("--kv-transfer-timeout=1".into());
    let decode = hosts.on(1, || linked(1, &second));
    // The far end loses its address, so this host's packets are lost and not refused.
    assert!(ip(&format!("-n {} address flush dev cable", hosts.0[0])));
    let began = Instant::now();
    assert_falls_back(&decode);
    assert!(began.elapsed() < Duration::from_secs(5));
    decode.await_log("cannot be reached");
}

#[test]
#[ignore = "it needs the right to make network namespaces"]
fn a_cut_link_ends_a_job_under_mpiexec() {
    let hosts = Hosts::new();
    let expected = bits(&Server::start(fixture("qwen3"), &TWO), &probe(300, 0, 4));
    let ssh = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/ranks/ssh");
    let mut command = Command::new(MPIEXEC);
    command.args(["-launcher", "ssh", "-launcher-exec", ssh]);
    command.args(["-localhost", ADDRESSES[0], "-hosts", &ADDRESSES.join(",")]);
    command.args(["-n", "2"]).args(serve(&fixture("qwen3"), &[OPT_IN]));
    command.env("OTHER_HOST", &hosts.0[1]).env_remove("JUMAR_API_KEY");
    hosts.on(0, || {
        let mut job = Job::spawn(command);
        assert_eq!(bits(&job.server, &probe(300, 0, 4)), expected);
        hosts.cut();
        let client = job.send_and_hold();
        job.ends_by_loss(client);
    });
}
