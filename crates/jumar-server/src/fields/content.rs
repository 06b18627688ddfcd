//! The parts of a message's `content`, or of a prompt that has pictures.

use std::fmt::Display;

use jumar_engine::{Attachment, Edges, MediaOptions};
use jumar_text::Part;
use serde::Deserialize;
use serde::de::IgnoredAny;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::json::{TextOrList, TextOrObject};

/// A string, or a list of strings and parts.
pub type Parts = TextOrList<TextOrObject<Content>>;

#[derive(Deserialize)]
#[serde(try_from = "ContentFields")]
pub enum Content {
    Text(String),
    Image(Box<Media>),
    Video(Box<Media>),
}

impl Content {
    /// The part as a template sees it. A picture joins `attachments`, and is blamed on `field`.
    pub fn into_part(self, field: impl Display, attachments: &mut Vec<Attachment>) -> Part {
        let (part, name, media) = match self {
            Self::Text(text) => return Part::Text(text),
            Self::Image(media) => (Part::Image, "image_url", media),
            Self::Video(media) => (Part::Video, "video_url", media),
        };
        let field = format!("{field}.{name}");
        attachments.push(Attachment { options: media.options, url: media.url, field });
        part
    }
}

impl PartialSchema for Content {
    fn schema() -> RefOr<Schema> {
        ContentFields::schema()
    }
}

impl ToSchema for Content {
    fn schemas(parts: &mut Vec<(String, RefOr<Schema>)>) {
        ContentFields::schemas(parts);
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

/// Declares a struct that also has the limits which may stand on a part, or beside its URL.
/// `#[serde(flatten)]` would say the same, but serde buffers those and loses the path of an error.
macro_rules! with_limits {
    ($(#[$attribute:meta])* struct $name:ident { $($field:tt)* }) => {
        $(#[$attribute])*
        struct $name {
            $($field)*
            min_pixels: Option<u64>,
            max_pixels: Option<u64>,
            #[schema(value_type = Option<Object>)]
            size: Option<Edges>,
            fps: Option<f64>,
            #[serde(alias = "nframes")]
            num_frames: Option<u64>,
            min_frames: Option<u64>,
            max_frames: Option<u64>,
            // Qwen's own utilities read these too.
            #[schema(ignore)]
            total_pixels: Option<IgnoredAny>,
            #[schema(ignore)]
            resized_width: Option<IgnoredAny>,
            #[schema(ignore)]
            resized_height: Option<IgnoredAny>,
            #[schema(ignore)]
            video_start: Option<IgnoredAny>,
            #[schema(ignore)]
            video_end: Option<IgnoredAny>,
        }

        impl $name {
            fn limits(&self) -> Result<MediaOptions, String> {
                let unsupported = [
                    ("total_pixels", self.total_pixels),
                    ("resized_width", self.resized_width),
                    ("resized_height", self.resized_height),
                    ("video_start", self.video_start),
                    ("video_end", self.video_end),
                ];
                if let Some((name, _)) = unsupported.iter().find(|(_, given)| given.is_some()) {
                    return Err(format!("{name} is not supported; max_pixels and fps are"));
                }
                Ok(MediaOptions {
                    min_pixels: self.min_pixels,
                    max_pixels: self.max_pixels,
                    size: self.size,
                    fps: self.fps,
                    num_frames: self.num_frames,
                    min_frames: self.min_frames,
                    max_frames: self.max_frames,
                    do_image_splitting: None,
                })
            }
        }
    };
}

with_limits! {
    /// A part has the one field that its type names.
    // Not a tagged enum, which serde would buffer too.
    #[derive(Deserialize, ToSchema)]
    struct ContentFields {
        r#type: ContentType,
        text: Option<String>,
        refusal: Option<String>,
        image_url: Option<TextOrObject<Box<Url>>>,
        video_url: Option<TextOrObject<Box<Url>>>,
    }
}

with_limits! {
    #[derive(Default, Deserialize, ToSchema)]
    struct Url {
        /// A `data:`, `http:`, `https:` or `file:` URL.
        url: String,
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ContentType {
    #[serde(alias = "input_text", alias = "output_text")]
    Text,
    Refusal,
    ImageUrl,
    VideoUrl,
}

pub struct Media {
    url: String,
    options: MediaOptions,
}

impl TryFrom<ContentFields> for Content {
    type Error = String;

    fn try_from(part: ContentFields) -> Result<Self, String> {
        let outer = part.limits()?;
        let media = |url: Option<TextOrObject<Box<Url>>>| -> Result<_, String> {
            let Some(TextOrObject(url)) = url else { return Ok(None) };
            Ok(Some(Box::new(Media { options: url.limits()?.or(&outer), url: url.url })))
        };
        let (name, content) = match part.r#type {
            ContentType::Text => ("text", part.text.map(Self::Text)),
            ContentType::Refusal => ("refusal", part.refusal.map(Self::Text)),
            ContentType::ImageUrl => ("image_url", media(part.image_url)?.map(Self::Image)),
            ContentType::VideoUrl => ("video_url", media(part.video_url)?.map(Self::Video)),
        };
        content.ok_or_else(|| format!("missing field `{name}`"))
    }
}

impl From<String> for Box<Url> {
    fn from(url: String) -> Self {
        Self::new(Url { url, ..Url::default() })
    }
}
