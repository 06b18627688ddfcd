//! Jobs across two hosts. Any user can have `mpiexec` take two loopback addresses for hosts. Cutting the
//! link takes network namespaces with a virtual cable between them, and so the right to make those.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use jumar_ranks::CpuSet;
use serde_json::Value;

use super::mpi::{Job, MPIEXEC, has_mpich, serve, signal};
use super::{OPT_IN, TWO};
use crate::support::{Server, eventually, fixture};
use crate::{assert_fails, bits, printed, probe};

/// Set aside for documentation, and known only inside the namespaces.
const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

/// The names of the namespaces, which are removed when this is dropped.
struct Hosts([String; 2]);

fn ip(arguments: &str) -> bool {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    output.is_ok_and(|output| output.status.success())
}

impl Hosts {
    fn new() -> Self {
        let hosts = Self([0, 1].map(|host| format!("jumar-{}-{host}", std::process::id())));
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

    /// Starts a job, checks its answer, and gives it to `test` on a thread of the first host.
    fn with_job(&self, test: impl FnOnce(Job) + Send) {
        let [first, second] = &self.0;
        let expected = bits(&Server::start(fixture("qwen3"), &TWO), &probe(300, 0, 4));
        let ssh = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/ranks/ssh");

        let mut command = Command::new("ip");
        command.args(["netns", "exec", first, MPIEXEC, "-launcher", "ssh", "-launcher-exec"]);
        command.arg(ssh).args(["-localhost", ADDRESSES[0], "-hosts", &ADDRESSES.join(",")]);
        command.args(["-n", "2"]).args(serve(&fixture("qwen3"), &[OPT_IN]));
        command.env("OTHER_HOST", second).env_remove("JUMAR_API_KEY");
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

/// Two ranks of `jumar`, on the hosts that `addresses` name. All have this machine's host name.
fn on_loopback(addresses: &str, jumar: &[String]) -> Command {
    let mut command = Command::new(MPIEXEC);
    command.args(["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", addresses, "-n", "2"]);
    command.args(jumar).env_remove("JUMAR_API_KEY");
    command
}

const ONE_HOST: &str = "127.0.0.1:2";
const TWO_HOSTS: &str = "127.0.0.1,127.0.0.2";

fn plan(flags: &[&str]) -> Vec<String> {
    let model = fixture("qwen3");
    let start = [env!("CARGO_BIN_EXE_jumar"), "plan", model.to_str().unwrap()];
    start.iter().chain(flags).map(|word| word.to_string()).collect()
}

#[test]
fn ranks_on_several_hosts_start_only_if_they_may_talk_in_clear() {
    if !has_mpich() {
        return;
    }
    let refused = on_loopback(TWO_HOSTS, &serve(&fixture("qwen3"), &[])).output().unwrap();
    assert_fails(refused, &["2 hosts", "prompts, picture patches and activations", OPT_IN]);
}

#[test]
fn hosts_with_one_name_do_not_divide_their_memory_or_cpus() {
    if !has_mpich() {
        return;
    }
    let [together, apart] = [ONE_HOST, TWO_HOSTS].map(|hosts| {
        let plan = printed(on_loopback(hosts, &plan(&["--json", OPT_IN])).output().unwrap());
        serde_json::from_str::<Value>(&plan).unwrap()["places"].take()
    });
    let limit = |places: &Value| places[1]["limit_bytes"].as_f64().unwrap();
    assert!((limit(&apart) / limit(&together) - 2.0).abs() < 0.1, "{together} and {apart}");
    let all_cpus = format!(", {})", CpuSet::allowed());
    assert!(apart[1]["name"].as_str().unwrap().ends_with(&all_cpus), "{apart}");
}

#[test]
fn a_rank_killed_on_another_host_ends_the_job() {
    if !has_mpich() {
        return;
    }
    let expected = bits(&Server::start(fixture("qwen3"), &TWO), &probe(300, 0, 4));
    let mut job = Job::spawn(on_loopback(TWO_HOSTS, &serve(&fixture("qwen3"), &[OPT_IN])));
    assert_eq!(bits(&job.server, &probe(300, 0, 4)), expected);
    signal(job.rank(1), "STOP");
    let client = job.send_and_hold();
    signal(job.rank(1), "KILL");
    job.ends_by_loss(client);
}

#[test]
#[ignore = "it needs the right to make network namespaces"]
fn a_cut_link_ends_the_job() {
    let hosts = Hosts::new();
    hosts.with_job(|mut job| {
        assert!(ip(&format!("-n {} link set cable down", hosts.0[1])));
        let client = job.send_and_hold();
        job.ends_by_loss(client);
    });
}
