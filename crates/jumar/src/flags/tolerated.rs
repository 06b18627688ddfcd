//! The flags of `vllm serve` that have nothing to set here.
//!
//! One that only tunes vLLM is ignored. One that would change a result, or the shape of a
//! deployment, is refused. So is any flag that is neither here nor ours, as unknown.

/// Switches that are ignored, as are their `--no-` forms.
pub const SWITCHES: &[&str] = &[
    "async-scheduling",
    "disable-cascade-attn",
    "disable-custom-all-reduce",
    "disable-frontend-multiprocessing",
    "disable-hybrid-kv-cache-manager",
    "disable-log-requests",
    "disable-log-stats",
    "disable-mm-preprocessor-cache",
    "disable-uvicorn-access-log",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-log-requests",
    "enable-prompt-tokens-details",
    "enable-reasoning",
    "enable-request-id-headers",
    "enforce-eager",
    "skip-mm-profiling",
    "trust-remote-code",
];

/// Flags that are ignored, with their values.
pub const TUNING: &[&str] = &[
    "additional-config",
    "api-server-count",
    "compilation-config",
    "data-parallel-address",
    "data-parallel-rpc-port",
    "guided-decoding-backend",
    "long-prefill-token-threshold",
    "max-seq-len-to-capture",
    "mm-encoder-tp-mode",
    "mm-processor-cache-gb",
    "mm-processor-cache-type",
    "model-loader-extra-config",
    "num-scheduler-steps",
    "profiler-config",
    "safetensors-load-strategy",
    "uvicorn-log-level",
];

const ONE_HOST: &str = "replicas on several hosts are separate servers behind a router";
const BY_TENSOR: &str = "split the model with --tensor-parallel-size";
const GENERATES: &str = "jumar only generates text";

/// Flags that are refused unless they have one of these values, and why.
pub const RESTRICTED: &[(&str, &[&str], &str)] = &[
    ("chat-template-content-format", &["auto"], "the template itself shows which it takes"),
    ("data-parallel-rank", &[], ONE_HOST),
    ("data-parallel-start-rank", &["0"], ONE_HOST),
    ("decode-context-parallel-size", &["1"], BY_TENSOR),
    ("distributed-executor-backend", &["mp", "uni"], "for several hosts, start it under mpiexec"),
    ("kv-transfer-config", &[], "one server does both prefill and decode"),
    ("load-format", &["auto", "hf", "safetensors"], "give the folder of a whole checkpoint"),
    ("lora-modules", &[], "merge the adapter into the weights"),
    ("pipeline-parallel-size", &["1"], BY_TENSOR),
    ("prefill-context-parallel-size", &["1"], BY_TENSOR),
    ("runner", &["auto", "generate"], GENERATES),
    ("ssl-ciphers", &[], "only modern suites are offered"),
    ("task", &["auto", "generate"], GENERATES),
    ("tokenizer-mode", &["auto", "hf", "slow"], "the model's tokenizer.json is used"),
];

/// Switches that are refused, and why. Their `--no-` forms are ignored.
pub const REFUSED: &[(&str, &str)] = &[
    ("enable-lora", "merge the adapter into the weights"),
    ("enable-ssl-refresh", "certificates are read once, so restart to renew them"),
    ("headless", ONE_HOST),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_under_its_fate() {
        let manual = include_str!("../../../../docs/flags.md");
        let under = |heading: &str| {
            let section = manual.split("\n#").find(|section| section.contains(heading)).unwrap();
            move |flag: &&str| section.contains(&format!("`--{flag}`"))
        };
        assert!(SWITCHES.iter().chain(TUNING).all(under("These are ignored")));
        let refused =
            RESTRICTED.iter().map(|flag| &flag.0).chain(REFUSED.iter().map(|flag| &flag.0));
        assert!(refused.into_iter().all(under("These are refused")));
    }
}
