//! What the real binary computes, and what it does with folders that are broken or do not fit.

mod ascend;
mod commands;
mod devices;
mod fa_quant;
mod folders;
mod four_bits;
mod large;
mod lora;
mod memory;
mod parity;
mod pooling;
mod quantized;
mod ranks;
mod rust_api;
mod same_bits;
mod speculation;
mod store;
#[path = "../support/mod.rs"]
mod support;
mod vision;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use jumar_graph::Float;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Server, variant, with};

/// Runs a command to its end.
fn jumar(command: &str, model: impl AsRef<OsStr>, flags: &[&str]) -> Output {
    let mut jumar = Command::new(env!("CARGO_BIN_EXE_jumar"));
    jumar.arg(command).arg(model).args(flags).stdin(Stdio::null()).output().unwrap()
}

/// What a command that must succeed printed.
#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Checks that a command failed cleanly, in a few lines that hold each of `words`.
#[track_caller]
fn assert_fails(output: Output, words: &[&str]) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.lines().count() <= 8, "{message}");
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

/// The same, for starting `model`. `run` starts it as `serve` does, but ends if that works.
#[track_caller]
fn assert_will_not_start(model: impl AsRef<OsStr>, flags: &[&str], words: &[&str]) {
    assert_fails(
        jumar("run", model, &[&["--prompt", "hi", "--max-tokens", "1"], flags].concat()),
        words,
    );
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut Value)) {
    let mut value = read_json(&path);
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}

/// A copy of a fixture.
fn copy(name: &str) -> TempDir {
    variant(name, "config.json", json!({}))
}

#[derive(Clone)]
struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Tensor {
    fn change(&mut self, change: impl FnOnce(&mut [f32])) {
        let float = match self.dtype {
            Dtype::BF16 => Float::Bf16,
            Dtype::F16 => Float::F16,
            _ => Float::F32,
        };
        let mut values = vec![0.0; self.bytes.len() / float.bytes()];
        float.decode(&self.bytes, &mut values);
        change(&mut values);
        float.encode(&values, &mut self.bytes);
    }
}

fn edit_tensors(path: impl AsRef<Path>, edit: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
    let file = std::fs::read(&path).unwrap();
    let own = |(name, view): (String, TensorView)| {
        (
            name,
            Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() },
        )
    };
    let mut tensors =
        SafeTensors::deserialize(&file).unwrap().tensors().into_iter().map(own).collect();
    edit(&mut tensors);
    let views = tensors
        .iter()
        .map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
    std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// A greedy completion of `tokens` tokens, with logprobs, after a prompt that `seed` varies.
fn probe(length: usize, seed: usize, tokens: usize) -> Value {
    let prompt: Vec<_> =
        (0..length).map(|i| 20 + (i * i * 7 + i * seed * 13 + seed) % 300).collect();
    let request = json!({"prompt": prompt, "max_tokens": tokens, "logprobs": 5});
    with(
        &request,
        json!({"temperature": 0, "ignore_eos": true, "return_tokens_as_token_ids": true}),
    )
}

/// The text and the logprobs of an answer.
fn bits(server: &Server, request: &Value) -> Value {
    let choices = server.ask(request)["choices"].take();
    assert!(choices[0]["logprobs"].is_object());
    choices
}

/// Those of each request, all sent at once.
fn together(server: &Server, requests: &[Value]) -> Vec<Value> {
    std::thread::scope(|scope| {
        let calls: Vec<_> = requests.iter().map(|r| scope.spawn(|| bits(server, r))).collect();
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    })
}

/// Whether to run tests of video. CI must.
fn has_ffmpeg() -> bool {
    let found = jumar_media::ffmpeg_version().is_ok();
    assert!(found || std::env::var_os("CI").is_none(), "CI needs ffmpeg");
    if !found {
        eprintln!("skipped: video needs ffmpeg");
    }
    found
}
