//! One table of random cases that holds any backend to the reference.

mod adapters;
mod cases;
mod sampling;
mod trial;
mod weights;

use std::ops::Range;
use std::sync::Arc;

pub use trial::{Alone, Magnitudes, Scale, Trial};
pub use weights::RandomWeights;

use self::sampling::OwnedRow;
use crate::reference::Reference;
use crate::{
    Backend, BlockTables, Cache, Data, Encoding, Graph, Kind, Op, Result, Sampled, SequenceRows,
    Step,
};

/// Is told what a device is about to do, in case it does not come back.
pub type Observer = Arc<dyn Fn(&str) + Send + Sync>;

/// What a case exercises. Together they cover every encoding, and every op but the collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Subject {
    /// Plain and blended look-ups, in a table that is also a head.
    Embed,
    /// Products with bf16, f16 or f32 weights.
    Linear,
    /// Int8 products with a scale for each row of the input.
    DynamicInt8,
    /// Int8 products with one calibrated scale.
    StaticInt8,
    /// Products of int8 weights and float inputs.
    WeightOnlyInt8,
    /// Products of four-bit weights, in groups of every kind.
    Int4,
    /// Products of FP8 weights and float inputs.
    Fp8,
    /// Norms, sums, activations and RoPE.
    Elementwise,
    /// Scaling, slices, the sigmoid, and RoPE on part of a head.
    Columns,
    /// Gather, scatter and join.
    MoveRows,
    /// Causal attention through the KV cache.
    PagedAttention,
    /// Causal attention with sliding windows and other scales, beside a layer without.
    WindowAttention,
    /// The convolution and the gated delta rule, which go on from saved states.
    GatedDelta,
    /// A product for each head, by its rows of one tensor and by their transpose.
    HeadLinear,
    /// Latent attention through the cache.
    LatentAttention,
    /// An indexer, and two layers of latent attention over the keys that it chooses.
    IndexedAttention,
    /// Attention within segments, run in slices.
    SegmentAttention,
    /// A mixture of experts, with float weights.
    Experts,
    /// A mixture that routes by sigmoids, a bias and groups.
    SigmoidRouting,
    /// Rows under a gate of one column.
    Gate,
    /// Sampling, from rows that a stage of its own selects.
    Sample,
}

impl Subject {
    /// Every subject.
    pub const ALL: [Self; 21] = [
        Self::Embed,
        Self::Linear,
        Self::DynamicInt8,
        Self::StaticInt8,
        Self::WeightOnlyInt8,
        Self::Int4,
        Self::Fp8,
        Self::Elementwise,
        Self::Columns,
        Self::MoveRows,
        Self::PagedAttention,
        Self::WindowAttention,
        Self::GatedDelta,
        Self::HeadLinear,
        Self::LatentAttention,
        Self::IndexedAttention,
        Self::SegmentAttention,
        Self::Experts,
        Self::SigmoidRouting,
        Self::Gate,
        Self::Sample,
    ];
}

/// Declares a test for each [`Subject`], which calls `$check` with it.
#[macro_export]
macro_rules! test_each_subject {
    ($check:expr) => {
        $crate::test_each_subject! {
            $check;
            embed: Embed,
            linear: Linear,
            dynamic_int8: DynamicInt8,
            static_int8: StaticInt8,
            weight_only_int8: WeightOnlyInt8,
            int4: Int4,
            fp8: Fp8,
            elementwise: Elementwise,
            columns: Columns,
            move_rows: MoveRows,
            paged_attention: PagedAttention,
            window_attention: WindowAttention,
            gated_delta: GatedDelta,
            head_linear: HeadLinear,
            latent_attention: LatentAttention,
            indexed_attention: IndexedAttention,
            segment_attention: SegmentAttention,
            experts: Experts,
            sigmoid_routing: SigmoidRouting,
            gate: Gate,
            sample: Sample,
        }
    };
    ($check:expr; $($name:ident: $subject:ident,)*) => {
        $(#[test]
        fn $name() {
            ($check)($crate::conformance::Subject::$subject);
        })*

        #[test]
        fn every_subject_is_covered() {
            use $crate::conformance::Subject;
            assert_eq!([$(Subject::$subject),*], Subject::ALL);
        }
    };
}

