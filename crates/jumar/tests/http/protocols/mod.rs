//! MindIE's routes: vLLM's, TGI's, Triton's and its own, its dialect of OpenAI's, and management.

mod answers;
mod discovery;
mod endings;
mod framing;
mod salts;
mod spellings;
mod status;

use serde_json::{Value, json};

use crate::support::{ConfigFile, Reply, Server, call, fixture, spare_port};

const PROMPT: &str = "The rope was frozen";
const TRITON: &str = "/v2/models/tiny/generate";
const TRITON_STREAM: &str = "/v2/models/tiny/generate_stream";
const TRITON_INFER: &str = "/v2/models/tiny/infer";
const STOP_INFER: &str = "/v2/models/tiny/stopInfer";

/// `flags`, for a model that is called `tiny` and speaks `dialect`.
fn speaking<'a>(dialect: &'a str, flags: &[&'a str]) -> Vec<&'a str> {
    [&["--served-model-name", "tiny", "--dialect", dialect], flags].concat()
}

/// A body that TGI's, Triton's and the native routes all take.
fn asking(parameters: Value) -> Value {
    json!({"inputs": PROMPT, "text_input": PROMPT, "parameters": parameters})
}

/// The part of a `body` for several protocols that the route at `path` takes.
fn for_route(path: &str, body: &Value) -> Value {
    let is_flat = path.starts_with("/v1/") || path == "/generate" && !body["prompt"].is_null();
    let mut members = body.as_object().unwrap().clone();
    members.retain(|name, _| match is_flat {
        true => name != "parameters",
        false => ["inputs", "text_input", "parameters", "stream", "id"].contains(&name.as_str()),
    });
    members.into()
}

/// The tiny Llama under a MindIE file that has these members in its `ServerConfig`.
fn configured(server: Value) -> Server {
    ConfigFile::new(fixture("llama"), json!({"server": server})).serve(&[])
}

/// A management listener on a port that was free a moment ago.
struct Management(String);

impl Management {
    fn new() -> Self {
        Self(spare_port().to_string())
    }

    fn get(&self, path: &str, headers: &[[&str; 2]]) -> Reply {
        call(&format!("127.0.0.1:{}", self.0), "GET", path, headers, b"")
    }
}

impl Reply {
    /// The values of a stream in any of the framings, apart from OpenAI's `[DONE]`.
    #[track_caller]
    fn values(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        let frames = self.body.split(['\0', '\n']).map(|frame| frame.trim_start_matches("data:"));
        let texts = frames.filter(|text| !["", " [DONE]"].contains(text));
        texts.map(|text| serde_json::from_str(text).unwrap()).collect()
    }

    /// The message of an error in MindIE's or TGI's shape.
    #[track_caller]
    fn flat_error(&self, status: u16, kind: &str) -> String {
        let error: Value = serde_json::from_str(&self.body).unwrap();
        assert_eq!((self.status, &error["error_type"]), (status, &json!(kind)), "{error}");
        error["error"].as_str().unwrap().to_owned()
    }
}
