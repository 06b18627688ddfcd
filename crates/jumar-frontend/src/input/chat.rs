//! From messages to tokens.

use std::sync::Arc;

use jumar_text::{Chat, Message, Part, Piece, Role};
use serde_json::Value;

use super::media::{Attached, Medium};
use super::{InputProcessor, TokenizedPrompt};
use crate::budget::{Lease, TOKENIZING_COST};
use crate::refusal::{PromptSize, Refusal};
use crate::request::Attachment;

const FIELD: &str = "messages";
/// The peak of rendering, for each byte of a chat: it is copied, escaped and written out twice.
/// Far less than tokenizing takes, so a chat may hold much that its template leaves out.
const RENDERING_COST: u64 = 32;
/// What a JSON value weighs in rendering besides its text, as bytes of text.
const VALUE_BYTES: usize = 32;

impl InputProcessor {
    pub(super) async fn tokenize_chat(
        &self,
        chat: Chat,
        attachments: Vec<Attachment>,
        body: &Arc<Lease>,
    ) -> Result<TokenizedPrompt, Refusal> {
        let kinds = parts(&chat).filter(|part| !matches!(part, Part::Text(_)));
        let medium =
            |(part, attachment)| Medium { is_video: matches!(part, &Part::Video), attachment };
        let media: Vec<_> = kinds.zip(attachments).map(medium).collect();
        let attached = match (&self.media, media.first()) {
            (_, None) => None,
            (Some(processor), _) => {
                Some(Attached::open(processor, media, body, &self.pools).await?)
            }
            (None, Some(first)) => {
                let problem = "this model reads only text, not an image or a video";
                return Err(Refusal::invalid(&first.attachment.field, problem));
            }
        };

        let (chat, mut pieces) = self.render(chat).await?;
        if let Some(attached) = &attached {
            if attached.cells() >= self.context {
                return Err(self.too_long(FIELD, PromptSize::AtLeast(attached.cells())));
            }
            pieces = match attached.spell(pieces, &self.text.tokenizer) {
                Ok(pieces) => pieces,
                Err(_) => {
                    let (_, pieces) = self.render(with_media_in_user_turns(chat)).await?;
                    attached.spell(pieces, &self.text.tokenizer)?
                }
            };
        }

        let length = |piece: &Piece| if let Piece::Text(text) = piece { text.len() } else { 1 };
        let bytes = pieces.iter().map(length).sum();
        let tokenizer = Arc::clone(&self.text.tokenizer);
        let encode = move || tokenizer.encode_pieces(&pieces);
        let tokens = self.work_on_text(FIELD, (bytes, TOKENIZING_COST), encode).await?;
        Ok(TokenizedPrompt { tokens, field: FIELD, attached })
    }

    /// Renders a chat, and gives it back.
    async fn render(&self, chat: Chat) -> Result<(Chat, Vec<Piece>), Refusal> {
        let template = self.text.template.clone().ok_or_else(|| {
            Refusal::invalid(FIELD, "this model has no chat template; send a raw prompt instead")
        })?;
        let (tokenizer, bytes) = (Arc::clone(&self.text.tokenizer), weight(&chat));
        let render = move || template.render(&chat, &tokenizer).map(|pieces| (chat, pieces));
        self.work_on_text(FIELD, (bytes, RENDERING_COST), render).await
    }
}

fn parts(chat: &Chat) -> impl Iterator<Item = &Part> {
    chat.messages.iter().flat_map(|message| &message.content)
}

/// The size of all that a chat gives its template, in bytes of text.
fn weight(chat: &Chat) -> usize {
    let text = |part: &Part| VALUE_BYTES + if let Part::Text(text) = part { text.len() } else { 0 };
    let maps = chat.messages.iter().map(|message| &message.extra).chain([&chat.template_kwargs]);
    let values = maps.flat_map(|map| map.values()).chain(&chat.tools);
    parts(chat).map(text).sum::<usize>() + values.map(json_weight).sum::<usize>()
}

fn json_weight(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(json_weight).sum(),
            Value::Object(members) => members.iter().map(|(k, v)| k.len() + json_weight(v)).sum(),
            _ => 0,
        }
}

/// Some templates show only a user's pictures. For those, the pictures of any other turn are put
/// in a user's turn that follows it.
fn with_media_in_user_turns(mut chat: Chat) -> Chat {
    let split = |mut message: Message| {
        let misplaced = |part: &mut Part| !matches!(part, Part::Text(_));
        let content: Vec<Part> = match message.role {
            Role::User => Vec::new(),
            _ => message.content.extract_if(.., misplaced).collect(),
        };
        let shown =
            (!content.is_empty()).then(|| Message { content, ..Message::text(Role::User, "") });
        [Some(message), shown]
    };
    chat.messages = chat.messages.into_iter().flat_map(split).flatten().collect();
    chat
}
