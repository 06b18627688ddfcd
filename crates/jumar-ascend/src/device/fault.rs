//! A call that failed, and what its status means.

use std::fmt;

use crate::ffi::{acl, aclnn, atb};

pub type Outcome<T = ()> = Result<T, Fault>;

#[derive(Clone, Debug)]
pub struct Fault {
    /// The function or the operation.
    pub call: String,
    /// `None` if the libraries do not have the call.
    pub status: Option<i32>,
    /// The runtime's own account, on one line.
    pub detail: String,
}

impl Fault {
    pub fn missing(symbol: String) -> Self {
        Self { call: symbol, status: None, detail: String::new() }
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(
            self.status,
            Some(acl::ACL_ERROR_RT_MEMORY_ALLOCATION | atb::ERROR_OUT_OF_DEVICE_MEMORY)
        )
    }

    /// Whether it is one of the runtime's internal errors, after which a device is of no use.
    pub fn is_fatal(&self) -> bool {
        self.status.is_some_and(|status| status / 1000 == 507)
    }

    fn meaning(&self) -> Option<&'static str> {
        Some(match self.status? {
            _ if self.is_out_of_memory() => "the device is out of memory",
            acl::ACL_ERROR_RT_AICORE_EXCEPTION | acl::ACL_ERROR_RT_VECTOR_CORE_EXCEPTION => {
                "a kernel faulted"
            }
            acl::ACL_ERROR_RT_SYS_DMA => "a copy faulted, which can hide a lack of memory",
            acl::ACL_ERROR_RT_AICORE_TIMEOUT
            | acl::ACL_ERROR_RT_VECTOR_CORE_TIMEOUT
            | acl::ACL_ERROR_RT_STREAM_SYNC_TIMEOUT => "the device did not finish in time",
            aclnn::ACLNN_ERR_INNER_FIND_KERNEL_ERROR
            | aclnn::ACLNN_ERR_INNER_NULLPTR
            | aclnn::ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND => "no kernel was found",
            _ => return None,
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(status) = self.status else {
            return write!(f, "the installed libraries lack {}", self.call);
        };
        write!(f, "{} returned {status}", self.call)?;
        if let Some(meaning) = self.meaning() {
            write!(f, ", so {meaning}")?;
        }
        if !self.detail.is_empty() {
            write!(f, " ({})", self.detail)?;
        }
        Ok(())
    }
}
