//! A prompt that is a string, or a list of text and pictures.

use jumar_engine::Prompt;
use jumar_text::{Chat, Message, Part, Role};

use crate::error::ApiError;
use crate::fields::Parts;

/// The prompt in `field`, and a copy of its text if that is to be `echoed`.
///
/// Text is taken as it is. Only a model's chat template knows how to mark a picture, so a list
/// that has one becomes a user's turn.
pub fn read(parts: Parts, field: &str, echoed: bool) -> Result<(Prompt, Option<String>), ApiError> {
    let mut attachments = Vec::new();
    let parts = parts.0.into_iter().enumerate();
    let content: Vec<Part> = parts
        .map(|(place, part)| part.0.into_part(format_args!("{field}[{place}]"), &mut attachments))
        .collect();
    let echo = echoed.then(|| content.iter().filter_map(text_of).collect());

    if !attachments.is_empty() {
        let messages = vec![Message { content, ..Message::text(Role::User, "") }];
        return Ok((
            Prompt::Chat { chat: Chat { messages, ..Chat::default() }, attachments },
            echo,
        ));
    }
    // Moved and not copied, since the body's lease has room for the text only twice.
    let owned = |part| if let Part::Text(text) = part { Some(text) } else { None };
    let text: String = content.into_iter().filter_map(owned).collect();
    if text.is_empty() {
        return Err(ApiError::invalid(field, "is empty"));
    }
    Ok((Prompt::Text { text, add_special_tokens: true }, echo))
}

fn text_of(part: &Part) -> Option<&str> {
    if let Part::Text(text) = part { Some(text) } else { None }
}
