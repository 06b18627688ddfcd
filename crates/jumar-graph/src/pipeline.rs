//! Cuts a decoder into the stages of a pipeline.
//!
//! The stages form a ring. The first has the embedding and the first layers, each further one has the
//! next layers, and the last hands its result back to the first, whose *tail* has the final norm and
//! the head. So sampling, the vision tower and any drafter stay beside the engine, and an embedding
//! that is tied to the head is held once.
//!
//! What crosses a cut is an output of one graph and an input of the next, so backends see nothing new.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Error, Graph, Kind, Op, Result, Setting, Value};

/// How many layers each stage of a pipeline has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Partition {
    /// So many stages, as equal as they can be. Any spare layers go to the last ones, since the first
    /// has the head too.
    Even(usize),
    /// One count for each stage.
    Layers(Vec<usize>),
}

/// Consecutive nodes of a graph, as a graph of their own. All values here are those of the whole.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Its nodes.
    pub graph: Graph,
    /// The value behind each of its inputs, in their order, as far as those are of its first stage.
    pub takes: Vec<Value>,
    /// The value behind each of its outputs.
    pub gives: Vec<Value>,
}

/// A decoder in pieces.
#[derive(Clone, Debug)]
pub struct Cut {
    /// The layers of each stage.
    pub layers: Vec<Range<usize>>,
    /// The nodes of each stage, and then the tail. That has the outputs of the whole.
    pub segments: Vec<Segment>,
}

impl Partition {
    /// How many stages there are.
    pub fn stages(&self) -> usize {
        match self {
            Self::Even(stages) => *stages,
            Self::Layers(counts) => counts.len(),
        }
    }

    /// `allowed` has the layers, in order, with which a stage after the first may begin.
    fn deal(&self, layers: usize, mut allowed: &[usize]) -> Result<Vec<Range<usize>>> {
        let (stages, most) = (self.stages(), allowed.len() + 1);
        if stages > most.min(layers) {
            let problem = match layers {
                0 => "only a decoder can be cut into stages".into(),
                _ if stages > layers => {
                    format!("it is {stages}, but the model has only {layers} layers")
                }
                _ => format!("it must be at most {most}, since layers share an indexer's choice"),
            };
            return Err(Error::of_setting(Setting::PipelineParallelSize, problem));
        }
        let mut starts = vec![0];
        match self {
            Self::Even(_) => {
                let mut even = 0;
                for stage in 1..stages {
                    even += (layers + stage - 1) / stages;
                    let choices = 0..allowed.len() - (stages - 1 - stage);
                    let nearest = choices.min_by_key(|&at| allowed[at].abs_diff(even));
                    let nearest = nearest.expect("enough are left for every stage");
                    starts.push(allowed[nearest]);
                    allowed = &allowed[nearest + 1..];
                }
                starts.push(layers);
            }
            Self::Layers(counts) => {
                for &count in counts {
                    starts.push(count.saturating_add(starts[starts.len() - 1]));
                }
                let problem = if starts[stages] != layers || counts.contains(&0) {
                    format!("each stage needs a layer, and all must add up to {layers}")
                } else if starts[1..stages].iter().any(|start| !allowed.contains(start)) {
                    format!(
                        "layers share an indexer's choice, so a stage can begin only at {allowed:?}"
                    )
                } else {
                    String::new()
                };
                if !problem.is_empty() {
                    let problem = format!("it is {counts:?}, but {problem}");
                    return Err(Error::at("VLLM_PP_LAYER_PARTITION", problem));
                }
            }
        }
        Ok(starts.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }
}

impl Cut {
    /// The graphs that `stage` runs. The first stage's are `all`, with its layers in the place of the
    /// decoder, and then the tail.
    pub fn graphs(&self, stage: usize, all: &[Graph]) -> Vec<Graph> {
        let mut graphs = vec![self.segments[stage].graph.clone()];
        if stage == 0 {
            graphs.extend(all[1..].iter().chain([&self.tail().graph]).cloned());
        }
        // Each stage has a cache of its own, whose layers count from 0.
        let (mut kv, mut entry) = (0.., 0..);
        for graph in &mut graphs {
            (graph.first_kv_layer, graph.first_entry_layer) = (kv.start, entry.start);
            let mut state = 0..;
            for node in &mut graph.nodes {
                let (layer, numbers) = match &mut node.op {
                    Op::PagedAttention { layer, .. } => (layer, &mut kv),
                    Op::LatentAttention { layer, .. } | Op::Indexer { layer, .. } => {
                        (layer, &mut entry)
                    }
                    Op::Convolution { layer, .. } | Op::GatedDelta { layer, .. } => {
                        (layer, &mut state)
                    }
                    _ => continue,
                };
                *layer = numbers.next().expect("it has no end");
            }
        }
        graphs
    }

    /// What follows the last layer.
    pub fn tail(&self) -> &Segment {
        self.segments.last().expect("there is a tail")
    }

