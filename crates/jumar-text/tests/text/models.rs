//! The tokenizers under test: two real ones from the hub, and a tiny SentencePiece one.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use jumar_hub::Fetch;
use jumar_text::{Chat, ChatTemplate, Error, Message, Piece, Role, Tokenizer};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const TOOLS_TEMPLATE: &str = include_str!("fixtures/tools.jinja");
pub const SENTENCEPIECE: &str = include_str!("fixtures/sentencepiece.json");

pub static SMOLLM: LazyLock<Model> =
    LazyLock::new(|| Model::real("HuggingFaceTB/SmolLM2-135M-Instruct"));
pub static SMOLVLM: LazyLock<Model> =
    LazyLock::new(|| Model::real("HuggingFaceTB/SmolVLM-256M-Instruct"));

#[derive(Clone)]
pub struct Model {
    pub folder: PathBuf,
    pub tokenizer: Arc<Tokenizer>,
    _temporary: Option<Arc<TempDir>>,
}

impl Model {
    fn real(id: &str) -> Self {
        let folder = jumar_hub::resolve(id, None, Fetch::WithoutWeights).unwrap();
        Self { tokenizer: Tokenizer::open(&folder).unwrap().into(), folder, _temporary: None }
    }

    pub fn tiny() -> Self {
        Self::tiny_with(&json!({"bos_token": "<s>", "eos_token": "</s>"}))
    }

    pub fn tiny_with(config: &Value) -> Self {
        let config = config.to_string();
        let dir = folder(&[("tokenizer.json", SENTENCEPIECE), ("tokenizer_config.json", &config)]);
        let tokenizer = Tokenizer::open(dir.path()).unwrap().into();
        Self { folder: dir.path().into(), tokenizer, _temporary: Some(dir.into()) }
    }

    /// Renders with `source`, or else with the model's own template.
    pub fn render(&self, source: Option<&str>, chat: &Chat) -> Result<Vec<Piece>, Error> {
        let template = match source {
            Some(source) => ChatTemplate::from_source(source, &self.folder)?,
            None => ChatTemplate::open(&self.folder)?.unwrap(),
        };
        template.render(chat, &self.tokenizer)
    }

    pub fn written_out(&self, pieces: &[Piece]) -> String {
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Token(id) => self.tokenizer.decode(&[*id], false),
        };
        pieces.iter().map(text).collect()
    }

    pub fn id(&self, spelling: &str) -> u32 {
        self.tokenizer.token_id(spelling).unwrap()
    }
}

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

pub fn user_says(text: &str) -> Chat {
    Chat { messages: vec![Message::text(Role::User, text)], ..Chat::default() }
}

pub fn object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(512) }
}