/// A graph, its weights and the steps to run on it.
pub struct Case {
    graph: Graph,
    weights: RandomWeights,
    cache: Cache,
    steps: Vec<OwnedStep>,
}

#[derive(Default)]
struct OwnedStep {
    stage: usize,
    spans: Vec<Range<usize>>,
    floats: Vec<Vec<f32>>,
    indices: Vec<Vec<u32>>,
    sequences: Vec<(Range<usize>, BlockTables)>,
    sampling: Vec<OwnedRow>,
}

/// Each output of a case, over all its steps.
#[derive(Debug, PartialEq)]
pub struct Outputs(Vec<Vec<f32>>);

impl Case {
    /// The case that `seed` draws for `subject`.
    pub fn new(subject: Subject, seed: u64) -> Result<Self> {
        cases::build(subject, seed, None)
    }

    /// A case that is quick enough to run at every start, yet fills a tile and leaves a remainder.
    /// Its float weights are bf16, as most checkpoints' are.
    pub fn small(subject: Subject) -> Result<Self> {
        cases::build(subject, 0, Some(19))
    }

    /// The same case with every matrix in `encoding`, which must suit rows of any length.
    pub fn stored_as(self, encoding: Encoding) -> Self {
        Self { weights: RandomWeights { encoding, ..self.weights }, ..self }
    }

    /// What the outputs should be.
    pub fn expected(&self) -> Result<Outputs> {
        self.run(&Reference::default())
    }

    /// What they are on `backend`.
    pub fn run(&self, backend: &dyn Backend) -> Result<Outputs> {
        let compiled = backend.compile(std::slice::from_ref(&self.graph), &self.weights)?;
        let mut program = compiled.load(&self.weights, self.cache, &|_| ())?;
        self.write_adapters(&mut *program)?;
        let mut outputs = vec![Vec::new(); self.graph.outputs().len()];
        // Ids and ranks are compared apart, so that their size hides no error in the logprobs.
        let mut whole_numbers = Vec::new();
        for step in &self.steps {
            let (mut floats, mut indices) = (step.floats.iter(), step.indices.iter());
            let input = |kind| match kind {
                Kind::Float => floats.next().map(|data| Data::Floats(data)),
                Kind::Index => indices.next().map(|data| Data::Indices(data)),
            };
            let kinds = self.graph.inputs_of(step.stage).map(|(_, node)| node.shape.kind);
            let inputs: Vec<_> = kinds.filter_map(input).collect();
            let sequences: Vec<_> = (step.sequences.iter())
                .map(|(positions, tables)| SequenceRows { positions: positions.clone(), tables })
                .collect();
            program.run(&Step {
                stage: step.stage,
                spans: &step.spans,
                inputs: &inputs,
                sequences: &sequences,
                adapters: &self.adapter_rows(&step.spans),
                sampling: &step.sampling.iter().map(OwnedRow::borrow).collect::<Vec<_>>(),
                ..Step::default()
            })?;
            for (&value, output) in self.graph.outputs().iter().zip(&mut outputs) {
                match self.graph.node(value) {
                    node if node.stage != step.stage => {}
                    node if matches!(node.op, Op::Sample { .. }) => {
                        for row in Sampled::rows(program.output(0, value)) {
                            output.extend([row.logprob].into_iter().chain(row.top_logprobs));
                            let ids = row.top_tokens.into_iter().chain([row.token]).map(|id| id.0);
                            whole_numbers
                                .extend(ids.chain([row.rank]).map(|n| n.cast_signed() as f32));
                        }
                    }
                    _ => output.extend(program.output(0, value)),
                }
            }
        }
        outputs.push(whole_numbers);
        Ok(Outputs(outputs))
    }
}

impl Outputs {
    /// The largest difference from `expected`, relative to the largest value of the same output
    /// or to 1. It is infinite if a length is wrong or a value is not a number.
    pub fn error(&self, expected: &Self) -> f32 {
        let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
            if found.len() != expected.len() || found.iter().any(|x| x.is_nan()) {
                return f32::INFINITY;
            }
            let scale = expected.iter().fold(1.0f32, |most, x| most.max(x.abs()));
            found.iter().zip(expected).map(|(a, b)| (a - b).abs() / scale).fold(0.0, f32::max)
        };
        self.0.iter().zip(&expected.0).map(error).fold(0.0, f32::max)
    }
}
