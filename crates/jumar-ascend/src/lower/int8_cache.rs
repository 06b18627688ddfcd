//! Lowers attention over an int8 cache, which takes a checkpoint's fixed scales and a 910B.

use std::collections::HashMap;

use bytemuck::cast_slice;
use jumar_graph::{
    Checkpoint, Graph, KvFormat, KvScales, LatentAttention, LatentInputs, LatentScales, Op, Result,
    Value,
};

use super::emitter::{Emitter, Placed};
use super::{Action, Lowering, Reach, Slot, Store};
use crate::backend::Ascend;
use crate::columns::Columns;
use crate::device::{Attention, Operation, Type};
use crate::form::Form;
use crate::weights::Vector;

/// The kernel for int8 latents takes only these widths of an entry's parts, and these heads.
const LATENT_WIDTHS: [usize; 2] = [512, 64];
const LATENT_HEADS: [usize; 5] = [8, 16, 32, 64, 128];
const INT8_NOTE: &str = "calibrated layers have an int8 KV cache, so in all layers each token of a \
                         prompt attends as a decode; --kv-cache-dtype bfloat16 keeps 16 bits";

/// The nodes of attention whose cache is in int8, with their scales.
#[derive(Default)]
pub struct Calibration {
    pub heads: HashMap<Value, KvScales>,
    pub latents: HashMap<Value, LatentScales>,
    /// What the plan says of each layer that has scales.
    pub notes: Vec<&'static str>,
}

impl Calibration {
    pub fn read(backend: &Ascend, graph: &Graph, checkpoint: &dyn Checkpoint) -> Result<Self> {
        let mut all = Self::default();
        for (value, node) in graph.nodes().filter(|_| backend.kv_format != KvFormat::Wide) {
            let (heads, latents) = match node.op {
                Op::PagedAttention { layer, .. } => {
                    (checkpoint.read_kv_scales(graph.kv_layer(layer))?, None)
                }
                Op::LatentAttention { attention, .. } => {
                    (None, checkpoint.read_latent_scales(&node.name, attention.stored_heads())?)
                }
                _ => continue,
            };
            if heads.is_none() && latents.is_none() {
                let note = "layers have a 16-bit KV cache, as they have no scales for int8";
                all.notes.extend((backend.kv_format == KvFormat::Int8).then_some(note));
                continue;
            }
            let obstacle = obstacle(backend, &node.op, heads.as_ref());
            if obstacle.is_none() {
                all.heads.extend(heads.map(|scales| (value, scales)));
                all.latents.extend(latents.map(|scales| (value, scales)));
            }
            all.notes.push(obstacle.unwrap_or(INT8_NOTE));
        }
        Ok(all)
    }
}

/// Why a layer cannot use its scales. No weight depends on them, so 16 bits only round less.
fn obstacle(backend: &Ascend, op: &Op, scales: Option<&KvScales>) -> Option<&'static str> {
    let mut offsets = scales.iter().flat_map(|it| it.key_offset.iter().chain(&it.value_offset));
    if offsets.any(|offset| !(-128.0..=127.0).contains(&offset.round())) {
        return Some("calibrated layers have a 16-bit KV cache, as their offsets are beyond int8");
    }
    let fits = |LatentAttention { heads, rank, rope, scale, .. }| {
        [rank, rope] == LATENT_WIDTHS && LATENT_HEADS.contains(&heads) && scale <= 1.0
    };
    match *op {
        _ if backend.avoided.contains(&Form::Int8Cache) => {
            Some("calibrated layers have a 16-bit KV cache, as attention in int8 failed its trial")
        }
        _ if !backend.uses(Form::Int8Cache) => {
            Some("calibrated layers have a 16-bit KV cache, as the chip cannot attend in int8")
        }
        _ if op.interleave().is_some() => {
            Some("calibrated layers have a 16-bit KV cache, as ranks divide its positions")
        }
        Op::LatentAttention { inputs, attention, .. }
            if inputs.chosen.is_some() || !fits(attention) =>
        {
            Some(
                "calibrated layers have a 16-bit KV cache, as int8 latents must be of 512 + 64, \
                 with no indexer and 8, 16, 32, 64 or 128 heads on a rank",
            )
        }
        _ => None,
    }
}

