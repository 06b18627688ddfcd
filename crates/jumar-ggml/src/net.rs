//! A ggml graph as plain data: its tensors, their shapes and where each one lies.
//!
//! Lowering only writes these. So it needs no `unsafe`, and a net can be measured, or shown to a
//! device, before any memory exists.

use std::fmt;
use std::ops::Range;

use jumar_graph::{Activation, NormKind};

/// Every tensor starts at a multiple of this, which suits all devices.
pub const ALIGNMENT: usize = 256;

/// The types of element that we use, with ggml's numbers, which it never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    F32 = 0,
    F16 = 1,
    /// Blocks of an f16 scale and [`Type::BLOCK`] values of four bits, which stand for 8 less.
    Q4 = 2,
    /// Blocks of an f16 scale, an f16 that is added, and as many unsigned values of four bits.
    Q4Offset = 3,
    /// Blocks of an f16 scale and [`Type::BLOCK`] int8 values.
    Q8 = 8,
    I32 = 26,
    Bf16 = 30,
}

/// A buffer on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// What the host sends for a step, in one transfer.
    Inputs,
    /// What a node needs while it runs.
    Scratch,
    /// The results of nodes.
    Values,
    /// The results that a graph keeps from one stage to another.
    Held(usize),
    /// What a node keeps in the cache. Attention has its keys in part 0, and any values in part 1.
    Cache { graph: usize, node: usize, part: usize },
}

/// A place on the device.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub area: Area,
    pub offset: usize,
}

/// A tensor's place in its [`Net`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub usize);

/// One of ggml's ops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    Add,
    Sub,
    Mul,
    Div,
    Scale(f32),
    Clamp(f32, f32),
    SumRows,
    Concat,
    Copy,
    /// Repeats its operand along each axis, up to the shape of the result.
    Repeat,
    /// A copy in the type of the result.
    Cast,
    Fill(f32),
    /// -1, 0 or 1.
    Sign,
    Relu,
    Exp,
    Softplus,
    /// The running totals along each row.
    Cumsum,
    /// Clears what lies above the diagonal of each square matrix, and with `strict` the diagonal.
    Lower {
        strict: bool,
    },
    /// The `x` for which `a x = b`, where `a` is lower triangular.
    SolveLower,
    Norm(NormKind, f32),
    Activate(Activation),
    Glu(Activation),
    /// With `exact`, sums are kept in f32, where a device would otherwise use f16.
    MulMat {
        exact: bool,
    },
    MulMatId,
    GetRows,
    SetRows,
    SortDescending,
    SoftMax(f32),
    Flash(f32),
    /// Flash attention over the rows of a pool that a list names. It is new in ggml 1.0.
    FlashRows(f32),
    /// Slides each channel's weights along its row of tokens.
    Convolution,
    /// The gated delta rule. Its result is the rows of every token, and then the last states.
    DeltaRule,
}

/// How a tensor comes about.
#[derive(Clone, Debug)]
pub enum Origin {
    /// It is whatever lies there.
    Leaf(Address),
    /// It is this one of the weights.
    Weight(usize),
    Reshape(Id),
    /// Axis `i` of the operand becomes axis `axes[i]`.
    Permute(Id, [usize; 4]),
    /// A box within the operand, starting at this byte.
    View(Id, usize),
    Compute(Kernel, Vec<Id>, Address),
}

/// Sizes and strides run from the fastest axis to the slowest, as in ggml.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub ty: Type,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    pub make: Origin,
    /// The node of the model's graph that it is for.
    pub node: usize,
    /// Something reads it other than an op, so a device must not fuse it away.
    pub exposed: bool,
}

/// Tensors in the order that they are computed.
#[derive(Default)]
pub struct Net {
    pub tensors: Vec<Tensor>,
    /// The node that further tensors are for.
    pub node: usize,
    /// The end of the scratch space in use. Setting it back frees what came after.
    pub scratch: usize,
}

