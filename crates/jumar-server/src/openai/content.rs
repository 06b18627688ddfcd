//! One part of a message's `content`.

use jumar_engine::{Edges, MediaOptions};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::json::TextOrObject;

#[derive(Deserialize)]
#[serde(try_from = "ContentFields")]
pub enum Content {
    Text(String),
    Image(Box<Media>),
    Video(Box<Media>),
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
            size: Option<Edges>,
            fps: Option<f64>,
            #[serde(alias = "nframes")]
            num_frames: Option<u64>,
            min_frames: Option<u64>,
            max_frames: Option<u64>,
            // Qwen's own utilities read these too.
            total_pixels: Option<IgnoredAny>,
            resized_width: Option<IgnoredAny>,
            resized_height: Option<IgnoredAny>,
            video_start: Option<IgnoredAny>,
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
    /// Not a tagged enum, which serde would buffer too.
    #[derive(Deserialize)]
    struct ContentFields {
        r#type: ContentType,
        text: Option<String>,
        refusal: Option<String>,
        image_url: Option<TextOrObject<Box<Url>>>,
        video_url: Option<TextOrObject<Box<Url>>>,
    }
}

with_limits! {
    #[derive(Default, Deserialize)]
    struct Url {
        url: String,
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ContentType {
    Text,
    Refusal,
    ImageUrl,
    VideoUrl,
}

pub struct Media {
    pub url: String,
    pub options: MediaOptions,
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
