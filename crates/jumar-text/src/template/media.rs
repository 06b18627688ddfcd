//! How each family marks a picture, for a folder whose only template is a text model's.

use crate::{Part, Tokenizer};

/// A placeholder token, between the tokens that its family's own template puts around it.
pub struct Marker {
    part: Part,
    pub placeholder: &'static str,
    pub text: &'static str,
}

/// Those of Qwen's vision models, and of Idefics3.
static MARKERS: [Marker; 3] = [
    Marker {
        part: Part::Image,
        placeholder: "<|image_pad|>",
        text: "<|vision_start|><|image_pad|><|vision_end|>",
    },
    Marker {
        part: Part::Video,
        placeholder: "<|video_pad|>",
        text: "<|vision_start|><|video_pad|><|vision_end|>",
    },
    Marker { part: Part::Image, placeholder: "<image>", text: "<image>" },
];

/// The marker for `part` whose placeholder `tokenizer` has.
pub fn marker(part: &Part, tokenizer: &Tokenizer) -> Option<&'static Marker> {
    let is_token =
        |spelling| tokenizer.token_id(spelling).is_some_and(|id| tokenizer.is_special(id));
    MARKERS.iter().find(|marker| marker.part == *part && is_token(marker.placeholder))
}
