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

/// Flags that are ignored for one reason.
struct Ignored {
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual's table gives it"))]
    because: &'static str,
    /// Those that take nothing. Their `--no-` forms are ignored too.
    switches: &'static str,
    /// Those that take one value.
    values: &'static str,
    /// Those that take any number of values.
    lists: &'static str,
}

const IGNORED: &[Ignored] = &[
    Ignored {
        because: "It is always on",
        switches: "enable-auto-tool-choice enable-chunked-prefill enable-prompt-tokens-details
            enable-reasoning enable-request-id-headers enable-server-load-tracking
            enable-ssl-refresh enable-tokenizer-info-endpoint
            exclude-tools-when-tool-choice-none interleave-mm-strings trust-request-mm-kwargs",
        values: "",
        lists: "",
    },
    Ignored {
        because: "No code from a model's folder or a request is run",
        switches: "trust-remote-code trust-request-chat-template",
        values: "code-revision model-impl scheduler-cls worker-cls",
        lists: "",
    },
    Ignored {
        because: "The [log, metrics and traces](monitoring.md) and `--profile` take its place",
        switches:
            "aggregate-engine-logging cudagraph-metrics disable-log-requests disable-log-stats
            disable-uvicorn-access-log enable-layerwise-nvtx-tracing enable-log-deltas
            enable-log-outputs enable-log-requests enable-logging-iteration-details
            enable-mfu-metrics enable-per-request-metrics
            fail-on-environ-validation jit-monitor-verbose kv-cache-metrics log-error-stack
            ray-workers-use-nsight use-tqdm-on-load",
        values: "custom-histogram-buckets disable-access-log-for-endpoints fingerprint-mode
            fingerprint-value jit-monitor-mode kv-cache-metrics-sample log-config-file
            logging-config max-log-len per-request-spec-decode-metrics
            profiler-config show-hidden-metrics-for-version uvicorn-log-level watchdog-config",
        lists: "collect-detailed-traces",
    },
    Ignored {
        because: "It tunes a feature that is refused or absent",
        switches: "allow-deprecated-quantization cohere-is-reasoning-model
            disable-hybrid-kv-cache-manager disable-sliding-window enable-cumem-allocator
            enable-fault-tolerance enable-flash-late-interaction enable-hc-sp
            enable-lora-embedding-modules enable-mamba-cache-stochastic-rounding
            enable-mamba-shared-prefix-checkpoint enable-mixed-moe-lora-format
            enable-moe-shared-loras enable-nccl-comm-suspend enable-sleep-mode
            enable-tower-connector-lora fully-sharded-loras kv-sharing-fast-prefill
            mm-encoder-fp8-scale-save-every-wrap sleep-mode-offload-cudagraph specialize-active-lora
            swa-bounded-replay use-replayssm",
        values: "anthropic-disabled-thinking-effort cohere-format
            data-parallel-supervisor-port
            dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s
            dp-supervisor-probe-timeout-s elastic-ep-max-dp-size endpoint-plugin-stop-timeout
            engram-config fault-tolerance-config gdn-prefill-backend kda-decode-backend
            kda-prefill-backend lora-split-k-reduction mamba-backend mamba-block-size
            mamba-cache-dtype mamba-cache-philox-rounds mamba-prefill-backend mamba-ssm-cache-dtype
            mamba-ssu-algorithm max-async-kv-loads-per-step max-expert-lora-rank
            max-lora-cls-labels max-num-inflight-kv-loads
            mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin
            mm-encoder-fp8-scale-save-path pp-microbatch-min-tokens prefix-cache-retention-interval
            replayssm-buffer-len sleep-mode-backend sparse-indexer-topk-backend
            video-pruning-method",
        lists: "sleep-preserve-parameter-names",
    },
    Ignored {
        because: "It tunes the HTTP server, which has [its own limits](api.md)",
        switches: "disable-fastapi-docs disable-frontend-multiprocessing enable-offline-docs",
        values: "api-server-count h11-max-header-count h11-max-incomplete-event-size
            max-tokenize-tokens renderer-num-workers stream-interval",
        lists: "",
    },
    Ignored {
        because: "It tunes loading",
        switches: "release-weight-page-cache shuffle-safetensors-files",
        values: "max-parallel-loading-workers model-loader-extra-config pt-load-map-location
            safetensors-load-strategy safetensors-prefetch-block-size
            safetensors-prefetch-num-threads",
        lists: "ignore-patterns",
    },
    Ignored {
        because: "It tunes the vision tower",
        switches: "disable-chunked-mm-input disable-mm-preprocessor-cache
            enable-multimodal-encoder-data-parallel mm-device-do-normalize skip-mm-profiling",
        values: "encoder-cache-size mm-encoder-attn-backend mm-encoder-tp-mode mm-hasher-algorithm
            mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type mm-processor-device
            mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb mm-tensor-ipc",
        lists: "",
    },
    Ignored {
        because: "It tunes the links between ranks",
        switches: "dcp-q-replicate disable-custom-all-reduce disable-nccl-for-dp-synchronization
            enable-batch-sharded-sampling enable-dbo enable-ep-weight-filter
            enable-shm-tensor-arena numa-bind",
        values: "all2all-backend all2all-timeout-seconds cpu-distributed-timeout-seconds
            data-parallel-coordinator-startup-timeout-seconds
            cp-kv-cache-interleave-size dcp-comm-backend dcp-kv-cache-interleave-size
            dbo-decode-token-threshold dbo-prefill-token-threshold
            dbo-schedule dp-sync-interval expert-placement-strategy ubatch-size",
        lists: "numa-bind-cpus numa-bind-nodes",
    },
    Ignored {
        because: "It tunes kernels or graph capture",
        switches: "disable-cascade-attn enable-flashinfer-autotune enforce-eager monokernel
            use-fp64-gumbel",
        values: "attention-backend attention-config compilation-config guided-decoding-backend
            ir-op-priority kernel-config linear-backend max-cudagraph-capture-size
            max-seq-len-to-capture moe-backend optimization-level performance-mode",
        lists: "cuda-graph-sizes cudagraph-capture-sizes",
    },
    Ignored {
        because: "It tunes the scheduler or the cache",
        switches: "async-scheduling enable-extensible-kv-cache enable-prefill-hold
            long-prefill-token-threshold-adaptive scheduler-reserve-full-isl use-v2-block-manager",
        values: "async-scheduling-depth cache-aware-admission-threshold
            cache-aware-admission-window cpu-offload-gb
            long-prefill-token-threshold max-long-partial-prefills max-num-active-seqs
            max-num-partial-prefills max-num-scheduled-tokens num-gpu-blocks-override
            num-scheduler-steps offload-backend offload-group-size offload-num-in-group
            offload-prefetch-step preemption-mode prefill-hold-max-wait prefill-hold-ttft-weight
            prefill-schedule-interval prefix-caching-hash-algo prefix-match-unit watermark",
        lists: "cpu-offload-params offload-params",
    },
];

