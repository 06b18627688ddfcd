//! A checkpoint whose weights spell out a fixed reply.
//!
//! Its one layer adds nothing, so each token's logits depend on that token alone. Each piece of the
//! script is a token whose embedding points at the next piece, and all others point at the first.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::Server;

/// A template in the manner of Qwen3's.
pub const QWEN: &str = "{% if tools %}<|im_start|>system\n\
    {% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>{% endif %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}\
    <tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}\
    <|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}";

/// It writes calls as Qwen3-Coder's does.
pub const CODER: &str = "{% for tool in tools or [] %}<name>{{ tool.function.name }}</name>{% endfor %}\
    {% for m in messages %}<|im_start|>{{ m.content }}{% for call in m.tool_calls %}\
    <tool_call>\n<function={{ call.function.name }}>\n\
    {% for key, value in call.function.arguments | items %}\
    <parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}\
    </function>\n</tool_call>{% endfor %}{% endfor %}<|im_start|>";

/// As R1-Distill's does, it opens the thinking itself.
pub const R1: &str = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}\
    <|im_start|>{{ '<think>\\n' }}";

/// It writes calls as Llama 3's does.
pub const LLAMA: &str = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}\
    {% for call in m.tool_calls %}{\"name\": \"{{ call.function.name }}\", \"parameters\": {}}\
    {% endfor %}{% endfor %}<|im_start|>";

const SPECIAL: [&str; 2] = ["<|im_end|>", "<|im_start|>"];
/// Added tokens that are not special.
const TAGS: [&str; 3] = ["<think>", "</think>", "<｜User｜>"];
/// Decodes to nothing. It lets equal pieces be different tokens, and keeps them out of prompts.
const PAD: &str = "\u{e000}";
const WIDTH: usize = 64;

/// A server whose model says `script`, of which each piece is one token, and then stops.
pub fn saying(template: &str, script: &[&str], flags: &[&str]) -> Server {
    let mut vocab: Vec<String> = SPECIAL.iter().chain(&TAGS).map(|&token| token.into()).collect();
    vocab.extend((0..=255).map(|byte| format!("<0x{byte:02X}>")));
    let mut ids = Vec::new();
    for (place, piece) in script.iter().enumerate() {
        ids.push(vocab.iter().position(|token| token == piece).unwrap_or(vocab.len()));
        if !TAGS.contains(piece) {
            vocab.push(format!("{piece}{}", PAD.repeat(place + 1)));
        }
    }

    let folder = TempDir::new().unwrap();
    let write = |name, json: Value| fs::write(folder.path().join(name), json.to_string()).unwrap();
    write("tokenizer.json", tokenizer(&vocab));
    write("tokenizer_config.json", json!({"chat_template": template, "eos_token": SPECIAL[0]}));
    write(
        "config.json",
        json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float32",
            "vocab_size": vocab.len(), "hidden_size": WIDTH, "intermediate_size": WIDTH,
            "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1,
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0,
            "hidden_act": "silu", "tie_word_embeddings": false, "eos_token_id": 0,
        }),
    );
    fs::write(folder.path().join("model.safetensors"), weights(&ids, vocab.len())).unwrap();
    Server::start(folder.path(), flags)
}

fn tokenizer(vocab: &[String]) -> Value {
    let added = SPECIAL.iter().chain(&TAGS).enumerate().map(|(id, content)| {
        json!({"id": id, "content": content, "special": id < SPECIAL.len(), "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let vocab: Map<_, _> = vocab.iter().cloned().zip((0..).map(Value::from)).collect();
    let unpad = json!({"type": "Replace", "pattern": {"String": PAD}, "content": ""});
    json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [unpad, {"type": "ByteFallback"}]},
    })
}

fn weights(script: &[usize], vocabulary: usize) -> Vec<u8> {
    let (mut embed, mut head) = (vec![0.0; vocabulary * WIDTH], vec![0.0; vocabulary * WIDTH]);
    for token in 0..vocabulary {
        let said = script.iter().position(|&id| id == token).map_or(0, |place| place + 1);
        embed[token * WIDTH + said] = 1.0;
    }
    for (said, next) in script.iter().chain(&[0]).enumerate() {
        head[next * WIDTH + said] = 10.0;
    }
    let norm = |name: &str| (format!("model.{name}"), vec![WIDTH], vec![1.0f32; WIDTH]);
    let nothing =
        |name| (format!("model.layers.0.{name}_proj"), vec![WIDTH; 2], vec![0.0; WIDTH * WIDTH]);
    let mut tensors = vec![
        ("model.embed_tokens".into(), vec![vocabulary, WIDTH], embed),
        ("lm_head".into(), vec![vocabulary, WIDTH], head),
    ];
    tensors.extend(
        ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"].map(norm),
    );
    tensors.extend(["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"].map(nothing));
    tensors.extend(["mlp.gate", "mlp.up", "mlp.down"].map(nothing));

    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect();
    let bytes: Vec<Vec<u8>> = tensors.iter().map(|(.., values)| bytes(values)).collect();
    let views = tensors.into_iter().zip(&bytes).map(|((name, shape, _), bytes)| {
        (name + ".weight", TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}
