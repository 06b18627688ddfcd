//! What the operator decides about the HTTP interface.

use std::time::Duration;

use crate::dialect::Dialect;
use crate::otlp::Collector;

/// How the server presents itself.
#[derive(Clone)]
pub struct Settings {
    /// The names that requests may call the model by. The first is the default.
    pub model_names: Vec<String>,
    /// The path under which a proxy publishes the server, such as `/llm`. It has no final slash.
    pub root_path: Option<String>,
    /// Where the spans of requests go.
    pub traces: Option<Collector>,
    /// How long new requests are still served after probes have begun to say that it is stopping.
    pub shutdown_delay: Duration,
    /// How long requests in progress may go on after shutdown has begun.
    pub drain_timeout: Duration,
    /// Whose errors, defaults and shapes to give where servers disagree.
    pub dialect: Dialect,
    /// Each event of a stream has all the text so far, and not only what is new.
    pub full_text: bool,
    /// The longest that a request may wait for its first token, and for each further one.
    pub token_timeout: Option<Duration>,
    /// The longest from a request's arrival to its last token.
    pub e2e_timeout: Option<Duration>,
    /// The longest silence in a stream of OpenAI's or Anthropic's routes. `None` leaves it unbroken.
    pub sse_keep_alive: Option<Duration>,
    /// A lower limit on bodies than the memory plan's.
    pub max_body_bytes: Option<u64>,
    /// Each request gets a line in the log.
    pub logs_requests: bool,
    /// What the status routes report.
    pub deployment: Deployment,
}

/// Facts that the status routes report and the engine does not know. They change no behaviour.
#[derive(Clone, Debug)]
pub struct Deployment {
    /// The model's folder.
    pub weight_path: String,
    /// The type of its weights, as PyTorch names it.
    pub dtype: String,
    /// The kind of device that it runs on.
    pub device: String,
    /// Devices for each replica.
    pub world_size: usize,
    /// MindIE's `npuMemSize`: the KV cache in GiB, or -1 if it was sized automatically.
    pub npu_mem_size: i64,
    /// MindIE's `cpuMemSize`: the swap space in GiB.
    pub cpu_mem_size: u64,
    /// MindIE's `prefillPolicyType` and `decodePolicyType`.
    pub policy_types: [u8; 2],
}

impl Settings {
    /// The defaults, for a model with these names.
    pub fn new(model_names: Vec<String>) -> Self {
        Self {
            model_names,
            root_path: None,
            traces: None,
            shutdown_delay: Duration::ZERO,
            drain_timeout: Duration::from_secs(120),
            dialect: Dialect::default(),
            full_text: false,
            token_timeout: None,
            e2e_timeout: None,
            sse_keep_alive: Some(Duration::from_secs(10)),
            max_body_bytes: None,
            logs_requests: true,
            deployment: Deployment::default(),
        }
    }
}

impl Default for Deployment {
    fn default() -> Self {
        Self {
            weight_path: String::new(),
            dtype: "auto".into(),
            device: "cpu".into(),
            world_size: 1,
            npu_mem_size: -1,
            cpu_mem_size: 0,
            policy_types: [0; 2],
        }
    }
}
