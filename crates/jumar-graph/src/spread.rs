//! Narrows a rank's [share](Graph::share) further, to some of a step's rows and to its own experts.
//!
//! The first stage of a graph that uses the cache is computed for the rows of the rank's group only.
//! If groups have their own sequences, that goes for the ops that use the cache too. If they divide
//! the rows of the same sequences, they trade rows for heads before each such op, and back after it.
//! The op then sees whole sequences, as it would in one group, and gives the same bits. What later
//! stages and the caller read is made whole again.

use std::collections::HashMap;
use std::ops::Range;

use crate::graph::digest_of;
use crate::share::{Portion, cut, narrow_expert, share_heads};
use crate::split::Split;
use crate::{
    Axis, Deal, Dim, Error, Exchanged, ExpertLayout, Experts, Graph, Node, Op, Redistribution,
    Result, Rows, Setting, Value,
};

struct Spreading<'a> {
    whole: &'a Graph,
    own: Graph,
    /// This rank's group, and how many there are.
    place: (usize, usize),
    /// For each value of the whole graph, the ways in which the groups have it. The first is computed.
    forms: Vec<Vec<(Deal, Value)>>,
    /// The columns in which some heads read a value.
    wanted: HashMap<Value, Vec<Range<usize>>>,
}

impl Graph {
    /// Whether the groups along [`Axis::Rows`] divide the rows of its first stage.
    pub fn deals_rows(&self) -> bool {
        self.shared().mesh.count(Axis::Rows) > 1 && self.tokens().is_some()
    }

    /// The dimension of the ops that use the cache.
    pub fn tokens(&self) -> Option<Dim> {
        self.nodes.iter().find(|node| node.op.pool().is_some()).map(|node| node.shape.rows.dim)
    }

    /// Its mixtures, in order.
    pub fn mixtures(&self) -> impl Iterator<Item = &Experts> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Experts { experts, .. } => Some(experts),
            _ => None,
        })
    }

    /// A copy that serves to check steps, without the long lists of its experts' matrices.
    pub fn without_experts(&self) -> Self {
        let mut copy = self.without_nodes();
        copy.nodes.extend(self.nodes.iter().map(|node| match node.op {
            Op::Experts { x, logits, ref experts } => {
                let op = Op::Experts { x, logits, experts: experts.holding(0, Vec::new()) };
                Node { name: node.name.clone(), op, ..*node }
            }
            _ => node.clone(),
        }));
        copy
    }

    /// What the rank of this share computes. If the mesh exchanges rows, the graph's mixtures are
    /// layers `first_layer` and on of `layouts`. Its steps need an [`Exchange`](crate::Exchange).
    ///
    /// If it [deals rows](Self::deals_rows), it has each dimension twice: first for all groups, and
    /// then for its own. The inputs of the first stage have its own rows.
    pub fn spread(&self, layouts: &[ExpertLayout], first_layer: usize) -> Result<Self> {
        let (share, mut own) = (self.shared(), self.without_nodes());
        let place = if self.deals_rows() { share.place(Axis::Rows) } else { (0, 1) };
        if place.1 > 1 {
            own.extents.extend(&self.extents);
        }
        let (forms, wanted) = Default::default();
        let mut spreading = Spreading { whole: self, own, place, forms, wanted };
        spreading.follow_heads();
        let mut layer = first_layer;
        for (value, node) in self.nodes() {
            if node.stage > 0 && self.nodes[value.0 - 1].stage == 0 {
                spreading.complete_first_stage();
            }
            let op = match node.op {
                Op::Experts { x, logits, ref experts } if share.mesh.exchanges => {
                    let exchanged = Exchanged { layer, all: node.shape.rows };
                    layer += 1;
                    let experts = self.held(node, experts, &layouts[exchanged.layer], exchanged)?;
                    Op::Experts { x, logits, experts }
                }
                _ => node.op.clone(),
            };
            spreading.add(value, op);
        }
        spreading.own.outputs = self.outputs.iter().map(|&it| spreading.complete(it)).collect();
        Ok(Self { digest: Some(self.spread_digest()), ..spreading.own })
    }

    /// A whole expert gives a row the same result wherever it is, and a group's own sequences do not
    /// depend on the other groups. So only these splits set a spread graph apart from its share.
    fn spread_digest(&self) -> u64 {
        let mesh = self.shared().mesh;
        let exchanges = mesh.exchanges && self.mixtures().next().is_some();
        let slices = if exchanges { mesh.ranks() / mesh.expert_groups } else { 1 };
        match [mesh.context, mesh.sequence, slices] {
            [1, 1, 1] => self.digest(),
            splits => digest_of([(self.digest(), splits)]),
        }
    }

    /// This rank's slice of the experts in its slots.
    fn held(
        &self,
        node: &Node,
        all: &Experts,
        layout: &ExpertLayout,
        exchanged: Exchanged,
    ) -> Result<Experts> {
        let ((rank, ranks), width) = (self.shared().place(Axis::All), all.held[0].up.outputs());
        let slices = ranks / layout.groups();
        let inner = cut(width, rank % slices, slices).ok_or_else(|| {
            let problem = format!("an expert of {width} columns cannot be cut in {slices}");
            Error::unsupported(&node.name, problem)
                .with_advice("raise", Setting::EnableExpertParallel)
        })?;
        let held =
            layout.held(rank / slices).iter().map(|&it| narrow_expert(&all.held[it], &inner));
        Ok(Experts { exchanged: Some(exchanged), ..all.holding(0, held.collect()) })
    }
}

