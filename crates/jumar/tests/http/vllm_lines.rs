//! Command lines that were written for `vllm serve`, pasted into a shell.

use std::process::Command;

use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, Server, call, fixture, variant, with};
use crate::{chat, completion, says, text};

/// Runs `line` with `vllm` standing for our binary, and `$MODEL` for a fixture.
fn pasted(model: &str, line: &str) -> Command {
    let mut shell = Command::new("sh");
    let script = format!("vllm() {{ exec \"$JUMAR\" \"$@\" --port 0 --threads 1; }}\n{line}");
    shell.arg("-c").arg(script).env_remove("JUMAR_API_KEY").env_remove("VLLM_API_KEY");
    shell.env("JUMAR", env!("CARGO_BIN_EXE_jumar")).env("MODEL", fixture(model));
    shell
}

#[test]
fn a_line_for_a_quantized_model_serves_and_lists_what_it_ignores() {
    let line = r#"
        vllm serve $MODEL --host 127.0.0.1 --port 8000 --served-model-name old \
          --served_model_name team/Qwen3-8B qwen --quantization ascend --trust-remote-code \
          --enable-expert-parallel --swap-space 0.1 --scheduling-policy priority \
          --tensor-parallel-size 2 --data-parallel-size 2 --data-parallel-size-local 2 \
          --data-parallel-start-rank 0 --data-parallel-address 127.0.0.1 \
          --data-parallel-rpc-port 13389 -pp 1 --distributed_executor_backend "mp" \
          --max-model-len 1K --max-num-seqs=16 --max-num-batched-tokens 16384 --block-size 128 \
          --gpu-memory-utilization 0.9 --no-enable-prefix-caching --enable-chunked-prefill \
          --additional-config '{"ascend_scheduler_config": {"enabled": false}}' \
          --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' -O3 --async-scheduling \
          --speculative-config '{"method": "eagle3", "model": "/draft", "enforce_eager": true}' \
          --safetensors-load-strategy prefetch --model-loader-extra-config '{"num_threads": 8}' \
          --no-disable-hybrid-kv-cache-manager --api-server-count 1 --enforce-eager \
          --profiler-config '{"profiler": "torch"}' --tokenizer-mode auto --runner generate \
          --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"#;
    let server = Server::spawn(pasted("qwen2_static", line));
    let models = server.get("/v1/models").ok()["data"].take();
    assert_eq!([&models[0]["id"], &models[1]["id"]], ["team/Qwen3-8B", "qwen"]);
    assert_eq!(models[0]["max_model_len"], 1024);
    server.ask(&chat(json!({"model": "qwen"})));

    let log = server.log();
    let ignored = log.lines().find(|line| line.contains("ignoring")).unwrap();
    for flag in ["--additional-config", "--enforce-eager", "--speculative-config with eagle3"] {
        assert!(ignored.contains(flag), "{ignored}");
    }
}

#[test]
fn a_line_for_a_vision_model_takes_dotted_keys() {
    let line = r#"
        export ASCEND_RT_VISIBLE_DEVICES=4,5
        vllm serve --model $MODEL -tp 1 --dtype float16 --max_model_len=-1 --load-format auto \
          --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video=0 --mm-processor-cache-gb 0 \
          --kv-cache-dtype bfloat16 --mm-encoder-tp-mode data --compilation_config.cudagraph_capture_sizes '[1, 2]' \
          --device cpu --speculative_config.method ngram --speculative_config.num_speculative_tokens 3"#;
    let server = Server::spawn(pasted("qwen2_5_vl", line));
    let image = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]);
    let reply = server.post(CHAT, &chat(json!({"messages": [says("user", image)]})));
    assert!(reply.status == 400 && reply.body.contains("--limit-mm-per-prompt"), "{}", reply.body);
}

#[test]
fn overrides_and_a_template_take_effect() {
    let line = r#"
        vllm serve $MODEL --max-model-len 4096 --hf-overrides '{"max_position_embeddings": 4096}' \
          --chat-template '{{ greeting }}, {{ messages[0].content }}' \
          --default-chat-template-kwargs.greeting Hello --limit-mm-per-prompt image=5,video=5"#;
    let server = Server::spawn(pasted("llama", line));
    assert_eq!(server.get("/v1/models").ok()["data"][0]["max_model_len"], 4096);
    assert_eq!(server.rendered(&json!({"messages": [says("user", "camp")]})), "Hello, camp");
}

#[test]
fn a_line_from_gpustack_starts() {
    let line = r#"
        vllm serve $MODEL --disable-access-log-for-endpoints /metrics --max-log-len=100 \
          --download-dir=/nowhere --media-io-kwargs '{"video":{"num_frames":-1}}' \
          --cudagraph-capture-sizes 1 2 4 -asc 1 --tokenizer $MODEL/ --hf-token \
          --structured-outputs-config.backend xgrammar --served-model qwen"#;
    let server = Server::spawn(pasted("qwen3_vl", line));
    assert_eq!(server.get("/v1/models").ok()["data"][0]["id"], "qwen");
}

#[test]
fn a_yaml_file_sets_flags_and_the_command_line_overrides_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let settings =
        "max-model-len: 128\nmax_logprobs: 2\nenforce-eager: true\nserved-model-name: [a, b]";
    std::fs::write(&file, format!("model: {}\n{settings}", fixture("llama").display())).unwrap();
    let started = |line| {
        let mut command = pasted("qwen2", line);
        command.env("FILE", file.path());
        Server::spawn(command)
    };
    let server = started("vllm serve --max-model-len 64 --config $FILE");
    let card = server.get("/v1/models").ok()["data"][1].take();
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!("b"), &json!(64)));
    server.ask(&completion(json!({"logprobs": 2})));
    server.post(COMPLETIONS, &completion(json!({"logprobs": 3}))).refused("logprobs");
    assert!(server.log().contains("loaded llama") && !server.log().contains("Daemon"));
    assert!(started("vllm serve $MODEL --config $FILE").log().contains("loaded qwen2"));
}

