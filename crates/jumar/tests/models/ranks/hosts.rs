//! Jobs across two hosts. Any user can have `mpiexec` take two loopback addresses for hosts.

use std::process::Command;

use jumar_ranks::CpuSet;
use serde_json::Value;

use super::mpi::{Job, MPIEXEC, has_mpich, serve, signal};
use super::{OPT_IN, TWO};
use crate::support::{Server, fixture};
use crate::{assert_fails, bits, printed, probe};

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
