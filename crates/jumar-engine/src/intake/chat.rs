//! From messages to tokens.

use std::sync::Arc;

use jumar_text::{Chat, Message, Part, Piece, Role};

use super::media::{Attached, Medium};
use super::{Draft, Intake, blocking};
use crate::{Attachment, Lease, PromptSize, Refusal};

const FIELD: &str = "messages";
/// Rendering text takes a small part of what tokenizing it does.
const RENDERING_SHARE: usize = 8;

impl Intake {
    pub(super) async fn draft_chat(
        &self,
        chat: Chat,
        attachments: Vec<Attachment>,
        body: &Arc<Lease>,
    ) -> Result<Draft, Refusal> {
        let (text, json) = sizes(&chat);
        self.check_text(FIELD, text + json)?;
        let kinds = parts(&chat).filter(|part| !matches!(part, Part::Text(_)));
        let medium =
            |(part, attachment)| Medium { moving: matches!(part, &Part::Video), attachment };
        let media: Vec<_> = kinds.zip(attachments).map(medium).collect();
        let attached = match (&self.eyes, media.first()) {
            (_, None) => None,
            (Some(eyes), _) => Some(Attached::open(eyes, media, body, &self.pools).await?),
            (None, Some(first)) => {
                let problem = "this model reads only text, not an image or a video";
                return Err(Refusal::invalid(&first.attachment.field, problem));
            }
        };

        let cost = (text / RENDERING_SHARE + json) as u64;
        let (chat, mut pieces) = self.render(chat, cost).await?;
        if let Some(attached) = &attached {
            if attached.cells() >= self.context {
                return Err(self.too_long(FIELD, PromptSize::AtLeast(attached.cells())));
            }
            pieces = match attached.spell(pieces, &self.text.tokenizer) {
                Ok(pieces) => pieces,
                Err(_) => {
                    let (_, pieces) = self.render(with_media_in_user_turns(chat), cost).await?;
                    attached.spell(pieces, &self.text.tokenizer)?
                }
            };
        }

        let length = |piece: &Piece| if let Piece::Text(text) = piece { text.len() } else { 1 };
        let lease = self.lease_text(FIELD, pieces.iter().map(length).sum()).await?;
        let tokenizer = Arc::clone(&self.text.tokenizer);
        let tokens = blocking(lease, move || tokenizer.encode_pieces(&pieces)).await?;
        let tokens = tokens.map_err(|error| Refusal::invalid(FIELD, error))?;
        Ok(Draft { tokens, field: FIELD, attached })
    }

    /// Renders a chat under a lease of `cost`, and gives it back.
    async fn render(&self, chat: Chat, cost: u64) -> Result<(Chat, Vec<Piece>), Refusal> {
        let template = self.text.template.clone().ok_or_else(|| {
            Refusal::invalid(FIELD, "this model has no chat template; send a raw prompt instead")
        })?;
        let tokenizer = Arc::clone(&self.text.tokenizer);
        let render = move || template.render(&chat, &tokenizer).map(|pieces| (chat, pieces));
        let rendered = blocking(self.pools.text.lease(cost).await, render).await?;
        rendered.map_err(|error| Refusal::invalid(FIELD, error))
    }
}

fn parts(chat: &Chat) -> impl Iterator<Item = &Part> {
    chat.messages.iter().flat_map(|message| &message.content)
}

/// The bytes of a chat's text, and of all else that its template is given, as JSON.
fn sizes(chat: &Chat) -> (usize, usize) {
    let text = parts(chat).map(|part| if let Part::Text(text) = part { text.len() } else { 0 });
    let maps = chat.messages.iter().map(|message| &message.extra).chain([&chat.template_kwargs]);
    let values = maps.flat_map(|map| map.values()).chain(&chat.tools);
    (text.sum(), values.map(|value| value.to_string().len()).sum())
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
