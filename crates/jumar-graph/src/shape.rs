//! Values, and their shapes over symbolic row counts.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A row count that is known only when a step runs, such as the number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dim(pub(crate) usize);

impl Dim {
    /// Its place in [`Graph::extents`] and [`Step::spans`](crate::Step::spans).
    pub fn index(self) -> usize {
        self.0
    }

    /// `times` rows for each unit of this dimension.
    pub fn times(self, times: usize) -> Rows {
        Rows { dim: self, times }
    }
}

/// The limits of a [`Dim`], from which all buffers are sized.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    /// The most that one pass through the graph covers.
    pub most: usize,
    /// The most that one step covers. Below `most`, a pass takes several steps per stage.
    pub slice: usize,
}

/// A symbolic number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rows {
    /// The dimension counted.
    pub dim: Dim,
    /// Rows per unit of it.
    pub times: usize,
}

impl From<Dim> for Rows {
    fn from(dim: Dim) -> Self {
        dim.times(1)
    }
}

impl Rows {
    /// The rows that a step covers, given its span of every dimension.
    pub fn within(self, spans: &[Range<usize>]) -> Range<usize> {
        let span = &spans[self.dim.0];
        span.start * self.times..span.end * self.times
    }
}

/// The type of a value's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// `f32`.
    Float,
    /// `u32`: token ids and row numbers.
    Index,
}

/// Every value is a row-major matrix with a symbolic number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// How many rows.
    pub rows: Rows,
    /// Elements in each.
    pub width: usize,
    /// Their type.
    pub kind: Kind,
}

/// The result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The place of its node in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}