impl Type {
    /// The types that come in blocks, the smallest first.
    pub const QUANTIZED: [Self; 3] = [Self::Q4, Self::Q4Offset, Self::Q8];
    /// Elements in a block.
    pub const BLOCK: usize = 32;

    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::F32 | Self::I32 => 4 * elements,
            Self::F16 | Self::Bf16 => 2 * elements,
            Self::Q4 => elements / Self::BLOCK * (2 + Self::BLOCK / 2),
            Self::Q4Offset => elements / Self::BLOCK * (4 + Self::BLOCK / 2),
            Self::Q8 => elements / Self::BLOCK * (2 + Self::BLOCK),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Q4 => "q4_0",
            Self::Q4Offset => "q4_1",
            Self::Q8 => "q8_0",
            Self::I32 => "i32",
            Self::Bf16 => "bf16",
        })
    }
}

impl Area {
    pub fn at(self, offset: usize) -> Address {
        Address { area: self, offset }
    }
}

impl Tensor {
    /// The room that it takes, unless it is a view.
    pub fn room(&self) -> usize {
        self.ty.bytes(self.shape.iter().product()).next_multiple_of(ALIGNMENT)
    }
}

impl std::ops::Index<Id> for Net {
    type Output = Tensor;

    fn index(&self, id: Id) -> &Tensor {
        &self.tensors[id.0]
    }
}

/// Tensors that cost nothing.
impl Net {
    pub fn leaf(&mut self, ty: Type, shape: &[usize], spot: Address) -> Id {
        self.dense(ty, shape, Origin::Leaf(spot))
    }

    pub fn weight(&mut self, ty: Type, shape: &[usize], number: usize) -> Id {
        self.dense(ty, shape, Origin::Weight(number))
    }

    /// `x` must be contiguous.
    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Id {
        if self[x].shape == padded(shape) {
            return x;
        }
        self.dense(self[x].ty, shape, Origin::Reshape(x))
    }

    pub fn permute(&mut self, x: Id, axes: [usize; 4]) -> Id {
        let mut moved = Tensor { make: Origin::Permute(x, axes), ..self[x] };
        for (from, to) in axes.into_iter().enumerate() {
            (moved.shape[to], moved.strides[to]) = (self[x].shape[from], self[x].strides[from]);
        }
        self.push(moved)
    }

    /// The part of `x` that has `range` along `axis`.
    pub fn narrow(&mut self, x: Id, axis: usize, range: Range<usize>) -> Id {
        let make = Origin::View(x, range.start * self[x].strides[axis]);
        let mut part = Tensor { make, ..self[x] };
        part.shape[axis] = range.len();
        self.push(part)
    }

    /// The bytes of `x` as another type, which none of ggml's own views can give.
    pub fn reinterpret(&mut self, x: Id, ty: Type, shape: &[usize]) -> Id {
        let spot = self.expose(x);
        self.leaf(ty, shape, spot)
    }

    /// Where a contiguous tensor lies, for reading it behind ggml's back.
    pub fn expose(&mut self, x: Id) -> Address {
        let root = self.root(x);
        self.tensors[root.0].exposed = true;
        match self[root].make {
            Origin::Leaf(spot) | Origin::Compute(.., spot) => spot,
            _ => unreachable!("only contiguous tensors are exposed"),
        }
    }

    /// Has the op that has just made `x` write it to `spot`, and not to scratch space.
    pub fn settle(&mut self, x: Id, to: Address) {
        let root = self.root(x);
        match &mut self.tensors[root.0].make {
            Origin::Compute(.., spot) => *spot = to,
            _ => unreachable!("only the result of an op is settled"),
        }
    }

    /// Takes scratch space.
    pub fn reserve(&mut self, bytes: usize) -> Address {
        let spot = Area::Scratch.at(self.scratch);
        self.scratch += bytes.next_multiple_of(ALIGNMENT);
        spot
    }

    /// How large `area` must be.
    pub fn need(&self, area: Area) -> usize {
        let end = |tensor: &Tensor| match tensor.make {
            Origin::Leaf(spot) | Origin::Compute(.., spot) if spot.area == area => {
                spot.offset + tensor.room()
            }
            _ => 0,
        };
        self.tensors.iter().map(end).max().unwrap_or(0)
    }

    fn root(&self, x: Id) -> Id {
        if let Origin::Reshape(source) = self[x].make { self.root(source) } else { x }
    }