    /// The values that `stage` hands on: those that a later stage takes from it or from one before, or
    /// from the step. The tail has the step at hand, so its inputs do not go round.
    pub fn carried(&self, stage: usize, whole: &Graph) -> Vec<Value> {
        let (earlier, later) = self.segments.split_at(stage + 1);
        let is_made = |value: &Value| earlier.iter().any(|it| it.gives.contains(value));
        let is_input = |value: &Value| matches!(whole.node(*value).op, Op::Input);
        let taken = later.iter().enumerate().flat_map(|(index, segment)| {
            let is_tail = index + 1 == later.len();
            segment.takes.iter().filter(move |it| is_made(it) || is_input(it) && !is_tail)
        });
        BTreeSet::from_iter(taken.map(|value| value.0)).into_iter().map(Value).collect()
    }
}

impl Graph {
    /// Cuts it between the layers that its builder [marked](crate::Scope::end_layer).
    pub fn cut(&self, partition: &Partition) -> Result<Cut> {
        let layers = partition.deal(self.layer_ends.len(), &self.allowed_starts())?;
        let ends = layers.iter().map(|layers| self.layer_ends[layers.end - 1]);
        let mut start = 0;
        let segments = ends.chain([self.nodes.len()]).enumerate().map(|(index, end)| {
            self.segment(std::mem::replace(&mut start, end)..end, index == layers.len())
        });
        Ok(Cut { segments: segments.collect(), layers })
    }

    /// The layers before which only floats would cross a cut. A backend may hold an indexer's result
    /// in any form, so it cannot leave a device.
    fn allowed_starts(&self) -> Vec<usize> {
        let layer = |value: Value| self.layer_ends.partition_point(|&end| end <= value.0);
        let mut allowed: BTreeSet<_> = (1..self.layer_ends.len()).collect();
        for (reader, node) in self.nodes() {
            for value in node.op.operands() {
                if self.node(value).shape.kind == Kind::Index && !self.is_from_step(value) {
                    (layer(value)..layer(reader)).for_each(|it| _ = allowed.remove(&(it + 1)));
                }
            }
        }
        allowed.into_iter().collect()
    }

    /// Whether each segment that needs `value` computes it from the step. On a device that rounds its
    /// values, the angles of RoPE would not survive being an output.
    fn is_from_step(&self, value: Value) -> bool {
        let node = self.node(value);
        match node.op {
            Op::Input => node.stage == 0,
            Op::Slice { x, .. } => self.is_from_step(x),
            _ => false,
        }
    }

    fn segment(&self, nodes: Range<usize>, is_tail: bool) -> Segment {
        let own = || nodes.clone().map(Value).filter(|&value| !self.is_from_step(value));
        let read_later: HashSet<_> =
            self.nodes[nodes.end..].iter().flat_map(|node| node.op.operands()).collect();
        let gives = match is_tail {
            true => self.outputs.clone(),
            false => {
                own().filter(|it| read_later.contains(it) || self.outputs.contains(it)).collect()
            }
        };
        let (mut needed, mut unseen) =
            (BTreeSet::new(), Vec::from_iter(own().chain(gives.clone())));
        let is_computed = |value: Value| nodes.contains(&value.0) || self.is_from_step(value);
        while let Some(value) = unseen.pop() {
            if needed.insert(value.0) && is_computed(value) {
                unseen.extend(self.node(value).op.operands());
            }
        }

        let (extents, bounds) = (self.extents.clone(), self.bounds);
        let mut graph = Self { extents, bounds, ..Self::default() };
        let (mut takes, mut renamed) = (Vec::new(), HashMap::new());
        for value in needed.into_iter().map(Value) {
            let mut node = self.node(value).clone();
            if !is_computed(value) {
                node.op = Op::Input;
            }
            node.op.operands_mut().into_iter().for_each(|operand| *operand = renamed[&*operand]);
            match node.op {
                Op::Input if node.stage == 0 => takes.push(value),
                Op::PagedAttention { layer, .. } => {
                    graph.kv_layers.push(self.kv_layers[layer - self.first_kv_layer].clone())
                }
                _ => {}
            }
            renamed.insert(value, Value(graph.nodes.len()));
            graph.nodes.push(node);
        }
        graph.outputs = gives.iter().map(|value| renamed[value]).collect();
        graph.adapters = self.adapters.clone().filter(|_| !is_tail).map(|mut slots| {
            let matrices = graph.nodes.iter().flat_map(|node| node.op.matrices());
            let paths: HashSet<_> = matrices.map(|matrix| &matrix.path).collect();
            slots.layers.retain(|path, _| paths.contains(path));
            slots
        });
        Segment { graph, takes, gives }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_dealt_in_order_and_none_is_left_out() {
        let any = &[1, 2, 3, 4, 5, 6, 7];
        assert_eq!(Partition::Even(3).deal(8, any), Ok(vec![0..2, 2..5, 5..8]));
        assert_eq!(Partition::Layers(vec![7, 1]).deal(8, any), Ok(vec![0..7, 7..8]));
        for counts in [vec![7, 2], vec![8, 0], vec![usize::MAX, 9], vec![1; 9]] {
            assert!(Partition::Layers(counts).deal(8, any).is_err());
        }
    }

    #[test]
    fn layers_that_must_stay_together_do() {
        assert_eq!(Partition::Even(2).deal(8, &[1, 5, 7]), Ok(vec![0..5, 5..8]));
        assert_eq!(Partition::Even(4).deal(8, &[5, 6, 7]), Ok(vec![0..5, 5..6, 6..7, 7..8]));
        assert!(Partition::Even(3).deal(8, &[4]).is_err());
        assert!(Partition::Layers(vec![3, 5]).deal(8, &[4]).is_err());
    }
}
