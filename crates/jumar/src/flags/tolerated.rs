//! The flags of `vllm serve` that are not flags of ours, and the fate of each.
//!
//! One that only tunes or logs is ignored. One that would change a result, or the shape of a
//! deployment, is refused. So is any flag that is neither here nor ours, as unknown.

use std::collections::BTreeMap;

/// What becomes of a flag.
#[derive(Clone, Copy)]
pub enum Fate {
    /// clap parses it.
    Ours,
    /// It is the `--no-` form of a switch of ours that is off by default.
    Negation,
    /// It stands for this flag of ours, which may come with a key or a value.
    Synonym(&'static str),
    Ignored(Takes),
    /// It is refused for this reason.
    Refused(&'static str),
    /// It is ignored with one of these values, and is otherwise refused for this reason.
    Restricted(&'static [&'static str], &'static str),
}

/// What follows a flag.
#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    Value,
    List,
}

pub const SHORT_FORMS: &[(&str, &str)] = &[
    ("-O", "optimization-level"),
    ("-ac", "attention-config"),
    ("-asc", "api-server-count"),
    ("-cc", "compilation-config"),
    ("-dc", "diffusion-config"),
    ("-dcp", "decode-context-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-dpa", "data-parallel-address"),
    ("-dpb", "data-parallel-backend"),
    ("-dpe", "data-parallel-external-lb"),
    ("-dph", "data-parallel-hybrid-lb"),
    ("-dpl", "data-parallel-size-local"),
    ("-dpm", "data-parallel-multi-port-external-lb"),
    ("-dpn", "data-parallel-rank"),
    ("-dpp", "data-parallel-rpc-port"),
    ("-dpr", "data-parallel-start-rank"),
    ("-ep", "enable-expert-parallel"),
    ("-n", "nnodes"),
    ("-pcp", "prefill-context-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-r", "node-rank"),
    ("-sc", "speculative-config"),
    ("-tp", "tensor-parallel-size"),
];

const SYNONYMS: &[(&str, &str)] = &[
    ("device-memory-utilization", "--gpu-memory-utilization"),
    ("language-model-only", r#"--limit-mm-per-prompt={"image": 0, "video": 0}"#),
    ("shutdown-timeout", "--drain-timeout"),
    ("spec-method", "--speculative-config.method"),
    ("spec-model", "--speculative-config.model"),
    ("spec-tokens", "--speculative-config.num_speculative_tokens"),
];

/// Switches that are ignored, as are their `--no-` forms.
const IGNORED_SWITCHES: &str = "
    aggregate-engine-logging allow-deprecated-quantization async-scheduling
    cohere-is-reasoning-model cudagraph-metrics dcp-q-replicate disable-cascade-attn
    disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
    disable-frontend-multiprocessing disable-hybrid-kv-cache-manager disable-log-requests
    disable-log-stats disable-mm-preprocessor-cache disable-nccl-for-dp-synchronization
    disable-sliding-window disable-uvicorn-access-log enable-auto-tool-choice
    enable-batch-sharded-sampling enable-chunked-prefill enable-cumem-allocator enable-dbo
    enable-ep-weight-filter enable-eplb enable-extensible-kv-cache enable-fault-tolerance
    enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp
    enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs enable-log-requests
    enable-logging-iteration-details enable-lora-embedding-modules
    enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint
    enable-mfu-metrics enable-mixed-moe-lora-format enable-moe-shared-loras
    enable-multimodal-encoder-data-parallel enable-nccl-comm-suspend enable-offline-docs
    enable-per-request-metrics enable-prefill-hold enable-prompt-tokens-details enable-reasoning
    enable-request-id-headers enable-server-load-tracking enable-shm-tensor-arena
    enable-sleep-mode enable-tokenizer-info-endpoint enable-tower-connector-lora enforce-eager
    exclude-tools-when-tool-choice-none fail-on-environ-validation fully-sharded-loras
    interleave-mm-strings jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill
    log-error-stack long-prefill-token-threshold-adaptive mm-device-do-normalize
    mm-encoder-fp8-scale-save-every-wrap monokernel numa-bind ray-workers-use-nsight
    release-weight-page-cache scheduler-reserve-full-isl shuffle-safetensors-files
    skip-mm-profiling sleep-mode-offload-cudagraph specialize-active-lora swa-bounded-replay
    trust-remote-code trust-request-chat-template trust-request-mm-kwargs use-fp64-gumbel
    use-replayssm use-tqdm-on-load use-v2-block-manager";

/// Flags that are ignored, with their value.
const IGNORED_VALUES: &str = "
    additional-config all2all-backend all2all-timeout-seconds anthropic-disabled-thinking-effort
    api-server-count async-scheduling-depth attention-backend attention-config
    cache-aware-admission-threshold cache-aware-admission-window code-revision cohere-format
    compilation-config cp-kv-cache-interleave-size cpu-distributed-timeout-seconds cpu-offload-gb
    custom-histogram-buckets data-parallel-address
    data-parallel-coordinator-startup-timeout-seconds data-parallel-rpc-port
    data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold
    dbo-schedule dcp-comm-backend dcp-kv-cache-interleave-size disable-access-log-for-endpoints
    distributed-timeout-seconds dp-supervisor-probe-failure-threshold
    dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s dp-sync-interval
    elastic-ep-max-dp-size encoder-cache-size endpoint-plugin-stop-timeout engram-config
    eplb-config expert-placement-strategy fault-tolerance-config fingerprint-mode
    fingerprint-value gdn-prefill-backend guided-decoding-backend h11-max-header-count
    h11-max-incomplete-event-size ir-op-priority jit-monitor-mode kda-decode-backend
    kda-prefill-backend kernel-config kv-cache-metrics-sample kv-offloading-backend
    kv-offloading-size linear-backend log-config-file logging-config long-prefill-token-threshold
    lora-dtype lora-split-k-reduction mamba-backend mamba-block-size mamba-cache-dtype
    mamba-cache-philox-rounds mamba-prefill-backend mamba-ssm-cache-dtype mamba-ssu-algorithm
    master-addr master-port max-async-kv-loads-per-step max-cpu-loras max-cudagraph-capture-size
    max-expert-lora-rank max-log-len max-logprobs max-long-partial-prefills max-lora-cls-labels
    max-lora-rank max-loras max-num-active-seqs max-num-inflight-kv-loads max-num-partial-prefills
    max-num-scheduled-tokens max-parallel-loading-workers max-seq-len-to-capture
    max-tokenize-tokens mm-encoder-attn-backend mm-encoder-fp8-scale-path
    mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path mm-encoder-tp-mode
    mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type
    mm-processor-device mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb mm-tensor-ipc
    model-impl model-loader-extra-config moe-backend num-gpu-blocks-override num-scheduler-steps
    offload-backend offload-group-size offload-num-in-group offload-prefetch-step
    optimization-level otlp-traces-endpoint per-request-spec-decode-metrics performance-mode
    pp-microbatch-min-tokens preemption-mode prefill-hold-max-wait prefill-hold-ttft-weight
    prefill-schedule-interval prefix-cache-retention-interval prefix-caching-hash-algo
    prefix-match-unit profiler-config pt-load-map-location renderer-num-workers
    replayssm-buffer-len safetensors-load-strategy safetensors-prefetch-block-size
    safetensors-prefetch-num-threads scheduler-cls show-hidden-metrics-for-version
    sleep-mode-backend sparse-indexer-topk-backend stream-interval ubatch-size uvicorn-log-level
    video-pruning-method watchdog-config watermark worker-cls";

/// Flags that are ignored, with all their values.
const IGNORED_LISTS: &str = "
    collect-detailed-traces cpu-offload-params cuda-graph-sizes cudagraph-capture-sizes
    ignore-patterns lora-target-modules numa-bind-cpus numa-bind-nodes offload-params
    sleep-preserve-parameter-names";

/// Flags that are refused, and why. The `--no-` form of each is ignored.
const REFUSED: &[(&str, &str)] = &[
    (
        "headless headless-client-handshake-address data-parallel-rank data-parallel-hybrid-lb
          data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep",
        "replicas on several hosts are separate servers behind a router",
    ),
    (
        "kv-transfer-config ec-transfer-config ec-manager-config mm-encoder-only
          mm-tensor-refs-config enable-prompt-token-ids enable-scale-out tokens-only",
        "one server does all of a request, from its text to its answer",
    ),
    (
        "kv-events-config ec-events-config",
        "no cache events are published, so route by the prompt instead",
    ),
    ("device-ids", "choose the first card with --device"),
    ("pooler-config diffusion-config", "jumar only generates text, token by token"),
    (
        "weight-transfer-config model-share-config checkpoint-prepare-on-startup",
        "weights are read once, from the model's folder",
    ),
    ("skip-tokenizer-init", "the model's own tokenizer is used"),
    ("reasoning-config reasoning-effort-map", "the template itself shows how the model thinks"),
    ("enable-lora lora-modules default-mm-loras", "merge the adapter into the weights"),
    (
        "quantization-config kv-cache-dtype-skip-layers mm-encoder-attn-dtype",
        "choose formats with --quantization and --kv-cache-dtype",
    ),
    ("enable-prompt-embeds enable-mm-embeds", "a prompt is text, token ids, images and video"),
    (
        "enable-return-routed-experts return-sampling-mask aux-output-config enable-trace-replay",
        "a reply has only text, tokens and logprobs",
    ),
    (
        "masked-token-ids watermark-config",
        "only the request and the generation config steer sampling",
    ),
    (
        "enable-force-include-usage return-tokens-as-token-ids tool-strict-level",
        "each request asks for this itself",
    ),
    ("max-num-queued-reqs max-num-queued-tokens", "limit the queue with --max-waiting-requests"),
    (
        "middleware logits-processors tool-server tool-parser-plugin reasoning-parser-plugin
          io-processor-plugin model-class-overrides worker-extension-cls",
        "there are no plugins",
    ),
    (
        "uds grpc grpc-port root-path",
        "jumar serves HTTP at the root of a TCP port, so put a proxy in front",
    ),
    ("ssl-ciphers", "only modern suites are offered"),
    ("enable-ssl-refresh", "certificates are read once, so restart to renew them"),
];

/// Flags that are refused unless they have one of these values, and why.
const RESTRICTED: &[(&str, &[&str], &str)] = &[
    (
        "data-parallel-start-rank",
        &["0"],
        "replicas on several hosts are separate servers behind a router",
    ),
    (
        "pipeline-parallel-size decode-context-parallel-size prefill-context-parallel-size",
        &["1"],
        "split the model with --tensor-parallel-size",
    ),
    ("distributed-executor-backend", &["mp", "uni"], "for several hosts, start it under mpiexec"),
    ("data-parallel-backend", &["mp"], "for several hosts, start it under mpiexec"),
    ("nnodes", &["1"], "for several hosts, start it under mpiexec"),
    ("node-rank", &["0"], "for several hosts, start it under mpiexec"),
    ("runner task", &["auto", "generate"], "jumar only generates text"),
    ("convert", &["auto", "none"], "jumar only generates text"),
    ("load-format", &["auto", "hf", "safetensors"], "give the folder of a whole checkpoint"),
    ("config-format", &["auto", "hf"], "the model's config.json is used"),
    ("tokenizer-mode", &["auto", "hf", "slow"], "the model's own tokenizer is used"),
    ("chat-template-content-format", &["auto"], "the template itself shows which it takes"),
    ("response-role", &["assistant"], "a reply is always the assistant's"),
    ("video-pruning-rate", &["0", "0.0"], "shorten videos with --mm-processor-kwargs"),
    ("logprobs-mode", &["raw_logprobs"], "logprobs are the model's own, before any sampling rule"),
];

/// The fate of each of these flags, by its name without the dashes.
pub fn fates() -> BTreeMap<String, Fate> {
    let mut fates = BTreeMap::new();
    let mut add = |names: &str, fate, negatable: bool| {
        for name in names.split_whitespace() {
            fates.insert(name.to_owned(), fate);
            fates.extend(negatable.then(|| (format!("no-{name}"), Fate::Ignored(Takes::Nothing))));
        }
    };
    add(IGNORED_SWITCHES, Fate::Ignored(Takes::Nothing), true);
    add(IGNORED_VALUES, Fate::Ignored(Takes::Value), false);
    add(IGNORED_LISTS, Fate::Ignored(Takes::List), false);
    for (names, why) in REFUSED {
        add(names, Fate::Refused(why), true);
    }
    for (names, allowed, why) in RESTRICTED {
        add(names, Fate::Restricted(allowed, why), false);
    }
    for (name, meaning) in SYNONYMS {
        add(name, Fate::Synonym(meaning), meaning.contains('='));
    }
    fates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_under_its_fate() {
        let manual = include_str!("../../../../docs/flags.md");
        for (name, fate) in fates().iter().filter(|(name, _)| !name.starts_with("no-")) {
            let heading = match fate {
                Fate::Ignored(_) => "These are ignored",
                Fate::Refused(_) | Fate::Restricted(..) => "These are refused",
                _ => "These work",
            };
            let section = manual.split("\n#").find(|section| section.contains(heading)).unwrap();
            assert!(section.contains(&format!("`--{name}`")), "--{name} is not under {heading:?}");
        }
    }
}