    fn dense(&mut self, ty: Type, shape: &[usize], make: Origin) -> Id {
        let shape = padded(shape);
        let row = ty.bytes(shape[0]);
        let strides = [ty.bytes(1), row, row * shape[1], row * shape[1] * shape[2]];
        self.push(Tensor { ty, shape, strides, make, node: 0, exposed: false })
    }

    fn push(&mut self, tensor: Tensor) -> Id {
        self.tensors.push(Tensor { node: self.node, exposed: false, ..tensor });
        Id(self.tensors.len() - 1)
    }
}

/// Ops. Each result goes to scratch space.
impl Net {
    pub fn compute(&mut self, kernel: Kernel, operands: &[Id], ty: Type, shape: &[usize]) -> Id {
        let spot = self.reserve(ty.bytes(shape.iter().product()));
        self.dense(ty, shape, Origin::Compute(kernel, operands.to_vec(), spot))
    }

    /// An op whose result is like its first operand. A second is repeated to that shape.
    pub fn map(&mut self, kernel: Kernel, operands: &[Id]) -> Id {
        let Tensor { ty, shape, .. } = self[operands[0]];
        self.compute(kernel, operands, ty, &shape)
    }

    /// A contiguous copy.
    pub fn copy(&mut self, x: Id) -> Id {
        self.map(Kernel::Copy, &[x])
    }

    /// A contiguous `x`, with its first two axes exchanged.
    pub fn transpose(&mut self, x: Id) -> Id {
        let swapped = self.permute(x, [1, 0, 2, 3]);
        self.copy(swapped)
    }

    /// From `[size, a, b, ..]` to a contiguous `[size, b, a, ..]`, as between rows of heads and
    /// heads of rows. In decoding there is one row, and nothing has to move.
    pub fn swap_middle(&mut self, x: Id) -> Id {
        let [size, a, b, last] = self[x].shape;
        if a == 1 || b == 1 {
            return self.reshape(x, &[size, b, a, last]);
        }
        let swapped = self.permute(x, [0, 2, 1, 3]);
        self.copy(swapped)
    }

    pub fn sum_rows(&mut self, x: Id) -> Id {
        let [_, a, b, c] = self[x].shape;
        self.compute(Kernel::SumRows, &[x], Type::F32, &[1, a, b, c])
    }

    pub fn repeat(&mut self, x: Id, shape: &[usize]) -> Id {
        self.compute(Kernel::Repeat, &[x], self[x].ty, shape)
    }

    pub fn clamp(&mut self, x: Id, [least, most]: [f32; 2]) -> Id {
        // Some versions of ggml clamp in place, so all are made to, on a copy.
        let copy = self.copy(x);
        self.overwrite(copy, Kernel::Clamp(least, most), &[copy])
    }

    /// The product of each row of `a` with each row of `b`.
    pub fn mul_mat(&mut self, a: Id, b: Id, exact: bool) -> Id {
        let [_, rows, heads, batch] = self[b].shape;
        let shape = [self[a].shape[1], rows, heads, batch];
        self.compute(Kernel::MulMat { exact }, &[a, b], Type::F32, &shape)
    }

    /// The rows of `x` that `rows` name. They must be 32 bits wide, for ggml widens any others.
    pub fn get_rows(&mut self, x: Id, rows: Id) -> Id {
        let [count, batch, ..] = self[rows].shape;
        self.compute(Kernel::GetRows, &[x, rows], self[x].ty, &[self[x].shape[0], count, batch])
    }

    /// Puts each row of `source` where `rows` says in `target`, converting it to that type.
    pub fn set_rows(&mut self, target: Id, source: Id, rows: Id) -> Id {
        self.overwrite(target, Kernel::SetRows, &[target, source, rows])
    }

    fn overwrite(&mut self, target: Id, kernel: Kernel, operands: &[Id]) -> Id {
        let make = Origin::Compute(kernel, operands.to_vec(), self.expose(target));
        self.push(Tensor { make, ..self[target] })
    }
}

fn padded(shape: &[usize]) -> [usize; 4] {
    std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1))
}