#[test]
fn the_tokenizer_and_its_template_may_come_from_another_folder() {
    let other = tempfile::tempdir().unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixture("qwen3").join(file), other.path().join(file)).unwrap();
    }
    std::fs::write(other.path().join("chat_template.jinja"), "Say {{ messages[0].content }}")
        .unwrap();
    let server = Server::start(fixture("qwen3"), &["--tokenizer", other.path().to_str().unwrap()]);
    assert_eq!(server.rendered(&json!({"messages": [says("user", "camp")]})), "Say camp");
}

#[test]
fn the_download_dir_is_the_cache() {
    let cache = tempfile::tempdir().unwrap();
    let (root, commit) = (cache.path().join("models--team--tiny"), "0".repeat(40));
    std::fs::create_dir_all(root.join("snapshots")).unwrap();
    std::os::unix::fs::symlink(fixture("qwen2"), root.join("snapshots").join(&commit)).unwrap();
    let line = format!("vllm serve team/tiny --revision {commit} --download-dir \"$CACHE\"");
    let mut command = pasted("qwen2", &line);
    command.env("CACHE", cache.path()).env("HF_HUB_OFFLINE", "1").env_remove("VLLM_USE_MODELSCOPE");
    let server = Server::spawn(command);
    assert!(server.log().contains("using team/tiny from the cache"));

    let mut download = crate::support::jumar();
    download
        .args(["download", "team/tiny", "--revision", &commit])
        .env("HF_HUB_CACHE", cache.path());
    let folder = download.env("HF_HUB_OFFLINE", "1").output().unwrap().stdout;
    let expected = root.join("snapshots").join(commit);
    assert_eq!(String::from_utf8(folder).unwrap(), format!("{}\n", expected.display()));
}

#[test]
fn an_overridden_generation_config_is_the_default_of_requests() {
    let greedy = variant("qwen2", "generation_config.json", json!({"do_sample": false}));
    let open = json!({"prompt": "hi", "max_tokens": 40, "ignore_eos": true, "seed": 1});
    let sampling = json!({
        "temperature": 1.6, "top_k": 5, "presence_penalty": 1.5, "frequency_penalty": -0.5,
    });
    let overrides = with(&sampling, json!({"max_new_tokens": 30})).to_string();
    for whose in ["auto", "vllm"] {
        let flags = ["--generation-config", whose, "--override-generation-config", &overrides];
        let [plain, overridden] = [&flags[..2], &flags].map(|it| Server::start(greedy.path(), it));
        let spelled = with(&with(&open, sampling.clone()), json!({"max_tokens": 30}));
        assert_eq!(text(&overridden.ask(&open)), text(&plain.ask(&spelled)), "{whose}");
    }
}

#[test]
fn vllms_key_is_required() {
    let line = "export VLLM_API_KEY=rope\nvllm serve $MODEL --allowed-media-domains a.example --device auto";
    let server = Server::spawn(pasted("llama", line));
    let keyed =
        call(&server.address, "GET", "/v1/models", &[["authorization", "Bearer rope"]], b"");
    assert_eq!([server.get("/v1/models").status, keyed.status], [401, 200]);
}

#[test]
fn a_seed_repeats_a_run_but_not_a_request() {
    let request = with(&completion(json!({"max_tokens": 30})), json!({"temperature": 2}));
    let run = |seed: u32| {
        let server = Server::spawn(pasted("llama", &format!("vllm serve $MODEL --seed {seed}")));
        [(); 2].map(|()| text(&server.ask(&request)).to_owned())
    };
    let first = run(1024);
    assert!(first == run(1024) && first != run(1025) && first[0] != first[1]);
}

#[test]
fn what_would_change_results_or_topology_is_refused_by_name() {
    let refusal = |flags: &str| {
        let output = pasted("llama", &format!("vllm serve $MODEL {flags}")).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let flags = [
        "--data-parallel-rank 1",
        "--ec-transfer-config {}",
        "--convert classify",
        "--load-format sharded_state",
        "--tokenizer-mode mistral",
        "--distributed-executor-backend ray",
    ];
    let all = refusal(&flags.join(" "));
    for flag in flags {
        assert!(all.contains(flag.split(' ').next().unwrap()), "{flag} is not in: {all}");
    }
    assert!(refusal("-dp 4 --data-parallel-size-local 2").contains("--data-parallel-size-local 2"));
    assert!(refusal("-dp 4 -dpr 2").contains("--data-parallel-start-rank 2"));
    assert!(refusal("--headless").contains("--headless"));
    assert!(refusal("--request-timeout 0").contains("--request-timeout"));
    for (flags, word) in [
        ("--wombat_gb 4", "--wombat-gb"),
        ("--tokenizer /no/such/folder", "--tokenizer"),
        ("--hf-config-path other/model", "--hf-config-path"),
        ("--otlp-traces-endpoint ftp://collector", "--otlp-traces-endpoint"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--override-generation-config.num_beams 4", "num_beams"),
        ("--override-generation-config.top_p 7", "--override-generation-config: top_p"),
    ] {
        let message = refusal(flags);
        assert!(message.contains(word), "{message}");
    }
}

#[test]
fn help_and_completions_offer_only_what_works() {
    for command in ["serve --help", "completions bash", "completions zsh", "completions fish"] {
        let output = crate::support::jumar().args(command.split(' ')).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.contains("tensor-parallel-size") && !text.contains("enforce-eager"), "{text}");
    }
}
