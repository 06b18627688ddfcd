//! A model's tokenizer, together with its chat template.

use std::path::Path;
use std::sync::Arc;

use jumar_text::{ChatSettings, ChatTemplate, Tokenizer};

/// A tokenizer that knows which tokens its chat template uses to frame a turn.
#[derive(Clone)]
pub struct ChatTokenizer {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) template: Option<Arc<ChatTemplate>>,
}

impl ChatTokenizer {
    /// Reads both from a model's folder, with the default settings.
    pub fn open(folder: &Path) -> Result<Self, jumar_text::Error> {
        Self::open_with(folder, &ChatSettings::default())
    }

    /// Reads both from a model's folder, under the operator's `settings`.
    pub fn open_with(folder: &Path, settings: &ChatSettings) -> Result<Self, jumar_text::Error> {
        let template = ChatTemplate::open_with(folder, settings)?.map(Arc::new);
        let mut tokenizer = Tokenizer::open(folder)?;
        if let Some(template) = &template {
            tokenizer.reserve_turn_markers(|token| template.marks_turns_with(token))?;
        }
        Ok(Self { tokenizer: Arc::new(tokenizer), template })
    }

    /// How many tokens the tokenizer has. A model may have more, as padding.
    pub fn vocabulary(&self) -> usize {
        self.tokenizer.vocabulary()
    }
}
