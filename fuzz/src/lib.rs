//! What several targets share: the fixtures, and text that is made to trouble a tokenizer.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arbitrary::Arbitrary;
use jumar_text::{ChatTemplate, Tokenizer};

/// The folder of each model in `fixtures/models`, in an order that keeps a corpus valid.
pub fn model_folders() -> Vec<PathBuf> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/models");
    sorted_entries(&fixtures).iter().map(|fixture| fixture.join("model")).collect()
}

pub fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// One of `items`, whatever `choice` is.
pub fn pick<T>(items: &[T], choice: impl Into<usize>) -> &T {
    &items[choice.into() % items.len()]
}

/// The part of a fixture that reads and writes text.
pub struct Language {
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub specials: Vec<u32>,
}

impl Language {
    /// A little past the fixtures' vocabularies, since a model can sample ids that have no text.
    pub const IDS: u32 = 512;

    /// One for each pair of tokenizer and template.
    pub fn all() -> Vec<Self> {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/models");
        let names = ["idefics3", "llama", "qwen2", "qwen2_5_vl", "qwen3_vl"];
        names.map(|name| Self::open(&fixtures.join(name).join("model"))).into()
    }

    fn open(folder: &Path) -> Self {
        let template = ChatTemplate::open(folder).unwrap().unwrap();
        let mut tokenizer = Tokenizer::open(folder).unwrap();
        tokenizer.reserve_turn_markers(|token| template.marks_turns_with(token)).unwrap();
        let hidden = |&id: &u32| tokenizer.decode(&[id], true) != tokenizer.decode(&[id], false);
        let specials = (0..Self::IDS).filter(hidden).collect();
        Self { template, tokenizer: tokenizer.into(), specials }
    }

    pub fn spell(&self, fragments: &[Fragment]) -> String {
        let special = |choice: u8| self.tokenizer.decode(&[*pick(&self.specials, choice)], false);
        let spell = |fragment: &Fragment| match *fragment {
            Fragment::Special(choice) => special(choice),
            Fragment::Head(choice, cut) => {
                special(choice).chars().take(cut as usize % 16).collect()
            }
            Fragment::Tail(choice, cut) => {
                special(choice).chars().skip(cut as usize % 16).collect()
            }
            Fragment::Token(id) => self.tokenizer.decode(&[u32::from(id) % Self::IDS], false),
            Fragment::Mark(choice) => pick(&MARKS, choice).to_string(),
            Fragment::Any(ref text) => text.clone(),
        };
        fragments.iter().map(spell).collect()
    }
}

/// What the renderer disguises text with, what templates look for, and what NFC joins to a `>`.
const MARKS: [&str; 8] =
    ["\u{fdd0}", "\u{fdd1}", "\u{fdd2}", "60", "<think>", "</think>", "\n", "\u{338}"];

/// Random bytes would hardly ever spell a special token, or half of one.
#[derive(Arbitrary, Debug)]
pub enum Fragment {
    Special(u8),
    Head(u8, u8),
    Tail(u8, u8),
    Token(u16),
    Mark(u8),
    Any(String),
}
