//! One rank's end of an HCCL communicator.

use std::ptr::null_mut;

use super::{Cann, Outcome, Stream, Tensor, Type};
use crate::ffi::Handle;
use crate::ffi::hccl::{self, HcclRootInfo};
use crate::half::Half;

/// The size of what rank 0 sends to the others, so that they can join it.
pub const ROOT_BYTES: usize = size_of::<HcclRootInfo>();

pub struct Communicator {
    cann: &'static Cann,
    handle: Handle,
}

// SAFETY: HCCL lets any thread use a communicator, one at a time, once it has selected the device.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Loads HCCL. On rank 0, it also makes what the others need to join.
    pub fn prepare(cann: &'static Cann, rank: usize) -> Outcome<[u8; ROOT_BYTES]> {
        let (functions, mut root) = (cann.hccl()?, HcclRootInfo { internal: [0; ROOT_BYTES] });
        if rank == 0 {
            // SAFETY: it fills that struct.
            cann.check("HcclGetRootInfo", unsafe { (functions.HcclGetRootInfo)(&mut root) })?;
        }
        Ok(root.internal)
    }

    /// Returns when every rank has called it with rank 0's `root`.
    pub fn join(
        cann: &'static Cann,
        root: [u8; ROOT_BYTES],
        (rank, ranks): (usize, usize),
    ) -> Outcome<Self> {
        let (root, mut handle) = (HcclRootInfo { internal: root }, null_mut());
        // SAFETY: it reads that struct, and writes one pointer.
        let status = unsafe {
            (cann.hccl()?.HcclCommInitRootInfo)(ranks as u32, &root, rank as u32, &mut handle)
        };
        cann.check("HcclCommInitRootInfo", status).map(|()| Self { cann, handle })
    }

    /// Queues the sum of every rank's `x`.
    pub fn all_reduce(&self, stream: &mut Stream, x: Tensor, out: Tensor) -> Outcome {
        assert!(x.ty == out.ty && x.dims() == out.dims(), "a sum has the shape of its terms");
        let ty = match x.ty {
            Type::Half(Half::Bf16) => hccl::HCCL_DATA_TYPE_BFP16,
            _ => hccl::HCCL_DATA_TYPE_FP16,
        };
        let (from, to, count) = (x.region.pointer(), out.region.pointer(), x.region.bytes() / 2);
        let (sum, queue) = (hccl::HCCL_REDUCE_SUM, stream.announce("HcclAllReduce"));
        // SAFETY: both tensors have that many elements.
        let status = unsafe {
            (self.cann.hccl()?.HcclAllReduce)(from, to, count as u64, ty, sum, self.handle, queue)
        };
        // The other ranks have queued a collective that this one now lacks.
        self.cann.check("HcclAllReduce", status).inspect_err(|_| stream.give_up())
    }

    /// Frees it. Nothing that it queued may still be running.
    pub fn destroy(self) {
        // SAFETY: the handle is a communicator, and is destroyed once.
        _ = self.cann.hccl().map(|functions| unsafe { (functions.HcclCommDestroy)(self.handle) });
    }
}
