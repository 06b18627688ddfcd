//! The state of a lowering, and how values get the layouts that their readers need.

use std::collections::HashMap;

use bytemuck::cast_slice;
use jumar_graph::{Checkpoint, Error, Graph, Rows, Value};

use super::{Action, Instruction, Slot, Source};
use crate::backend::Ascend;
use crate::columns::Columns;
use crate::device::{Operation, Type};
use crate::weights::{Catalogue, Vector};

/// Rows on the device, and their layout.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub slot: Slot,
    pub columns: Columns,
}

pub struct Emitter<'a> {
    pub backend: &'a Ascend,
    pub graph: &'a Graph,
    pub checkpoint: &'a dyn Checkpoint,
    pub catalogue: &'a mut Catalogue,
    /// The node that is being lowered.
    pub name: &'a str,
    pub stage: usize,
    pub stages: Vec<Vec<Instruction>>,
    pub buffers: usize,
    /// The values that the device computes. Any other is the host's.
    pub values: HashMap<Value, Placed>,
    fed: HashMap<Source, Slot>,
}

impl<'a> Emitter<'a> {
    pub fn new(
        backend: &'a Ascend,
        graph: &'a Graph,
        checkpoint: &'a dyn Checkpoint,
        catalogue: &'a mut Catalogue,
    ) -> Self {
        let stages = (0..graph.stages()).map(|_| Vec::new()).collect();
        let (name, stage, buffers, values, fed) = Default::default();
        Self { backend, graph, checkpoint, catalogue, name, stage, stages, buffers, values, fed }
    }

    /// The type of values.
    pub fn half(&self) -> Type {
        Type::Half(self.backend.half())
    }

    pub fn slot(&mut self, rows: Rows, width: usize, ty: Type) -> Slot {
        self.buffers += 1;
        Slot { buffer: self.buffers - 1, rows, width, ty }
    }

    /// A new buffer for values.
    pub fn place(&mut self, rows: Rows, columns: Columns) -> Placed {
        Placed { slot: self.slot(rows, columns.padded(), self.half()), columns }
    }

    /// A new buffer like that of `x`.
    pub fn like(&mut self, x: Placed) -> Placed {
        self.place(x.slot.rows, x.columns)
    }

    pub fn emit(&mut self, action: Action, reads: &[Slot], writes: &[Slot]) {
        let (name, reads, writes) = (self.name.into(), reads.into(), writes.into());
        self.stages[self.stage].push(Instruction { name, action, reads, writes });
    }

    /// Emits one launch, and gives back `out`.
    pub fn launch(&mut self, operation: Operation, reads: &[Slot], out: Placed) -> Placed {
        self.emit(Action::Launch { operation, constants: Vec::new() }, reads, &[out.slot]);
        out
    }

    /// Emits `x * factors`, of which there is one, or one for each column.
    pub fn multiply(&mut self, x: Placed, factors: &[f32]) -> Placed {
        let (constants, out) = (vec![self.constant(factors)], self.like(x));
        self.emit(
            Action::Launch { operation: Operation::Multiply, constants },
            &[x.slot],
            &[out.slot],
        );
        out
    }

    /// `x` in the type `ty`.
    pub fn cast(&mut self, x: Placed, ty: Type) -> Placed {
        if x.slot.ty == ty {
            return x;
        }
        let slot = self.slot(x.slot.rows, x.slot.width, ty);
        self.emit(Action::Concatenate { runs: 1 }, &[x.slot], &[slot]);
        Placed { slot, ..x }
    }

    /// The error for a node that the chip cannot run.
    pub fn refuse(&self, problem: &str) -> Error {
        Error::unsupported(self.name, format!("{} cannot run it: {problem}", self.backend.chip))
    }

    pub fn constant(&mut self, values: &[f32]) -> Vector {
        let bits: Vec<_> = values.iter().map(|&value| self.backend.half().bits(value)).collect();
        self.catalogue.add_constant(self.half(), cast_slice(&bits))
    }