impl Spreading<'_> {
    /// Notes how heads will want their operands, so that a convolution before them can oblige.
    fn follow_heads(&mut self) {
        for (value, _) in self.whole.nodes() {
            if let Some(portions) = self.portions(value)
                && let Split::Heads(runs, _) = self.whole.split(value)
            {
                for (operand, runs) in runs.operands {
                    self.wanted.insert(operand, self.columns(operand, &portions, runs));
                }
            }
        }
    }

    /// Each group's heads of `value`, if it has enough.
    fn portions(&self, value: Value) -> Option<Vec<Portion>> {
        let Split::Heads(runs, groups) = self.whole.split(value) else { return None };
        (0..self.place.1).map(|it| share_heads(runs.count, groups, (it, self.place.1))).collect()
    }

    /// The columns of a `value` of so many `runs` that cover each group's portion.
    fn columns(&self, value: Value, portions: &[Portion], runs: usize) -> Vec<Range<usize>> {
        let width = self.whole.node(value).shape.width;
        portions.iter().map(|portion| portion.among(runs).columns(width)).collect()
    }

    fn everywhere(&self, value: Value) -> Deal {
        Deal::Columns(vec![0..self.whole.node(value).shape.width; self.place.1])
    }

    /// How the groups have the result of `value`'s node, and each of its operands.
    fn deals(&self, value: Value) -> (Deal, Vec<Deal>) {
        let (node, operands) = (self.whole.node(value), self.whole.node(value).op.operands());
        let by_rows = |&value: &Value| Deal::Rows(self.whole.node(value).shape.rows.dim);
        let mut whole: Vec<_> = operands.iter().map(|&it| self.everywhere(it)).collect();
        if self.place.1 == 1 || node.stage > 0 {
            return (self.everywhere(value), whole);
        }
        if node.op.pool().is_none() || self.whole.shared().mesh.context == 1 {
            return (by_rows(&value), operands.iter().map(by_rows).collect());
        }
        match (self.whole.split(value), self.portions(value), self.wanted.get(&value)) {
            (Split::Heads(runs, _), Some(portions), _) => {
                for (deal, (operand, runs)) in whole.iter_mut().zip(runs.operands) {
                    *deal = Deal::Columns(self.columns(operand, &portions, runs));
                }
                (Deal::Columns(self.columns(value, &portions, runs.count)), whole)
            }
            (Split::Runs(_), _, Some(wanted)) => {
                (Deal::Columns(wanted.clone()), vec![Deal::Columns(wanted.clone())])
            }
            _ => (self.everywhere(value), whole),
        }
    }

    /// Adds the group's part of the node of `value`, with this `op`.
    fn add(&mut self, value: Value, mut op: Op) {
        let (Node { name, shape, stage, .. }, (deal, operands)) =
            (self.whole.node(value), self.deals(value));
        for (operand, deal) in op.operands_mut().into_iter().zip(operands) {
            *operand = self.fetch(*operand, deal);
        }
        let is_exchanged =
            matches!(&op, Op::Experts { experts, .. } if experts.exchanged.is_some());
        let mut node = Node { name: name.clone(), op, shape: *shape, stage: *stage };
        match &deal {
            Deal::Rows(_) => node.shape.rows = self.own_rows(shape.rows),
            Deal::Columns(columns) if columns[self.place.0].len() < shape.width => {
                self.own.keep_columns(&mut node, &columns[self.place.0]);
            }
            Deal::Columns(_) => {}
        }
        let (x, shape) = (Value(self.own.nodes.len()), node.shape);
        self.own.nodes.push(node);
        // Each row is zeros on all but one rank, so this sum is exact.
        if is_exchanged && self.whole.shared().mesh.tensor > 1 {
            let sum = Node { name: name.clone(), op: Op::AllReduce { x }, shape, stage: *stage };
            self.own.nodes.push(sum);
        }
        self.forms.push(vec![(deal, Value(self.own.nodes.len() - 1))]);
    }

    /// A value of the whole graph, as the groups have it under `to`.
    fn fetch(&mut self, value: Value, to: Deal) -> Value {
        if let Some((_, known)) = self.forms[value.0].iter().find(|(deal, _)| *deal == to) {
            return *known;
        }
        let (&Node { ref name, mut shape, stage, .. }, (from, x)) =
            (self.whole.node(value), self.forms[value.0][0].clone());
        let how = Redistribution { axis: Axis::Rows, width: shape.width, from, to: to.clone() };
        shape.width = how.columns(&to, self.place.0).len();
        if let Deal::Rows(_) = to {
            shape.rows = self.own_rows(shape.rows);
        }
        let (op, fetched) = (Op::Redistribute { x, how }, Value(self.own.nodes.len()));
        self.own.nodes.push(Node { name: name.clone(), op, shape, stage });
        self.forms[value.0].push((to, fetched));
        fetched
    }

    fn complete(&mut self, value: Value) -> Value {
        self.fetch(value, self.everywhere(value))
    }

    /// Makes whole what is read after the first stage, while all groups are still running.
    fn complete_first_stage(&mut self) {
        let whole = self.whole;
        let later = whole.nodes.iter().filter(|node| node.stage > 0);
        for value in later.flat_map(|node| node.op.operands()).chain(whole.outputs.clone()) {
            if whole.node(value).stage == 0 {
                self.complete(value);
            }
        }
    }

    fn own_rows(&self, all: Rows) -> Rows {
        Dim(all.dim.0 + self.whole.extents.len()).times(all.times)
    }
}
