//! Collectives, in `libhccl.so`. It numbers its types differently from the runtime.

use super::Handle;

pub const HCCL_DATA_TYPE_FP16: i32 = 3;
pub const HCCL_DATA_TYPE_BFP16: i32 = 11;
pub const HCCL_REDUCE_SUM: i32 = 0;

/// What rank 0 makes and sends to the others, so that they can find it.
#[repr(C)]
pub struct HcclRootInfo {
    pub internal: [u8; 4108],
}

functions! {
    /// Each returns a status, which is 0 for success.
    Hccl {
        fn HcclGetRootInfo(*mut HcclRootInfo) -> i32;
        fn HcclCommInitRootInfo(u32, *const HcclRootInfo, u32, *mut Handle) -> i32;
        fn HcclAllReduce(Handle, Handle, u64, i32, i32, Handle, Handle) -> i32;
        fn HcclCommDestroy(Handle) -> i32;
    }
}
