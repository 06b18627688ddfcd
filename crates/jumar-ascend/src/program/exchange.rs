//! Exchanges rows with other ranks through the host, and moves experts' weights.

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{Op, Value};

use super::run::{Ran, Run, Weights, unpack};
use crate::columns::Columns;
use crate::device::{Outcome, Stream, Tensor};
use crate::lower::{Action, Routine};

impl Run<'_> {
    pub fn redistribute(
        &mut self,
        value: Value,
        [from, to]: [Columns; 2],
        [x, out]: [Tensor; 2],
    ) -> Ran {
        let node = self.routine.graph.node(value);
        let Op::Redistribute { how, .. } = &node.op else { unreachable!("it redistributes") };
        let (x, mut rows) = (self.on_host(x, from)?, vec![0.0; out.dim(0) * to.width()]);
        self.step.exchange(&node.name)?.redistribute(how, &x, &mut rows)?;
        self.send(&rows, to, out)
    }

    /// Routes the rows of `x`, and fills `sorted` with those that come to this rank's experts.
    pub fn dispatch(
        &mut self,
        value: Value,
        [x, logits]: [(Tensor, Columns); 2],
        [sorted, experts, ends, shares]: [Tensor; 4],
    ) -> Ran {
        let (node, (rows, columns)) = (self.routine.graph.node(value), x);
        let Op::Experts { experts: mixture, .. } = &node.op else { unreachable!("it has experts") };
        let (choices, x) = (self.choices(value, logits)?, self.on_host(rows, columns)?);
        let (layer, width) = (mixture.exchanged.expect("it exchanges").layer, columns.width());
        let chosen = Vec::from_iter(choices.iter().map(|choice| choice.expert));
        let dispatch = self.step.exchange(&node.name)?.dispatch(layer, (&x, width), &chosen)?;

        let mut bits = vec![0; choices.len()];
        choices.iter().for_each(|choice| bits[choice.term] = self.half().bits(choice.share));
        self.upload(&bits, shares)?;
        let slot = |place| dispatch.ends.partition_point(|&end| end <= place) as i32;
        let (count, arrived) = (dispatch.order.len(), dispatch.rows());
        self.upload(&Vec::from_iter((0..count).map(slot)), experts)?;
        let rows = dispatch.order.iter().flat_map(|number| &arrived[number * width..][..width]);
        self.send(&Vec::from_iter(rows.copied()), columns, sorted.rows(0..count))?;
        if self.step.audit {
            self.stream.zero(sorted.rows(count..sorted.dim(0)).region())?;
        }
        self.expert_ends = dispatch.ends.clone();
        self.dispatch = Some(dispatch);
        // With no rows on any rank, there is no room for the ends, and no use for them.
        if sorted.dim(0) > 0 { self.upload_ends(ends) } else { Ok(()) }
    }

    /// Trades the `results` of those rows for the `terms` of this rank's own, which have `chosen`
    /// each, the first of every row coming first.
    pub fn combine(
        &mut self,
        chosen: usize,
        columns: Columns,
        [results, terms]: [Tensor; 2],
    ) -> Ran {
        let mut dispatch = self.dispatch.take().expect("a dispatch comes first");
        let results = self.on_host(results.rows(0..dispatch.order.len()), columns)?;
        let (returned, places) = dispatch.combine(&results)?;
        drop(results);
        let (width, rows) = (columns.width(), places.len() / chosen);
        let mut all = vec![0.0; places.len() * width];
        for (term, out) in all.chunks_mut(width).enumerate() {
            if let Some(place) = places[term % rows * chosen + term / rows] {
                out.copy_from_slice(&returned[place * width..][..width]);
            }
        }
        self.send(&all, columns, terms)
    }

    /// The rows of `x`, which are laid out as `columns`, without their padding.
    pub fn on_host(&mut self, x: Tensor, columns: Columns) -> Ran<Vec<f32>> {
        let mut rows = vec![0.0; x.dim(0) * columns.width()];
        // A download meets the rest of the tensor group, who may have rows when this rank has none.
        let bits = self.download(Some(x).filter(|_| !rows.is_empty()).as_slice())?;
        unpack(&bits, (x.half(), columns), &mut rows);
        Ok(rows)
    }
}

/// The numbers of the linear layers that hold the experts of an exchanged `layer`.
pub fn linears_of(routines: &[Routine], layer: usize) -> Vec<usize> {
    let mut found = Vec::new();
    for routine in routines {
        let is_layer = |value| match &routine.graph.node(value).op {
            Op::Experts { experts, .. } => experts.exchanged.is_some_and(|it| it.layer == layer),
            _ => false,
        };
        let actions = routine.stages.iter().flatten().map(|instruction| &instruction.action);
        let rest = actions
            .skip_while(|it| !matches!(it, Action::Dispatch { value, .. } if is_layer(*value)));
        for action in rest.take_while(|it| !matches!(it, Action::Combine { .. })) {
            found.extend(if let Action::ExpertLinear(number) = *action {
                Some(number)
            } else {
                None
            });
        }
    }
    found
}

impl Weights {
    /// Appends one `member` of each of these `linears` to `words`.
    pub fn read_members(
        &self,
        stream: &mut Stream,
        (linears, member): (&[usize], usize),
        words: &mut Vec<f32>,
    ) -> Outcome {
        for linear in linears.iter().map(|&number| &self.catalogue.linears[number]) {
            words.push(f32::from(linear.has_bias));
            for region in linear.regions(self.memory, member) {
                let start = words.len();
                words.resize(start + region.bytes() / 4, 0.0);
                stream.download([region], cast_slice_mut(&mut words[start..]))?;
            }
        }
        Ok(())
    }

    /// Replaces them by what that gave on another rank.
    pub fn write_members(
        &mut self,
        stream: &mut Stream,
        (linears, member): (&[usize], usize),
        mut words: &[f32],
    ) -> Outcome {
        let mut take = |count| words.split_off(..count).expect("both ranks have the same layers");
        for &number in linears {
            let linear = &mut self.catalogue.linears[number];
            linear.has_bias |= take(1)[0] > 0.0;
            for region in linear.regions(self.memory, member) {
                stream.upload(cast_slice(take(region.bytes() / 4)), region)?;
            }
        }
        stream.wait()
    }
}
