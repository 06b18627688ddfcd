//! The weights of all graphs: listed while compiling, then read on all threads.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use jumar_graph::{
    Bits, Checkpoint, Graph, Matrix, Norm, NormWeights, Parameter, Result, StaticInput,
};

use crate::adapters::{Adapters, SlotLayout};
use crate::kernels::panels::{self, Layout, Packed};
use crate::memory::Region;
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

/// What the checkpoint, the graphs and the catalogue keep about one matrix. With experts there are
/// tens of thousands.
const RECORD_BYTES: usize = 2048;

/// Every matrix, norm and parameter, checked against the checkpoint and numbered.
#[derive(Default)]
pub struct Catalogue {
    matrices: Vec<(Matrix, Layout)>,
    matrix_numbers: HashMap<Matrix, usize>,
    norms: Vec<Norm>,
    norm_numbers: HashMap<String, usize>,
    parameters: Vec<Parameter>,
    pub adapters: SlotLayout,
}

/// The weights of a [`Catalogue`], in memory.
pub struct Weights {
    region: Region,
    /// Each matrix's layout, start and static input scale.
    matrices: Vec<(Layout, usize, StaticInput)>,
    pub norms: Vec<(Norm, NormWeights)>,
    /// Each is transposed, so that a kernel can take its rows sixteen at a time.
    pub parameters: Vec<Vec<f32>>,
    pub adapters: Adapters,
}

impl Catalogue {
    pub fn new<S: Simd>(
        graphs: &[Graph],
        checkpoint: &dyn Checkpoint,
        quantize: Option<Bits>,
    ) -> Result<Self> {
        let ops = || graphs.iter().flat_map(Graph::nodes).map(|(_, node)| &node.op);
        let quantized = Bits::of_matrices(graphs, |it| checkpoint.preferred_bits(it).or(quantize));
        let mut all = Self { adapters: SlotLayout::new(graphs), ..Self::default() };
        for op in ops() {
            for matrix in op.matrices() {
                if !all.matrix_numbers.contains_key(matrix) {
                    let stored = checkpoint.encoding(matrix)?;
                    let layout = Layout::new::<S>(matrix, stored, quantized.get(matrix).copied());
                    all.matrix_numbers.insert(matrix.clone(), all.matrices.len());
                    all.matrices.push((matrix.clone(), layout));
                }
            }
            if let Some(norm) = op.norm()
                && !all.norm_numbers.contains_key(&norm.path)
            {
                checkpoint.check_norm(norm)?;
                all.norm_numbers.insert(norm.path.clone(), all.norms.len());
                all.norms.push(norm.clone());
            }
            for parameter in op.parameters() {
                checkpoint.check_parameter(parameter)?;
                all.parameters.push(parameter.clone());
            }
        }
        Ok(all)
    }

    pub fn matrix(&self, matrix: &Matrix) -> (usize, Layout) {
        let number = self.matrix_numbers[matrix];
        (number, self.matrices[number].1)
    }

    pub fn norm(&self, norm: &Norm) -> usize {
        self.norm_numbers[&norm.path]
    }

    pub fn norm_width(&self, number: usize) -> usize {
        self.norms[number].width
    }

    pub fn parameter(&self, parameter: &Parameter) -> usize {
        self.parameters.iter().position(|other| other == parameter).expect("it is in a graph")
    }

    pub fn layouts(&self) -> impl Iterator<Item = Layout> {
        self.matrices.iter().map(|&(_, layout)| layout)
    }

    /// The most that a thread holds while it loads a matrix.
    pub fn packing_bytes(&self, checkpoint: &dyn Checkpoint) -> usize {
        let each =
            self.matrices.iter().map(|(matrix, layout)| layout.packing_bytes(matrix, checkpoint));
        each.max().unwrap_or(0)
    }

    pub fn resident_bytes(&self) -> u64 {
        let norms: usize = self.norms.iter().map(|norm| 2 * 4 * norm.width).sum();
        let parameters: usize = self.parameters.iter().map(|it| 4 * it.rows.len() * it.width).sum();
        let records = self.matrices.len() * RECORD_BYTES;
        Region::resident(self.layouts().map(Layout::bytes).sum())
            + Region::resident(self.adapters.bytes())
            + (norms + parameters + records) as u64
    }

    pub fn load<S: Simd>(
        self,
        s: S,
        pool: &mut ThreadPool,
        checkpoint: &dyn Checkpoint,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Weights> {
        let mut region = Region::new("weights", self.layouts().map(Layout::bytes).sum())?;
        let (mut matrices, mut start) = (Vec::new(), 0);
        for layout in self.layouts() {
            matrices.push((layout, start, StaticInput::default()));
            start += layout.bytes();
        }

        let (mut rest, mut jobs) = (region.bytes_mut(), Vec::new());
        for ((matrix, layout), (_, _, input)) in self.matrices.iter().zip(&mut matrices) {
            let out;
            (out, rest) = rest.split_at_mut(layout.bytes());
            jobs.push(((matrix, *layout), out, input));
        }
        // The largest first, so that no thread is left alone with the vocabulary at the end.
        jobs.sort_by_key(|(_, out, _)| Reverse(out.len()));
        let queue = Mutex::new(Ok(jobs.into_iter()));
        let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || lock().as_mut().ok()?.next();
        pool.run(pool.threads(), &|_, _| {
            while let Some((matrix, out, input)) = next() {
                match panels::pack(s, checkpoint, matrix, out) {
                    Ok(found) => *input = found,
                    Err(error) => *lock() = Err(error),
                }
                progress(out.len() as u64);
            }
        });
        queue.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop)?;

        let read = |norm: Norm| checkpoint.read_norm(&norm).map(|weights| (norm, weights));
        let norms = self.norms.into_iter().map(read).collect::<Result<_>>()?;
        let transposed = |parameter: &Parameter| {
            let (all, width) = (checkpoint.read_parameter(parameter)?, parameter.width);
            Ok((0..width).flat_map(|first| all[first..].iter().step_by(width)).copied().collect())
        };
        let parameters = self.parameters.iter().map(transposed).collect::<Result<_>>()?;
        Ok(Weights { region, matrices, norms, parameters, adapters: self.adapters.allocate()? })
    }
}

impl Weights {
    /// Appends all that is kept of a matrix to `words`.
    pub fn read(&self, number: usize, words: &mut Vec<f32>) {
        let Packed { input, bytes, .. } = self.matrix(number);
        words.extend([input.scale, input.offset, bytemuck::cast(input.zero)]);
        words.extend(bytes.chunks(4).map(bytemuck::pod_read_unaligned::<f32>));
    }

    /// Replaces a matrix by one of the same layout from the start of `words`, and gives the rest.
    pub fn write<'a>(&mut self, number: usize, words: &'a [f32]) -> &'a [f32] {
        let (layout, start, input) = &mut self.matrices[number];
        let (own, rest) = words.split_at(3 + layout.bytes() / 4);
        *input = StaticInput { scale: own[0], offset: own[1], zero: bytemuck::cast(own[2]) };
        self.region.bytes_mut()[*start..][..layout.bytes()]
            .copy_from_slice(bytemuck::cast_slice(&own[3..]));
        rest
    }

    pub fn matrix(&self, number: usize) -> Packed<'_> {
        let (layout, start, input) = self.matrices[number];
        Packed { layout, input, bytes: &self.region.bytes()[start..start + layout.bytes()] }
    }
}
