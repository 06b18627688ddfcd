//! A draft model: a second, smaller decoder with the same vocabulary.
//!
//! It is compiled into the same program as the model, so its nodes are named under `draft.`, and a
//! [`Model`] is a [`Checkpoint`] that finds each weight in the right folder by that prefix.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use jumar_graph::{
    Affine, Bits, Builder, CachePool, Checkpoint, Encoding, Error, Graph, KeySizes, KvLayer,
    KvScales, LatentScales, Matrix, Norm, NormWeights, Parameter, Result, Setting,
};

use super::Drafter;
use crate::checkpoint::Weights;
use crate::config::TextConfig;
use crate::decoder::{self, Output, Sizes};
use crate::pooling::Runner;
use crate::{Capacity, Model, Options};

const PREFIX: &str = "draft.";
/// The models of one release pad the same tokenizer to different sizes, which are no further apart.
const MOST_PADDING: usize = 256;

/// A draft model's decoder and weights. Its tower, if it has one, is not used.
pub struct DraftModel {
    pub(super) text: TextConfig,
    weights: Weights,
    quantize: Option<Bits>,
}

impl DraftModel {
    pub(super) fn open(
        folder: &Path,
        quantize: Option<Bits>,
        target: &TextConfig,
        options: &Options,
    ) -> Result<Self> {
        let Options { dtype, weights_optional, .. } = *options;
        let options = Options {
            dtype,
            weights_optional,
            runner: Some(Runner::Generate),
            ..Options::default()
        };
        let Model { text, weights, .. } = Model::open(folder, &options)?;
        let (own, wanted) = (text.vocabulary, target.vocabulary);
        if own.abs_diff(wanted) > MOST_PADDING {
            let problem = format!(
                "the draft model has a vocabulary of {own}, and the model one of {wanted}; they \
                 must share a tokenizer"
            );
            return Err(Error::of_setting(Setting::SpeculativeConfig, problem));
        }
        Ok(Self { text, weights, quantize })
    }

    pub(super) fn graph(&self, builder: Builder, capacity: Capacity) -> Result<Graph> {
        // Its first step has each chunk of the model's, and the token that the chunk chose.
        let tokens = capacity.tokens + capacity.bounds.sequences.min(capacity.tokens);
        let sizes = Sizes { tokens, logit_rows: capacity.logit_rows, features: 0 };
        let graph = decoder::build(builder.under(PREFIX), &self.text, sizes, Output::Token)?;
        if graph.uses(CachePool::State) {
            let problem = "a draft model cannot have recurrent layers; use mtp, or ngram";
            return Err(Error::of_setting(Setting::SpeculativeConfig, problem));
        }
        Ok(graph)
    }
}

/// Something that names a place in a checkpoint.
trait Named: Clone {
    fn name(&self) -> &str;
    /// Takes [`PREFIX`] off its names.
    fn strip(&mut self);
}

macro_rules! named {
    ($type:ty, $field:ident $(, $inner:ident)?) => {
        impl Named for $type {
            fn name(&self) -> &str {
                &self.$field
            }

            fn strip(&mut self) {
                self.$field.drain(..PREFIX.len());
                $(self.$inner.iter_mut().for_each(Named::strip);)?
            }
        }
    };
}
named!(Matrix, path);
named!(Norm, path);
named!(Parameter, name);
named!(KvLayer, path, key_norm);

impl Named for String {
    fn name(&self) -> &str {
        self
    }

    fn strip(&mut self) {
        self.drain(..PREFIX.len());
    }
}

impl Model {
    fn draft_model(&self, item: &impl Named) -> Option<&DraftModel> {
        match &self.drafter {
            Some(Drafter::Model(draft)) if item.name().starts_with(PREFIX) => Some(draft),
            _ => None,
        }
    }

    /// Calls `read` with the weights that have `item`, and with `item` as they name it.
    fn route<T: Named, R>(&self, item: &T, read: impl FnOnce(&Weights, &T) -> R) -> R {
        let (draft, mut item) = (self.draft_model(item), Cow::Borrowed(item));
        if draft.is_some() {
            item.to_mut().strip();
        }
        read(draft.map_or(&self.weights, |draft| &draft.weights), &item)
    }
}

impl Checkpoint for Model {
    fn encoding(&self, matrix: &Matrix) -> Result<Encoding> {
        self.route(matrix, Weights::encoding)
    }

    fn preferred_bits(&self, matrix: &Matrix) -> Option<Bits> {
        self.draft_model(matrix)?.quantize
    }

    fn check_norm(&self, norm: &Norm) -> Result<()> {
        self.route(norm, Weights::check_norm)
    }

    fn check_parameter(&self, parameter: &Parameter) -> Result<()> {
        self.route(parameter, Weights::check_parameter)
    }

    fn check_scales(&self, matrix: &Matrix) -> Result<()> {
        self.route(matrix, Weights::check_scales)
    }

    fn read_rows(&self, matrix: &Matrix, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        self.route(matrix, |weights, matrix| weights.read_rows(matrix, rows, out))
    }

    fn rows_per_read(&self, matrix: &Matrix) -> usize {
        self.route(matrix, Weights::rows_per_read)
    }

    fn read_affine(&self, matrix: &Matrix) -> Result<Affine> {
        self.route(matrix, Weights::read_affine)
    }

    fn read_norm(&self, norm: &Norm) -> Result<NormWeights> {
        self.route(norm, Weights::read_norm)
    }

    fn read_parameter(&self, parameter: &Parameter) -> Result<Vec<f32>> {
        self.route(parameter, Weights::read_parameter)
    }

    fn read_kv_scales(&self, layer: &KvLayer) -> Result<Option<KvScales>> {
        self.route(layer, Weights::read_kv_scales)
    }

    fn read_latent_scales(&self, path: &str, heads: Range<usize>) -> Result<Option<LatentScales>> {
        self.route(&path.to_owned(), |weights, path| weights.read_latent_scales(path, heads))
    }

    fn estimate_keys(&self, layer: &KvLayer) -> Result<Option<KeySizes>> {
        self.route(layer, Weights::estimate_keys)
    }
}
