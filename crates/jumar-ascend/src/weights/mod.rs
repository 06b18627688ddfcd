//! The weights of a program: where each lies in one allocation, and how it gets there.

mod adapters;
mod convert;
mod kernel;
mod linear;
mod load;
mod table;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use jumar_graph::{Matrix, Norm, Parameter};

pub use self::kernel::Kernel;
pub use self::linear::{Linear, Part};
pub use self::load::{Piece, loading_bytes};
pub use self::table::Table;
use crate::columns::Columns;
use crate::device::{Region, Tensor, Type, part_bytes};

/// All that is to be loaded. Lowering adds to it.
#[derive(Default)]
pub struct Catalogue {
    pub linears: Vec<Linear>,
    /// The adapters' `A` and `B` for each matrix that has them. No checkpoint fills these.
    pub factors: Vec<Linear>,
    pub norms: Vec<Gains>,
    constants: Vec<(Vector, Vec<u8>)>,
    coefficients: Vec<Coefficients>,
    /// Embedding tables, which stay on the host, with their sizes.
    tables: HashMap<Matrix, usize>,
    /// The biases of routers, which stay on the host too.
    host_parameters: HashSet<Parameter>,
    /// The size of the allocation.
    pub bytes: usize,
}

/// A tensor of one dimension in the allocation.
#[derive(Clone, Debug)]
pub struct Vector {
    bytes: Range<usize>,
    ty: Type,
}

/// A parameter, transposed so that each of its rows is a column on the device.
struct Coefficients {
    parameter: Parameter,
    columns: Columns,
    convert: fn(f32) -> f32,
    vector: Vector,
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

    /// Adds a parameter with a row for each of the `columns`, whose numbers go through `convert`.
    pub fn add_parameter(
        &mut self,
        parameter: &Parameter,
        (ty, columns): (Type, Columns),
        convert: fn(f32) -> f32,
    ) -> Vector {
        let (vector, parameter) =
            (self.reserve(ty, parameter.width * columns.padded()), parameter.clone());
        self.coefficients.push(Coefficients {
            parameter,
            columns,
            convert,
            vector: vector.clone(),
        });
        vector
    }

    /// Adds numbers that come from no checkpoint. Layers that need the same ones share them.
    pub fn add_constant(&mut self, ty: Type, bytes: &[u8]) -> Vector {
        let mut known = self.constants.iter();
        if let Some((vector, _)) = known.find(|(vector, own)| vector.ty == ty && own == bytes) {
            return vector.clone();
        }
        let vector = self.reserve(ty, bytes.len() / ty.bytes());
        self.constants.push((vector.clone(), bytes.to_vec()));
        vector
    }

    pub fn add_table(&mut self, table: &Matrix, bytes: usize) {
        self.tables.insert(table.clone(), bytes);
    }

    pub fn add_host_parameter(&mut self, parameter: &Parameter) {
        self.host_parameters.insert(parameter.clone());
    }

    /// What stays on the host.
    pub fn host_bytes(&self) -> usize {
        let parameters = self.host_parameters.iter().map(|it| 4 * it.rows.len() * it.width);
        self.tables.values().copied().chain(parameters).sum()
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
