//! The weights of a program: where each lies in one allocation, and how it gets there.

mod convert;
mod linear;
mod load;
mod table;

use std::collections::HashMap;
use std::ops::Range;

use jumar_graph::{Matrix, Norm};

pub use self::linear::{Kernel, Linear, Part};
pub use self::load::loading_bytes;
pub use self::table::Table;
use crate::columns::Columns;
use crate::device::{Region, Tensor, Type, part_bytes};

/// All that is to be loaded. Lowering adds to it.
#[derive(Default)]
pub struct Catalogue {
    pub linears: Vec<Linear>,
    pub norms: Vec<Gains>,
    constants: Vec<(Vector, Vec<u8>)>,
    /// Embedding tables, which stay on the host, with their sizes.
    tables: HashMap<Matrix, usize>,
    /// The size of the allocation.
    pub bytes: usize,
}

/// A tensor of one dimension in the allocation.
#[derive(Clone, Debug)]
pub struct Vector {
    bytes: Range<usize>,
    ty: Type,
}

/// The weights of a norm.
pub struct Gains {
    pub norm: Norm,
    /// The layout of one run that is normalised.
    pub columns: Columns,
    pub gain: Vector,
    pub bias: Vector,
    /// Whether any of the bias is not zero, which is known once it has been read.
    pub has_bias: bool,
}

impl Catalogue {
    /// Adds a linear layer, and gives its number.
    pub fn add_linear(&mut self, mut linear: Linear) -> usize {
        linear.start = self.bytes;
        self.bytes += linear.bytes();
        self.linears.push(linear);
        self.linears.len() - 1
    }

    /// Adds a norm whose weights are of type `ty`, and gives its number.
    pub fn add_norm(&mut self, norm: &Norm, columns: Columns, ty: Type) -> usize {
        let [gain, bias] = [(); 2].map(|()| self.reserve(ty, columns.padded()));
        self.norms.push(Gains { norm: norm.clone(), columns, gain, bias, has_bias: false });
        self.norms.len() - 1
    }

    /// Adds numbers that come from no checkpoint.
    pub fn add_constant(&mut self, ty: Type, bytes: &[u8]) -> Vector {
        let vector = self.reserve(ty, bytes.len() / ty.bytes());
        self.constants.push((vector.clone(), bytes.to_vec()));
        vector
    }

    pub fn add_table(&mut self, table: &Matrix, bytes: usize) {
        self.tables.insert(table.clone(), bytes);
    }

    /// What stays on the host.
    pub fn host_bytes(&self) -> usize {
        self.tables.values().sum()
    }

    fn reserve(&mut self, ty: Type, elements: usize) -> Vector {
        let bytes = self.bytes..self.bytes + elements * ty.bytes();
        self.bytes += part_bytes(bytes.len());
        Vector { bytes, ty }
    }
}

impl Vector {
    /// The tensor, given the allocation.
    pub fn within(&self, weights: Region) -> Tensor<'static> {
        weights.part(self.bytes.clone()).tensor(self.ty, &[self.bytes.len() / self.ty.bytes()])
    }
}

impl Gains {
    /// The share of a padded run that is real. An RMS norm averages over the padding too, which
    /// scaling its epsilon by this, and its gain by the root of this, undoes.
    pub fn density(&self) -> f32 {
        self.columns.width() as f32 / self.columns.padded() as f32
    }
}
