//! Jobs across two hosts, which are network namespaces with a virtual cable between them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use super::TWO;
use super::mpi::{Job, MPIEXEC, has_mpich, needs, serve, signal};
use crate::support::{Server, eventually, fixture};
use crate::{bits, probe};

/// Set aside for documentation, and known only inside the namespaces.
const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

/// The names of the namespaces, which are removed when this is dropped.
struct Hosts([String; 2]);

fn ip(arguments: &str) -> bool {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    output.is_ok_and(|output| output.status.success())
}

impl Hosts {
    /// `None` if the system will not make them. That takes root, so not even CI insists.
    fn new(purpose: &str) -> Option<Self> {
        let hosts =
            Self([0, 1].map(|host| format!("jumar-{}-{purpose}-{host}", std::process::id())));
        let [first, second] = &hosts.0;
        if !needs("iproute2", ip("-Version")) || !ip(&format!("netns add {first}")) {
            eprintln!("skipped: it needs the right to make network namespaces");
            return None;
        }
        assert!(ip(&format!("netns add {second}")));
        assert!(ip(&format!("-n {first} link add cable type veth peer name cable netns {second}")));
        for (host, address) in hosts.0.iter().zip(ADDRESSES) {
            assert!(ip(&format!("-n {host} address add {address}/24 dev cable")));
            assert!(ip(&format!("-n {host} link set cable up")));
            assert!(ip(&format!("-n {host} link set lo up")));
        }
        // MPI passes over a device that is not yet running.
        for host in &hosts.0 {
            let show = || Command::new("ip").args(["-n", host, "link", "show", "cable"]).output();
            let is_up = || String::from_utf8_lossy(&show().unwrap().stdout).contains("state UP");
            eventually("the cable", || is_up().then_some(()));
        }
        Some(hosts)
    }

    /// Starts a job, checks its answer, and gives it to `test` on a thread of the first host.
    fn with_job(&self, test: impl FnOnce(Job) + Send) {
        let [first, second] = &self.0;
        let expected = bits(&Server::start(fixture("qwen3"), &TWO), &probe(300, 0, 4));
        let ssh = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/ranks/ssh");

        let mut command = Command::new("ip");
        command.args(["netns", "exec", first, MPIEXEC, "-launcher", "ssh", "-launcher-exec"]);
        command.arg(ssh).args(["-localhost", ADDRESSES[0], "-hosts", &ADDRESSES.join(",")]);
        command.args(["-n", "2"]).args(serve(&fixture("qwen3"), &[]));
        // Left to itself, MPI would find that the two hosts share their memory.
        command.env("UCX_TLS", "tcp,self").env("OTHER_HOST", second).env_remove("JUMAR_API_KEY");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                enter(first);
                let job = Job::spawn(command);
                assert_eq!(bits(&job.server, &probe(300, 0, 4)), expected);
                test(job);
            });
        });
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| _ = ip(&format!("netns delete {host}")));
    }
}

/// Moves the calling thread to a namespace.
#[expect(unsafe_code, reason = "a foreign call")]
fn enter(host: &str) {
    let namespace = File::open(format!("/run/netns/{host}")).unwrap();
    // SAFETY: the descriptor is open, and the call takes no pointer.
    assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
}

#[test]
fn a_rank_killed_on_another_host_ends_the_job() {
    let Some(hosts) = has_mpich().then(|| Hosts::new("kill")).flatten() else { return };
    hosts.with_job(|mut job| {
        signal(job.rank(1), "STOP");
        let client = job.send_and_hold();
        signal(job.rank(1), "KILL");
        job.ends_by_loss(client);
    });
}

#[test]
fn so_does_a_cut_link() {
    let Some(hosts) = has_mpich().then(|| Hosts::new("cut")).flatten() else { return };
    hosts.with_job(|mut job| {
        assert!(ip(&format!("-n {} link set cable down", hosts.0[1])));
        let client = job.send_and_hold();
        job.ends_by_loss(client);
    });
}
