//! Parts of the device's memory, and the shapes that calls see in them.

use std::ops::Range;

use crate::ffi::{Handle, acl};
use crate::half::Half;

/// Bytes on the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    address: usize,
    bytes: usize,
}

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Half(Half),
    F32,
    I8,
    I32,
    I64,
}

/// A contiguous tensor on the device.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub(super) ty: Type,
    pub(super) region: Region,
    dims: [i64; 4],
    rank: usize,
    pub(super) is_nz: bool,
    /// A copy of its numbers on the host, for a call that reads them there.
    pub(super) on_host: Option<&'a [i32]>,
}

/// The room that a part of `bytes` takes in an allocation. Kernels may touch up to 32 bytes past
/// the end of a tensor, and are fastest when it starts at a multiple of 512.
pub fn part_bytes(bytes: usize) -> usize {
    (bytes.next_multiple_of(32) + 32).next_multiple_of(512)
}

impl Region {
    pub(super) fn new(address: Handle, bytes: usize) -> Self {
        Self { address: address as usize, bytes }
    }

    pub(super) fn pointer(self) -> Handle {
        self.address as Handle
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// These of its bytes.
    pub fn part(self, bytes: Range<usize>) -> Self {
        assert!(
            bytes.start <= bytes.end && bytes.end <= self.bytes,
            "{bytes:?} is outside {self:?}"
        );
        Self { address: self.address + bytes.start, bytes: bytes.len() }
    }

    /// Cuts a tensor off its start.
    pub fn take(&mut self, ty: Type, shape: &[usize]) -> Tensor<'static> {
        let tensor = self.tensor(ty, shape);
        *self = self.part(part_bytes(tensor.region.bytes)..self.bytes);
        tensor
    }

    /// A tensor at its start.
    pub fn tensor(self, ty: Type, shape: &[usize]) -> Tensor<'static> {
        let mut dims = [0; 4];
        dims.iter_mut().zip(shape).for_each(|(dim, &size)| *dim = size as i64);
        let region = self.part(0..ty.bytes() * shape.iter().product::<usize>());
        Tensor { ty, region, dims, rank: shape.len(), is_nz: false, on_host: None }
    }
}

impl Type {
    pub fn bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::Half(_) => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    pub(super) fn code(self) -> i32 {
        match self {
            Self::Half(Half::F16) => acl::ACL_FLOAT16,
            Self::Half(Half::Bf16) => acl::ACL_BF16,
            Self::F32 => acl::ACL_FLOAT,
            Self::I8 => acl::ACL_INT8,
            Self::I32 => acl::ACL_INT32,
            Self::I64 => acl::ACL_INT64,
        }
    }
}

impl<'a> Tensor<'a> {
    pub fn region(self) -> Region {
        self.region
    }

    pub fn ty(self) -> Type {
        self.ty
    }

    pub fn is_nz(self) -> bool {
        self.is_nz
    }

    /// The type of its elements, which must have 16 bits.
    pub fn half(self) -> Half {
        let Type::Half(half) = self.ty else { unreachable!("{self:?} does not hold values") };
        half
    }

    /// The size of dimension `axis`.
    pub fn dim(self, axis: usize) -> usize {
        self.dims()[axis] as usize
    }

    /// Its first elements, in another shape.
    pub fn shaped(self, shape: &[usize]) -> Tensor<'static> {
        self.region.tensor(self.ty, shape)
    }

    /// These indices of its first dimension.
    pub fn rows(self, rows: Range<usize>) -> Self {
        let row = self.ty.bytes() * self.dims()[1..].iter().product::<i64>() as usize;
        let mut part = Self { region: self.region.part(rows.start * row..rows.end * row), ..self };
        part.dims[0] = rows.len() as i64;
        part
    }

    /// This tensor, in the NZ layout if `is_nz`.
    pub fn nz(self, is_nz: bool) -> Self {
        Self { is_nz, ..self }
    }

    /// This tensor, with a copy of its numbers on the host.
    pub fn with_host(self, numbers: &[i32]) -> Tensor<'_> {
        assert_eq!(size_of_val(numbers), self.region.bytes, "the host's copy is of another size");
        let Self { ty, region, dims, rank, is_nz, .. } = self;
        Tensor { ty, region, dims, rank, is_nz, on_host: Some(numbers) }
    }

    pub(super) fn dims(&self) -> &[i64] {
        &self.dims[..self.rank]
    }

    pub(super) fn format(self) -> i32 {
        if self.is_nz { acl::ACL_FORMAT_FRACTAL_NZ } else { acl::ACL_FORMAT_ND }
    }
}
