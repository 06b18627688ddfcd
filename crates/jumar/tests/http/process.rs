//! The process among its neighbours: pipes that are full or closed, and signals.

use std::fs::File;
use std::io::{self, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::completion;
use crate::support::{Server, call, eventually, fixture, jumar, spare_port};

/// Kills its process when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn send(signal: &str, pid: u32) {
    let kill = Command::new("sh").arg("-c").arg(format!("kill -{signal} {pid}")).status();
    assert!(kill.unwrap().success());
}

fn closed_pipe() -> Stdio {
    io::pipe().unwrap().1.into()
}

fn full_disk() -> Stdio {
    File::create("/dev/full").unwrap().into()
}

/// A server that `env` has started, after `option` has set what SIGHUP does.
fn serve_under_env(option: &str) -> Server {
    let mut command = Command::new("env");
    command.args([option, env!("CARGO_BIN_EXE_jumar"), "serve"]).arg(fixture("qwen2"));
    command.args(["--port", "0", "--threads", "1", "--device", "cpu"]);
    Server::spawn(command)
}

#[test]
fn a_log_that_nobody_reads_stops_neither_requests_nor_the_exit() {
    let (_unread, pipe) = io::pipe().unwrap();
    let port = spare_port().to_string();
    let mut command = jumar();
    command.arg("serve").arg(fixture("qwen2")).args(["--port", &port, "--threads", "1"]);
    let mut server = Running(command.stderr(pipe).spawn().unwrap());
    let address = format!("127.0.0.1:{port}");
    let body = json!({"prompt": "Hello"}).to_string();
    eventually("the server to listen", || TcpStream::connect(&address).ok());
    // A pipe holds 64 KiB, and each request logs over 100 bytes.
    for _ in 0..1000 {
        assert_eq!(call(&address, "POST", "/tokenize", &[], body.as_bytes()).status, 200);
    }
    send("TERM", server.0.id());
    assert!(eventually("the server to exit", || server.0.try_wait().unwrap()).success());
}

#[test]
fn a_closed_output_is_no_fault_and_a_full_one_is_reported() {
    let (model, folder) = (fixture("qwen2"), tempfile::tempdir().unwrap());
    let (model, out) = (model.to_str().unwrap(), folder.path().join("out"));
    let commands: [&[&str]; _] = [
        &["plan", model],
        &["plan", model, "--json"],
        &["run", model, "--prompt", "hi", "--max-tokens", "2"],
        &["quantize", model, "--skip-accuracy", "--out", out.to_str().unwrap()],
        &["completions", "bash"],
        &["doctor"],
    ];
    for arguments in commands {
        let run = |stdout: Stdio, stderr: Stdio| {
            _ = std::fs::remove_dir_all(&out);
            let output = jumar().args(arguments).stdout(stdout).stderr(stderr).output().unwrap();
            (output.status.code(), String::from_utf8(output.stderr).unwrap())
        };
        assert_eq!(run(closed_pipe(), closed_pipe()).0, Some(0), "{arguments:?}");
        let (status, message) = run(full_disk(), Stdio::piped());
        assert!(status == Some(1) && message.contains("standard output"), "{message}");
    }
    for stderr in [closed_pipe(), full_disk()] {
        let status = jumar().args(["plan", "/no/such/folder"]).stderr(stderr).status().unwrap();
        assert_eq!(status.code(), Some(1));
    }
}

#[test]
fn a_hangup_drains_the_server() {
    let mut server = serve_under_env("--default-signal=HUP");
    let request = completion(json!({"max_tokens": 300, "ignore_eos": true, "stream": true}));
    let socket = server.send(&request);
    socket.peek(&mut [0]).unwrap();
    send("HUP", server.pid());
    assert!(io::read_to_string(socket).unwrap().contains("data: [DONE]"));
    assert!(server.wait().success());
}

#[test]
fn a_hangup_stays_ignored_under_nohup() {
    let server = serve_under_env("--ignore-signal=HUP");
    send("HUP", server.pid());
    server.ask(&completion(json!({"max_tokens": 100, "ignore_eos": true})));
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn a_clients_line_breaks_and_bidi_marks_are_escaped_in_the_log() {
    let server = Server::start(fixture("qwen2"), &[]);
    let head = format!("host: {}\r\nconnection: close\r\n\r\n", server.address);
    let mut socket = server.send_raw("GET /up\u{2028}\u{202e}\u{85}down HTTP/1.1\r\n");
    socket.write_all(head.as_bytes()).unwrap();
    server.await_log(r"/up\u{2028}\u{202e}\u{85}down");
}