impl Lowering<'_> {
    /// Rounds the keys and values among `qkv`, and gives the constants that attention undoes it with.
    pub(super) fn int8_heads(
        &mut self,
        [_, k, v]: &mut [Slot; 3],
        columns: Columns,
        scales: &KvScales,
    ) -> Vec<Vector> {
        let padded = |numbers: &[f32], padding: f32| {
            let mut row = vec![padding; columns.padded()];
            columns.spread(1, numbers, &mut row);
            row
        };
        let KvScales { key_scale, key_offset, value_scale, value_offset } = scales;
        let mut constants = Vec::new();
        for (x, scale, offset) in [(k, key_scale, key_offset), (v, value_scale, value_offset)] {
            let steps = self.e.steps(&padded(scale, 1.0));
            let offsets = Vec::from_iter(padded(offset, 0.0).iter().map(|it| it.round() as i8));
            *x = self.e.round_to_int8(*x, &steps, &offsets);
            let back = Vec::from_iter(offsets.iter().map(|&offset| -i32::from(offset)));
            constants.push(self.e.catalogue.add_constant(Type::F32, cast_slice(&steps)));
            constants.push(self.e.catalogue.add_constant(Type::I32, cast_slice(&back)));
        }
        constants
    }

    /// The kernel multiplies integers, so each head's query is rounded too.
    pub(super) fn int8_latents(
        &mut self,
        inputs: LatentInputs,
        LatentAttention { heads, rank, rope, scale, .. }: LatentAttention,
        scales: &LatentScales,
    ) -> Placed {
        let e = &mut self.e;
        let [q, latent, k_rope, q_rope] = [
            (inputs.q_latent, heads * rank),
            (inputs.latent, rank),
            (inputs.k_rope, rope),
            (inputs.q_rope, heads * rope),
        ]
        .map(|(x, width)| e.laid_out(x, Columns::dense(width)));
        let (by_head, step) = (e.steps(&scales.query), e.steps(&[scales.latent])[0]);
        let by_column = Vec::from_iter(by_head.iter().flat_map(|&it| vec![it; rank]));
        let reads = [
            e.round_to_int8(q.slot, &by_column, &vec![0; by_column.len()]),
            e.round_to_int8(latent.slot, &[step], &[0]),
            k_rope.slot,
            q_rope.slot,
        ];
        let scales = [Vec::from_iter(by_head.iter().map(|it| it * step)), vec![step; heads]]
            .map(|it| e.catalogue.add_constant(Type::F32, cast_slice(&it)));

        let stores = [reads[1], reads[2]].map(|it| self.store(Store::Strips(it.ty, it.width)));
        let (reach, out) = (self.reach(Reach::default()), self.e.like(q));
        let attention = Attention { heads, kv_heads: 1, scale: scale as f32 };
        self.e.emit(Action::Int8Latents { stores, reach, attention, scales }, &reads, &[out.slot]);
        out
    }
}

impl Emitter<'_> {
    /// The kernel divides by scales of 16 bits, so attention must multiply by just the same numbers.
    fn steps(&self, scales: &[f32]) -> Vec<f32> {
        let (half, least) = (self.backend.half(), half::f16::MIN_POSITIVE.to_f32());
        scales.iter().map(|scale| half.value(half.bits(scale.max(least)))).collect()
    }

    /// Emits `round(x / step + offset)`, with one step and offset, or with those of each column.
    fn round_to_int8(&mut self, x: Slot, steps: &[f32], offsets: &[i8]) -> Slot {
        let offsets = self.catalogue.add_constant(Type::I8, cast_slice(offsets));
        let (constants, out) =
            (vec![self.constant(steps), offsets], self.slot(x.rows, x.width, Type::I8));
        self.emit(Action::Launch { operation: Operation::Quantize, constants }, &[x], &[out]);
        out
    }
}
