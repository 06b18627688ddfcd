//! Ends each stage with the instructions that check its results, or wait for them.

use jumar_graph::{Graph, Kind, Node, Op, Value};

use super::{Action, Instruction, Lowering};

/// A decoder whose body leaves it to its head to check the decodes.
#[derive(Clone, Copy)]
pub struct Handover {
    pub body: usize,
    /// The rows that the body keeps.
    pub kept: Value,
    /// Those of them that a step of the head takes.
    pub selected: Value,
    /// Whether the head may read the check for overflow too.
    pub has_watch: bool,
}

impl Lowering<'_> {
    /// These wait for the device, so they come after all else in their stages.
    pub(super) fn end_stages(&mut self) -> Option<Handover> {
        let graph = self.e.graph;
        let (sentinel, mut kept) = (sentinel(graph), None);
        if let Some(value) = sentinel {
            let node = graph.node(value);
            (self.e.name, self.e.stage) = (&node.name, node.stage);
            // The last stage of a pipeline has no head to leave the kept rows to. Where ranks exchange
            // rows, the head may not run here, and the body has waited anyway.
            let exchanges = graph.nodes().any(|(_, node)| node.op.exchanges());
            let has_head = graph.stages() > node.stage + 1 && !exchanges;
            kept = gathered_rows(graph, value).filter(|_| has_head);
            let x = self.e.any(value);
            self.e.emit(Action::CheckChunks { kept }, &[x.slot], &[]);
        }
        for &value in graph.outputs() {
            if !matches!(graph.node(value).op, Op::Sample { .. }) {
                // A residual leaves in f32, for the next stage of a pipeline to go on from.
                let (x, from) = self.gathered(value, graph.node(value));
                let wide = self.wide.get(&value).filter(|it| it.columns == from.columns);
                let x = wide.map_or(x, |it| it.slot);
                self.e.emit(Action::Output { value, from }, &[x], &[]);
            }
        }

        // A head's logits are checked on the host, which they come to anyway.
        let head =
            graph.sampled_logits().map(|logits| graph.node(logits).stage).filter(|&it| it > 0);
        let is_encoder = graph.is_encoder();
        for (stage, instructions) in self.e.stages.iter_mut().enumerate() {
            let Some(name) = instructions.last().map(|last| last.name.clone()) else { continue };
            let bare =
                |action| Instruction { name: name.clone(), action, reads: vec![], writes: vec![] };
            if self.e.backend.chip.family.saturates() && Some(stage) != head {
                instructions.insert(0, bare(Action::OpenWatch));
                instructions.push(bare(Action::CloseWatch));
            } else if is_encoder {
                instructions.push(bare(Action::Wait));
            }
        }

        let body = graph.node(sentinel?).stage;
        // Experts reorder the rows, and a body that has them waits in every layer anyway.
        let waits =
            |it: &Instruction| matches!(it.action, Action::Route { .. } | Action::Output { .. });
        let mut selections = graph.nodes().filter_map(|(_, node)| match node.op {
            Op::Gather { x, rows } if graph.node(x).stage == body && node.stage > body => {
                Some(rows)
            }
            _ => None,
        });
        let has_watch = head == Some(body + 1) && !self.e.stages[body].iter().any(waits);
        Some(Handover { body, kept: kept?, selected: selections.next()?, has_watch })
    }
}

/// The value by which a step's chunks are checked: the last with a row for each token. With ranks,
/// all have the same bits in it.
fn sentinel(graph: &Graph) -> Option<Value> {
    let (_, cached) = graph.nodes().find(|(_, node)| node.op.pool().is_some())?;
    let is_alike = |(_, node): &(Value, &Node)| {
        (node.stage, node.shape.rows, node.shape.kind)
            == (cached.stage, cached.shape.rows, Kind::Float)
            && !matches!(node.op, Op::AllGather { .. })
    };
    graph.nodes().filter(is_alike).last().map(|(value, _)| value)
}

/// The indices by which some of the rows of `value` are gathered, if they are.
fn gathered_rows(graph: &Graph, value: Value) -> Option<Value> {
    graph.nodes().find_map(|(_, node)| match node.op {
        Op::Gather { x, rows } if x == value => Some(rows),
        _ => None,
    })
}
