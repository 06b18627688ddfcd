//! The scales that a checkpoint was calibrated with for an int8 KV cache.

use std::ops::Range;

use jumar_graph::{KvLayer, KvScales, LatentScales, Result};

use super::scheme::{Compressed, Scheme};
use super::{Numbers, Tensor, Weights};

impl Weights {
    /// Whether msModelSlim calibrated it for attention over an int8 cache.
    pub fn wants_int8_cache(&self) -> bool {
        let kind = self.description().and_then(|it| it.get::<String>("fa_quant_type").ok()?);
        kind.is_some_and(|kind| !kind.is_empty())
    }

    /// Whether any layer may have such scales. Without the tensors that cannot be ruled out.
    pub fn may_have_cache_scales(&self) -> bool {
        self.kv_spellings().iter().any(|[scale, _]| {
            let ending = scale.replace('#', "k");
            self.is_assumed() || self.tensors.iter().any(|it| it.name.ends_with(&ending))
        })
    }

    pub(super) fn kv_scales(&self, layer: &KvLayer) -> Result<Option<KvScales>> {
        let (Some(keys), Some(values)) = (self.kv_side(layer, "k")?, self.kv_side(layer, "v")?)
        else {
            return Ok(None);
        };
        let ([key_scale, key_offset], [value_scale, value_offset]) = (keys, values);
        Ok(Some(KvScales { key_scale, key_offset, value_scale, value_offset }))
    }

    /// `fa_v` is stored too, but no engine reads it, since the values are the cached latents.
    pub(super) fn latent_scales(
        &self,
        path: &str,
        heads: Range<usize>,
    ) -> Result<Option<LatentScales>> {
        let names = ["q", "k"].map(|side| format!("{path}.fa_{side}.scale"));
        if self.description().is_none() || !names.iter().all(|it| self.has_int8_scale(path, it)) {
            return Ok(None);
        }
        let [Some(query), Some(latent)] = names.map(|name| self.tensors.get(&name)) else {
            return Ok(Some(LatentScales { query: vec![1.0; heads.len()], latent: 1.0 }));
        };
        // A head has one scale, which the manual's files repeat for each of its channels.
        let stored = steps(query, query.elements().max(1))?;
        let rows = query.shape.first().map_or(1, |&rows| rows.max(1));
        if (2..heads.end).contains(&rows) {
            return Err(query.error(format!("has scales for only {rows} heads")));
        }
        let query = heads.map(|head| stored[head % rows * stored.len() / rows]).collect();
        // The older writer may cut its samples of the one latent into a part for each head.
        let latent = steps(latent, latent.elements().max(1))?.into_iter().fold(0.0, f32::max);
        Ok(Some(LatentScales { query, latent }))
    }

    /// The names that a layer's KV scales and offsets may have, where `#` is "k" or "v".
    fn kv_spellings(&self) -> &'static [[&'static str; 2]] {
        match self.scheme {
            Scheme::ModelSlim(_) => &[
                ["#_proj.kv_cache_scale", "#_proj.kv_cache_offset"],
                ["fa_#.scale", "fa_#.offset"],
            ],
            Scheme::CompressedTensors(Compressed { int8_cache: true, .. }) => {
                &[["#_scale", "#_zero_point"]]
            }
            _ => &[],
        }
    }

    /// msModelSlim gives the scales of FP8 attention the same names, and they would clip in int8.
    fn has_int8_scale(&self, layer: &str, name: &str) -> bool {
        let key = format!("{layer}.quant_type");
        let kind = self.description().and_then(|it| it.get::<String>(&key).ok()?);
        // compressed-tensors has no description, but calibrates every layer.
        let is_implied = self.is_assumed()
            && matches!(
                self.scheme,
                Scheme::CompressedTensors(Compressed { int8_cache: true, .. })
            );
        (is_implied || self.has(name)) && !kind.is_some_and(|kind| kind.contains("FP"))
    }

    /// The scale and the offset of each channel of the keys (`side` "k") or the values. They may
    /// be stored for each channel, for each head, or once.
    fn kv_side(&self, layer: &KvLayer, side: &str) -> Result<Option<[Vec<f32>; 2]>> {
        let name = |spelling: &str| format!("{}.{}", layer.path, spelling.replace('#', side));
        let mut spellings = self.kv_spellings().iter().map(|pair| pair.map(name));
        let Some(names) = spellings.find(|[scale, _]| self.has_int8_scale(&layer.path, scale))
        else {
            return Ok(None);
        };
        let [scale, offset] = names.map(|name| self.tensors.get(&name));

        let channels = layer.stored_kv * layer.heads.size;
        let count = |tensor: &Tensor| {
            let mut counts = [1, layer.stored_kv].into_iter();
            counts.find(|&count| count == tensor.elements()).unwrap_or(channels)
        };
        // A plan that has only the description needs to know no more than that there are scales.
        let scale = scale.map_or(Ok(vec![1.0]), |it| steps(it, count(it)))?;
        let offset = offset.map_or(Ok(vec![0.0]), |it| Numbers::of(it, count(it))?.finite())?;
        Ok(Some([scale, offset].map(|stored| {
            layer.channels().map(|channel| stored[channel * stored.len() / channels]).collect()
        })))
    }
}

/// The `count` scales of a tensor.
fn steps(tensor: &Tensor, count: usize) -> Result<Vec<f32>> {
    let is_sound = |step: f32| step > 0.0 && step.is_finite();
    Numbers::of(tensor, count)?.checked(is_sound, "a scale that is not a positive number")
}
