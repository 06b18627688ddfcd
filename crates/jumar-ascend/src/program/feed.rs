//! Uploads a step's inputs, its embeddings and its angles.

use std::borrow::Cow;

use jumar_graph::{Data, Op, Value};

use super::run::{Ran, Run};
use crate::columns::Columns;
use crate::device::Tensor;
use crate::lower::Source;

impl<'a> Run<'a> {
    pub fn feed(&mut self, source: Source, out: Tensor) -> Ran {
        match source {
            Source::Indices(value) => {
                let indices = self.indices(value).to_vec();
                self.upload(&indices, out)
            }
            Source::RowCount(..) => self.upload(&[out.dim(0) as i32], out),
            Source::Floats(value, columns) => match self.routine.graph.node(value).op {
                Op::Embed { .. } => self.send(&self.embed(value), columns, out),
                _ => self.send(&self.input(value), columns, out),
            },
            Source::Wide(value, columns) => {
                let mut padded = vec![0.0; out.dim(0) * columns.padded()];
                columns.spread(1, &self.input(value), &mut padded);
                self.upload(&padded, out)
            }
            Source::Cosines(value, size) | Source::Sines(value, size) => {
                let pairs = self.routine.graph.node(value).shape.width / 2;
                let is_sine = matches!(source, Source::Sines(..));
                // What does not turn has an angle of zero.
                let (angles, mut rows) =
                    (self.input(value), vec![f32::from(!is_sine); out.dim(0) * size]);
                let own = angles.chunks(pairs).skip(is_sine.into()).step_by(2);
                for (half, own) in rows.chunks_mut(size / 2).zip(own.flat_map(|own| [own, own])) {
                    half[..pairs].copy_from_slice(own);
                }
                self.send(&rows, Columns::dense(size), out)
            }
        }
    }

    pub fn send(&mut self, rows: &[f32], columns: Columns, out: Tensor) -> Ran {
        let mut bits = vec![0; rows.len()];
        self.half().encode(rows, &mut bits);
        if columns.padded() == columns.width() {
            return self.upload(&bits, out);
        }
        let mut padded = vec![0; out.dim(0) * columns.padded()];
        columns.spread(1, &bits, &mut padded);
        self.upload(&padded, out)
    }

    /// This step's rows of an input of floats, or of a slice of one.
    fn input(&self, value: Value) -> Cow<'a, [f32]> {
        if let Op::Slice { x, run, ref taken } = self.routine.graph.node(value).op {
            return self
                .input(x)
                .chunks(run)
                .flat_map(|run| &run[taken.clone()])
                .copied()
                .collect();
        }
        let mut inputs = self.routine.graph.inputs_of(self.step.stage).zip(self.step.inputs);
        match inputs.find(|((input, _), _)| *input == value) {
            Some((_, Data::Floats(rows))) => Cow::Borrowed(rows),
            _ => unreachable!("an input is fed in its own stage, and the step was checked"),
        }
    }

    fn embed(&self, value: Value) -> Vec<f32> {
        let (graph, width) = (&self.routine.graph, self.routine.graph.node(value).shape.width);
        let Op::Embed { ids, mix, ref table } = graph.node(value).op else {
            unreachable!("it embeds")
        };
        let (table, terms) = (&self.weights.tables[table], graph.node(ids).shape.width);
        let ids = self.indices(ids);
        let mut rows = vec![0.0; ids.len() / terms * width];
        let Some(mix) = mix else {
            rows.chunks_mut(width).zip(ids).for_each(|(row, &id)| table.look_up(id as usize, row));
            return rows;
        };
        let mut entry = vec![0.0; width];
        for (at, (&id, share)) in ids.iter().zip(self.input(mix).iter()).enumerate() {
            table.look_up(id as usize, &mut entry);
            let row = &mut rows[at / terms * width..][..width];
            row.iter_mut().zip(&entry).for_each(|(sum, x)| *sum += share * x);
        }
        rows
    }
}