    /// `value` on the device, in whatever layout it has.
    pub fn any(&mut self, value: Value) -> Placed {
        let plain = Columns::plain(self.graph.node(value).shape.width);
        self.values.get(&value).copied().unwrap_or_else(|| self.laid_out(value, plain))
    }

    /// `value` on the device, laid out as `columns`.
    pub fn laid_out(&mut self, value: Value, columns: Columns) -> Placed {
        match self.values.get(&value) {
            Some(&placed) => self.repack(placed, columns),
            None => {
                let source = Source::Floats(value, columns);
                Placed { slot: self.feed(value, source, columns.padded(), self.half()), columns }
            }
        }
    }

    /// `x` in another layout. The usual models never need a launch for this, because their products
    /// already give the layouts that are wanted.
    pub fn repack(&mut self, x: Placed, columns: Columns) -> Placed {
        if x.columns == columns { x } else { self.select(x, columns, Some) }
    }

    /// Rows laid out as `columns`, of which each column is the one `from` `x`, or else zero.
    pub fn select(
        &mut self,
        x: Placed,
        columns: Columns,
        from: impl Fn(usize) -> Option<usize>,
    ) -> Placed {
        let mut sources = vec![None; columns.padded()];
        for column in 0..columns.width() {
            sources[columns.place(column)] = from(column).map(|it| x.columns.place(it));
        }
        if x.columns == columns && (0..columns.width()).all(|column| from(column) == Some(column)) {
            return x;
        }
        // The kernel is slow with single elements, so it is given the longest runs that there are.
        let mut grains =
            (0..=sources.len().trailing_zeros().min(x.slot.width.trailing_zeros())).rev();
        let (grain, indices) = (grains
            .find_map(|power| Some((1 << power, runs(&sources, 1 << power)?))))
        .expect("any columns are runs of one");
        let indices = self.catalogue.add_constant(Type::I32, cast_slice(&indices));
        let out = self.place(x.slot.rows, columns);
        self.emit(Action::Select { grain, indices }, &[x.slot], &[out.slot]);
        let kept: Vec<_> = sources.iter().map(|source| f32::from(source.is_some())).collect();
        if kept.contains(&0.0) { self.multiply(out, &kept) } else { out }
    }

    /// The number of rows that `angles` has, uploaded once in each stage that needs it.
    pub fn row_count(&mut self, angles: Value) -> Slot {
        let (source, rows) =
            (Source::RowCount(angles, self.stage), self.graph.node(angles).shape.rows);
        self.fed.get(&source).copied().unwrap_or_else(|| {
            let slot = self.slot(rows, 1, Type::I32);
            self.emit(Action::Feed(source), &[], &[slot]);
            self.fed.insert(source, slot);
            slot
        })
    }

    /// Has the host upload `source`, which is made from `value`, in that value's stage.
    pub fn feed(&mut self, value: Value, source: Source, width: usize, ty: Type) -> Slot {
        if let Some(&slot) = self.fed.get(&source) {
            return slot;
        }
        let node = self.graph.node(value);
        let slot = self.slot(node.shape.rows, width, ty);
        let (name, action) = (node.name.clone(), Action::Feed(source));
        self.stages[node.stage].push(Instruction {
            name,
            action,
            reads: vec![],
            writes: vec![slot],
        });
        self.fed.insert(source, slot);
        slot
    }
}

/// For each run of `grain` `sources`, the number of the run that it comes from, if all do come whole.
fn runs(sources: &[Option<usize>], grain: usize) -> Option<Vec<i32>> {
    let number = |run: &[Option<usize>]| {
        let number = run.iter().flatten().next().map_or(0, |source| source / grain);
        let mut places = run.iter().zip(number * grain..);
        places.all(|(source, place)| source.is_none_or(|it| it == place)).then_some(number as i32)
    };
    sources.chunks(grain).map(number).collect()
}
