//! Jobs under MPICH's `mpiexec`, on one host.

use std::fs::read;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use super::requests;
use crate::lora::{BOTH, check_adapters};
use crate::parity::ROUNDED;
use crate::support::{self, Server, eventually, fixture, spare_port};
use crate::{assert_fails, bits, copy, edit_tensors, probe, together};

pub const MPIEXEC: &str = "mpiexec.mpich";

/// Whether to run a test that needs MPICH. CI must.
pub fn has_mpich() -> bool {
    let found = Command::new(MPIEXEC).arg("--version").output().is_ok();
    assert!(found || std::env::var_os("CI").is_none(), "CI needs Debian's mpich");
    if !found {
        // The macros' output would be hidden with that of a test that passes.
        std::io::stderr()
            .write_all(b"NOT RUN: a test under mpiexec. It needs Debian's mpich.\n")
            .unwrap();
    }
    found
}

/// One rank's command, with any free port unless `flags` give one.
pub fn serve(model: &Path, flags: &[&str]) -> Vec<String> {
    let start = [env!("CARGO_BIN_EXE_jumar"), "serve", model.to_str().unwrap()];
    [&start[..], &["--threads", "1", "--port", "0"], flags]
        .concat()
        .into_iter()
        .map(Into::into)
        .collect()
}

/// A job with a command for each rank.
fn mpiexec(ranks: &[Vec<String>]) -> Command {
    let mut command = Command::new(MPIEXEC);
    for (rank, own) in ranks.iter().enumerate() {
        command.args((rank > 0).then_some(":")).args(["-n", "1"]).args(own);
    }
    command.env_remove("JUMAR_API_KEY");
    command
}

/// A running job, and all that it could leave behind.
pub struct Job {
    pub server: Server,
    processes: Vec<u32>,
}

impl Job {
    pub fn start(name: &str, ranks: usize, flags: &[&str]) -> Self {
        Self::spawn(mpiexec(&vec![serve(&fixture(name), flags); ranks]))
    }

    pub fn spawn(command: Command) -> Self {
        let server = Server::spawn(command);
        let processes = family(server.pid());
        Self { server, processes }
    }

    /// The process of a rank.
    pub fn rank(&self, rank: usize) -> u32 {
        let mark = format!("PMI_RANK={rank}");
        let is_it = |pid: &u32| about(*pid, "environ").split('\0').any(|pair| pair == mark);
        // Its keeper comes before it.
        self.processes.iter().copied().rfind(is_it).unwrap()
    }

    /// Sends a request that cannot be answered while rank 1 is away, and sees it taken.
    pub fn send_and_hold(&self) -> TcpStream {
        let before = self.server.metric("request_received_total");
        let client = self.server.send(&probe(20, 0, 4));
        self.server.await_metric("request_received_total", before + 1.0);
        client
    }

    /// Waits until no process is left, and says whether all went well.
    pub fn ends(&mut self) -> bool {
        let status = self.server.wait();
        let alive = |&pid: &u32| !about(pid, "cmdline").is_empty();
        eventually("every process to end", || (!self.processes.iter().any(alive)).then_some(()));
        status.success()
    }

    /// Checks that the loss of rank 1 is told to `client`, and ends the job with one message.
    pub fn ends_by_loss(&mut self, client: TcpStream) {
        let reply = reply(client);
        assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("rank 1 on"), "{reply}");
        assert!(!self.ends());
        let log = self.server.log();
        let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(errors[0].contains("rank 1 on") && errors[0].contains("is lost"), "{log}");
        assert!(!log.contains("BAD TERMINATION"), "{log}");
    }
}

/// A process and its descendants.
fn family(pid: u32) -> Vec<u32> {
    let children = about(pid, &format!("task/{pid}/children"));
    let below = children.split_whitespace().flat_map(|child| family(child.parse().unwrap()));
    [pid].into_iter().chain(below).collect()
}

fn about(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
}

pub fn signal(pid: u32, name: &str) {
    let kill = Command::new("sh").arg("-c").arg(format!("kill -{name} {pid}")).status();
    assert!(kill.unwrap().success());
}

