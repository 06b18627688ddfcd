//! Mistral: Llama without biases, in which a token sees only a sliding window of earlier ones.
//!
//! Later releases set `sliding_window` to null, and Ministral lists the layers that have it.

use jumar_graph::Result;

use super::llama::Llama;
use crate::checkpoint::Weights;
use crate::config::{self, TextConfig};
use crate::json::Json;
use crate::rope::Conventions;

pub fn read(json: &Json, weights: &Weights) -> Result<TextConfig> {
    let mistral = Llama { windows: config::windows(json, |_| true)?, ..Llama::plain(json)? };
    mistral.decoder(json, weights, Conventions { theta: Some(10_000.0), ..Conventions::default() })
}