/// Flags that are refused, and why. The `--no-` form of each is ignored.
const REFUSED: &[(&str, &str)] = &[
    (
        "data-parallel-rank data-parallel-hybrid-lb data-parallel-external-lb
          data-parallel-multi-port-external-lb",
        "a model serves on one port, so run one command on each host, with \
         --data-parallel-size-local and --data-parallel-start-rank",
    ),
    (
        "headless-client-handshake-address enable-elastic-ep",
        "replicas on several hosts are separate servers behind a router",
    ),
    (
        "ec-transfer-config ec-manager-config mm-encoder-only
          mm-tensor-refs-config enable-prompt-token-ids enable-scale-out tokens-only",
        "a server takes whole requests, and only KV blocks pass between servers",
    ),
    (
        "kv-events-config ec-events-config",
        "no cache events are published, so route by the prompt instead",
    ),
    ("device-ids", "choose the first card with --device"),
    ("diffusion-config", "text is generated token by token"),
    ("pooler-config", "the model's folder says how it pools"),
    (
        "weight-transfer-config model-share-config checkpoint-prepare-on-startup",
        "weights are read once, from the model's folder",
    ),
    ("skip-tokenizer-init", "a tokenizer is always loaded"),
    ("reasoning-config reasoning-effort-map", "the template itself shows how the model thinks"),
    ("default-mm-loras", "a request names its adapter in its model field"),
    ("lora-target-modules", "an adapter is applied whole, or refused"),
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
    ("uds grpc grpc-port", "jumar serves HTTP on a TCP port, so put a proxy in front"),
    ("ssl-ciphers", "only modern suites are offered"),
];