pub fn reply(mut client: TcpStream) -> String {
    let mut reply = String::new();
    client.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn processes_give_the_same_bits_as_threads() {
    if !has_mpich() {
        return;
    }
    for (name, each, stages) in [("qwen3", 3, 1), ("qwen2_5_vl", 2, 1), ("qwen2", 1, 3)] {
        let threads = Server::start(fixture(name), &["--tensor-parallel-size", &each.to_string()]);
        let job = Job::start(name, each * stages, &["-pp", &stages.to_string()]);
        let requests = requests(name);
        assert!(together(&job.server, &requests) == together(&threads, &requests), "{name}");
    }
}

#[test]
fn rank_0_sends_adapters_to_the_other_processes() {
    if has_mpich() {
        check_adapters(&BOTH, ROUNDED, |modules| {
            Server::spawn(mpiexec(&vec![serve(&fixture("qwen3"), modules); 2]))
        })
        .terminate();
    }
}

#[test]
fn an_idle_rank_does_not_spin_and_sigterm_to_it_alone_ends_the_job_well() {
    if !has_mpich() {
        return;
    }
    let mut job = Job::start("qwen3", 2, &[]);
    bits(&job.server, &probe(20, 0, 4));
    let running = || {
        let nanos = about(job.rank(1), "schedstat").split(' ').next().unwrap().parse();
        Duration::from_nanos(nanos.unwrap())
    };
    let (before, began) = (running(), Instant::now());
    std::thread::sleep(Duration::from_secs(1));
    assert!(running() - before < began.elapsed() / 5);
    signal(job.rank(1), "TERM");
    assert!(job.ends());
}

#[test]
fn nothing_outlives_sigterm_sigkill_or_a_killed_rank() {
    if !has_mpich() {
        return;
    }
    let port = spare_port().to_string();
    let again = || Job::start("qwen3", 2, &["--port", &port]);
    let mut job = again();
    signal(job.rank(1), "STOP");
    let client = job.send_and_hold();
    job.server.terminate();
    job.server.await_log("stopping");
    signal(job.rank(1), "CONT");
    assert!(reply(client).starts_with("HTTP/1.1 200"), "a running request is drained");
    assert!(job.ends());

    let mut job = again();
    signal(job.server.pid(), "KILL");
    assert!(!job.ends());

    let mut job = again();
    signal(job.rank(1), "STOP");
    let client = job.send_and_hold();
    signal(job.rank(1), "KILL");
    job.ends_by_loss(client);
    assert_eq!(job.server.log().matches("error: ").count(), 1);
    bits(&again().server, &probe(20, 0, 4));
}

#[test]
fn the_others_end_when_rank_0_is_killed() {
    if !has_mpich() {
        return;
    }
    let mut job = Job::start("qwen3", 3, &[]);
    signal(job.rank(0), "KILL");
    assert!(!job.ends());
    assert!(job.server.log().contains("error: rank 0 on"));
}

#[test]
fn ranks_that_differ_do_not_start() {
    if !has_mpich() {
        return;
    }
    let (model, tuned, tensor) = (fixture("qwen3"), copy("qwen3"), "model.norm.weight");
    edit_tensors(tuned.path().join("model.safetensors"), |tensors| {
        tensors.get_mut(tensor).unwrap().change(|values| values[3] += 1.0);
    });
    let plain = serve(&model, &[]);
    let all = |flags: &[&str]| [serve(&model, flags), serve(&model, flags)];
    let cases: [([_; 2], &[&str]); 8] = [
        ([plain.clone(), serve(&model, &["-q", "w8a8"])], &["--quantization", "w8a8 on rank 1"]),
        (
            [plain.clone(), serve(&model, &["--kernels", "portable"])],
            &["portable kernels on rank 1"],
        ),
        ([plain.clone(), serve(&fixture("qwen2"), &[])], &["config.json", "on rank 1"]),
        ([plain.clone(), serve(tuned.path(), &[])], &[tensor, "on rank 1"]),
        ([plain.clone(), serve(&model.join("absent"), &[])], &["absent", "on rank 1"]),
        ([plain, serve(&model, &["--memory-limit", "8MiB"])], &["rank 1", "8388608 bytes"]),
        (all(&["--tensor-parallel-size", "4"]), &["--tensor-parallel-size", "started 2"]),
        (all(&["--data-parallel-size", "2"]), &["--data-parallel-size"]),
    ];
    for (ranks, words) in cases {
        let mut job = Server::launch(mpiexec(&ranks));
        let (status, log) = (job.wait(), job.log());
        assert!(!status.success() && words.iter().all(|word| log.contains(word)), "{words:?}");
    }
}

/// The first stage has only a recurrent layer, and so no keys to swap.
#[test]
fn swap_space_is_sized_by_the_stage_that_needs_most() {
    if has_mpich() {
        let job = Job::start("qwen3_5", 3, &["-pp", "3", "--swap-space", "0.01"]);
        bits(&job.server, &probe(20, 0, 4));
    }
}

#[test]
fn open_mpis_launcher_is_refused() {
    let mut jumar = support::jumar();
    jumar.args(&serve(&fixture("qwen3"), &[])[1..]);
    jumar.envs([("OMPI_COMM_WORLD_SIZE", "2"), ("OMPI_COMM_WORLD_RANK", "0")]);
    assert_fails(jumar.output().unwrap(), &["Open MPI", "mpiexec.mpich"]);
}

#[test]
fn mindies_file_for_two_hosts_is_served() {
    if !has_mpich() {
        return;
    }
    let (config, table) =
        super::two_hosts(1, json!({"multiNodesInferPort": spare_port()}), json!({}));
    let (serve, mut command) = (config.command(&["--device", "cpu"]), Command::new(MPIEXEC));
    command.args(["-n", "2", "-genv", "RANK_TABLE_FILE"]).arg(table);
    command.arg(serve.get_program()).args(serve.get_args()).env("HOME", config.home());
    let mut job = Job::spawn(command);
    job.server.ask(&json!({"model": "tiny", "prompt": "Hi", "max_tokens": 2}));
    job.server.terminate();
    assert!(job.ends());
}
