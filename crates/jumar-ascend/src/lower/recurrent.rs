//! Lowers the convolution and the gated delta rule.

use bytemuck::cast_slice;
use jumar_graph::{DeltaHeads, DeltaRule, Parameter, Result, Value};

use super::emitter::Placed;
use super::{Action, Lowering, Slot, Store};
use crate::columns::Columns;
use crate::device::{Operation, Type};
use crate::weights::Vector;

/// The most tokens that the delta rule takes into a state at once.
pub const PIECE: usize = 64;

/// What the delta rule needs beside its rows.
pub struct Delta {
    pub store: usize,
    /// With the sizes as they are padded.
    pub heads: DeltaHeads,
    /// Matrices of [`PIECE`] squared: the lower triangle, the identity, and then for blocks of 1, 2, 4
    /// and so on, -1 in each block that joins a pair of them on the diagonal.
    pub triangles: Vector,
    pub minus_one: Vector,
}

impl Lowering<'_> {
    pub(super) fn convolution(
        &mut self,
        value: Value,
        x: Value,
        kernel: &Parameter,
    ) -> Result<Placed> {
        self.e.checkpoint.check_parameter(kernel)?;
        let (x, taps) = (self.e.laid_out(x, self.layout(value)), kernel.width);
        let (ty, rows) = (self.e.half(), x.slot.rows);
        let (store, e) = (self.store(Store::State(ty, (taps - 1) * x.slot.width)), &mut self.e);
        let kernel = e.catalogue.add_parameter(kernel, (ty, x.columns), |weight| weight);
        let (terms, sum) = (e.place(rows.dim.times(rows.times * taps), x.columns), e.like(x));
        e.emit(Action::Convolution { store, kernel }, &[x.slot], &[terms.slot]);
        e.emit(Action::SumTerms(taps), &[terms.slot], &[sum.slot]);
        Ok(e.launch(Operation::Swish, &[sum.slot], sum))
    }

    pub(super) fn gated_delta(
        &mut self,
        [q, k, v, a, b]: [Value; 5],
        rule: &DeltaRule,
    ) -> Result<Placed> {
        let (of, gates) = (rule.heads, Columns::plain(rule.heads.value));
        let root = (of.key_size as f32).sqrt();
        let [q, k] = [(q, 1.0 / root), (k, 1.0)].map(|(x, length)| self.with_length(x, of, length));
        let e = &mut self.e;
        let [v, a, b] =
            [(v, layouts(of)[2]), (a, gates), (b, gates)].map(|(x, it)| e.laid_out(x, it));

        [&rule.a_log, &rule.dt_bias]
            .into_iter()
            .try_for_each(|it| e.checkpoint.check_parameter(it))?;
        let bias = e.catalogue.add_parameter(&rule.dt_bias, (Type::F32, gates), |bias| bias);
        let rate = e.catalogue.add_parameter(&rule.a_log, (Type::F32, gates), |log| -log.exp());
        let (decays, strengths) = (e.slot(a.slot.rows, a.slot.width, Type::F32), e.like(b));
        e.emit(Action::LogDecay { bias, rate }, &[a.slot], &[decays]);
        e.launch(Operation::Sigmoid, &[b.slot], strengths);

        let [key_size, value_size] =
            [of.key_size, of.value_size].map(|it| Columns::head(it).padded());
        let delta = Delta {
            triangles: e.catalogue.add_constant(Type::F32, cast_slice(&triangles())),
            minus_one: e.catalogue.add_constant(Type::F32, cast_slice(&[-1f32])),
            heads: DeltaHeads { key_size, value_size, ..of },
            store: self.store(Store::State(Type::F32, of.value * value_size * key_size)),
        };
        let (reads, out) = ([q, k, v.slot, strengths.slot, decays], self.e.like(v));
        self.e.emit(Action::GatedDelta(delta), &reads, &[out.slot]);
        Ok(out)
    }

    /// Queries or keys with each head brought to `length`, which is an RMS norm with an even gain.
    fn with_length(&mut self, x: Value, heads: DeltaHeads, length: f32) -> Slot {
        let (size, e) = (Columns::head(heads.key_size).padded(), &mut self.e);
        let x = e.laid_out(x, layouts(heads)[0]);
        let (out, rows) = (e.like(x).slot, x.slot.rows.dim.times(x.slot.rows.times * heads.key));
        let operation = Operation::RmsNorm { epsilon: DeltaRule::EPSILON / size as f32 };
        let constant = Some(e.constant(&vec![length / (size as f32).sqrt(); size]));
        let [from, to] = [x.slot, out].map(|slot| Slot { rows, width: size, ..slot });
        e.emit(Action::Launch { operation, constants: Vec::from_iter(constant) }, &[from], &[to]);
        out
    }
}

/// The layouts of queries, keys and values.
pub fn layouts(heads: DeltaHeads) -> [Columns; 3] {
    let keys = Columns::head(heads.key_size).repeat(heads.key);
    [keys, keys, Columns::head(heads.value_size).repeat(heads.value)]
}

/// See [`Delta::triangles`].
fn triangles() -> Vec<f32> {
    let element = |at: usize| match (at / PIECE / PIECE, at / PIECE % PIECE, at % PIECE) {
        (0, row, column) => f32::from(column <= row),
        (1, row, column) => f32::from(column == row),
        (number, row, column) => {
            let [row, column] = [row, column].map(|it| it >> (number - 2));
            -f32::from(row % 2 == 1 && column + 1 == row)
        }
    };
    (0..(2 + PIECE.ilog2() as usize) * PIECE * PIECE).map(element).collect()
}
