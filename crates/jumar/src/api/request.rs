//! What to ask.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jumar_frontend::{Attachment, MediaOptions, Prompt};
use jumar_text::{Chat, Part, Role};

/// A prompt, and how to answer it. Sampling that is not set here is as the model's
/// `generation_config.json` has it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request(jumar_frontend::Request);

/// One turn of a chat.
#[derive(Clone, Debug)]
#[must_use]
pub struct Message {
    role: Role,
    text: String,
    /// As data URLs.
    images: Vec<String>,
}

impl Request {
    /// The assistant's next turn, through the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        let (mut chat, mut attachments) = (Chat::default(), Vec::new());
        for (index, Message { role, text, images }) in messages.into_iter().enumerate() {
            let mut message = jumar_text::Message::text(role, text);
            for url in images {
                message.content.insert(0, Part::Image);
                let field = format!("messages[{index}]");
                attachments.push(Attachment {
                    url,
                    frames: Vec::new(),
                    field,
                    options: MediaOptions::default(),
                });
            }
            chat.messages.push(message);
        }
        Self(jumar_frontend::Request::new(vec![Prompt::Chat { chat, attachments }]))
    }

    /// The continuation of `text`, with no template.
    pub fn completion(text: impl Into<String>) -> Self {
        let prompt = Prompt::Text { text: text.into(), add_special_tokens: true };
        Self(jumar_frontend::Request::new(vec![prompt]))
    }

    /// The longest answer. Without this, it may fill the context.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.0.stopping.max_tokens = Some(tokens as u64);
        self
    }

    /// Divides the logits; 0 is greedy.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.0.sampling.temperature = Some(temperature);
        self
    }

    /// Samples from the likeliest tokens that have this share of the probability.
    pub fn top_p(mut self, share: f32) -> Self {
        self.0.sampling.top_p = Some(share);
        self
    }

    /// Makes a sampled answer repeatable.
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.sampling.seed = Some(seed);
        self
    }

    /// Ends the answer before `text`. Each call adds one.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.0.stopping.strings.push(text.into());
        self
    }

    pub(super) fn into_inner(self) -> jumar_frontend::Request {
        self.0
    }
}

impl Message {
    /// Instructions to the model.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text.into())
    }

    /// What the user says.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text.into())
    }

    /// What the model said earlier.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text.into())
    }

    /// Adds a picture before the text, from the bytes of a file such as a PNG or a JPEG.
    pub fn image(mut self, file: impl AsRef<[u8]>) -> Self {
        self.images.push(format!("data:image;base64,{}", BASE64_STANDARD.encode(file)));
        self
    }

    fn new(role: Role, text: String) -> Self {
        Self { role, text, images: Vec::new() }
    }
}
