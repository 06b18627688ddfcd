//! What guesses tokens for speculative decoding: a model's own prediction layer, or a smaller model.
//!
//! Either is one more graph in the [frame of a decoder](crate::decoder), whose layers follow the
//! model's own in the KV cache.

mod draft_model;
mod prediction_layer;

use std::path::PathBuf;

use jumar_graph::{Bits, Builder, Graph, Result};

pub use self::draft_model::DraftModel;
pub(crate) use self::prediction_layer::Layout;
pub use self::prediction_layer::PredictionLayer;
use crate::config::TextConfig;
use crate::json::Json;
use crate::{Capacity, Model, Options};

/// Which drafter to open.
#[derive(Clone, Debug)]
pub enum DrafterSource<Location = PathBuf> {
    /// The checkpoint's layer for multi-token prediction (MTP).
    PredictionLayer,
    /// A draft model.
    Model {
        /// Where it is.
        location: Location,
        /// What to quantize it to, whatever the format of the model that it drafts for.
        quantize: Option<Bits>,
    },
}

/// A drafter, of which only the configs and the tensor headers have been read.
pub enum Drafter {
    /// Its body also reads [`hidden`](crate::decoder::Inputs::hidden) states, and gives its own for
    /// the kept rows.
    PredictionLayer(Box<PredictionLayer>),
    /// Its body reads only tokens.
    Model(Box<DraftModel>),
}

impl Drafter {
    /// Opens the drafter for `model`, whose decoder's config is `json` and whose family may have a
    /// prediction layer in this `layout`.
    pub(crate) fn open(
        source: &DrafterSource,
        (model, json, layout): (&Model, &Json, Option<Layout>),
        options: &Options,
    ) -> Result<Self> {
        Ok(match source {
            DrafterSource::PredictionLayer => {
                Self::PredictionLayer(PredictionLayer::find(layout, json, model)?.into())
            }
            DrafterSource::Model { location, quantize } => {
                Self::Model(DraftModel::open(location, *quantize, &model.text, options)?.into())
            }
        })
    }

    /// The decoder that its inputs are made for.
    pub fn config(&self) -> &TextConfig {
        match self {
            Self::PredictionLayer(layer) => &layer.text,
            Self::Model(model) => &model.text,
        }
    }

    /// Its entry at position `t` of the cache is made from token `t + shift`.
    pub fn shift(&self) -> usize {
        matches!(self, Self::PredictionLayer(_)).into()
    }

    /// What a plan calls it.
    pub fn describe(&self) -> &'static str {
        match self {
            Self::PredictionLayer(_) => "the prediction layer",
            Self::Model(_) => "the draft model",
        }
    }

    pub(crate) fn graph(&self, decoder: &Graph, capacity: Capacity) -> Result<Graph> {
        let builder = Builder::after(decoder);
        match self {
            Self::PredictionLayer(layer) => layer.graph(builder, capacity),
            Self::Model(model) => model.graph(builder, capacity),
        }
    }
}