/// Flags that are refused unless they have one of these values, and why.
const RESTRICTED: &[(&str, &[&str], &str)] = &[
    ("distributed-executor-backend", &["mp", "uni"], "for several hosts, give --nnodes"),
    ("data-parallel-backend", &["mp"], "for several hosts, give --nnodes"),
    ("lora-dtype", &["auto"], "adapters are kept in the format that suits the device"),
    ("convert", &["auto", "none"], "the model's folder says how it pools"),
    ("load-format", &["auto", "hf", "safetensors"], "give the folder of a whole checkpoint"),
    ("config-format", &["auto", "hf"], "the model's config.json is used"),
    (
        "tokenizer-mode",
        &["auto", "hf", "slow", "deepseek_v32"],
        "the model's own tokenizer is used",
    ),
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
    for group in IGNORED {
        add(group.switches, Fate::Ignored(Takes::Nothing), true);
        add(group.values, Fate::Ignored(Takes::Value), false);
        add(group.lists, Fate::Ignored(Takes::List), false);
    }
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

    const MANUAL: &str = include_str!("../../../../docs/flags.md");

    /// Checks that the manual has exactly this table, and otherwise prints the one to paste there.
    #[track_caller]
    fn assert_in_manual<const N: usize>(
        heading: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) {
        let line = |cells: String| format!("| {cells} |\n").replace("|  |", "| |");
        let top = [heading, ["---"; N]].map(|cells| cells.join(" | "));
        let table: String =
            top.into_iter().chain(rows.map(|cells| cells.join(" | "))).map(line).collect();
        let mut paragraphs = MANUAL.split("\n\n").map(str::trim_end);
        assert!(
            paragraphs.any(|text| text == table.trim_end()),
            "docs/flags.md should have:\n{table}"
        );
    }

    fn flags(names: &str) -> String {
        let mut names: Vec<_> = names.split_whitespace().collect();
        names.sort();
        names.iter().map(|name| format!("`--{name}`")).collect::<Vec<_>>().join(", ")
    }

    /// A reason as a sentence of the manual, with its flags set as code.
    fn sentence(why: &str) -> String {
        let word =
            |word: &str| if word.starts_with("--") { format!("`{word}`") } else { word.into() };
        let mut text = why.split(' ').map(word).collect::<Vec<_>>().join(" ");
        if !text.starts_with("jumar") {
            text[..1].make_ascii_uppercase();
        }
        text + "."
    }

    #[test]
    fn the_manuals_table_of_ignored_flags_is_current() {
        let row = |group: &Ignored| {
            [group.because.into(), flags(&[group.switches, group.values, group.lists].join(" "))]
        };
        assert_in_manual(["Because", "Flags"], IGNORED.iter().map(row));
    }

    #[test]
    fn the_manuals_table_of_refused_flags_is_current() {
        let always =
            REFUSED.iter().map(|(names, why)| [flags(names), String::new(), sentence(why)]);
        let unless = RESTRICTED.iter().map(|(names, allowed, why)| {
            [flags(names), format!("`{}`", allowed.join("`, `")), sentence(why)]
        });
        assert_in_manual(["Flag", "Unless it is", "Why"], always.chain(unless));
    }

    #[test]
    fn the_manual_explains_each_synonym() {
        let section = MANUAL.split("\n#").find(|section| section.contains("These work")).unwrap();
        for (name, _) in SYNONYMS {
            assert!(section.contains(&format!("`--{name}`")), "--{name} is not explained");
        }
    }
}
