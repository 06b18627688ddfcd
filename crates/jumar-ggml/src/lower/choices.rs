//! The ops that can be lowered in more than one way. A graph starts with the best of each, and
//! gives one up whenever the device refuses it.

use crate::form::Method;
use crate::net::{Kernel, Origin, Tensor, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choices {
    pub method: Method,
    /// The type in which 32 bits are moved unchanged. A shader may flush a tiny float to zero, so
    /// integers are safer; CANN lacks them, but moves floats without looking.
    pub word: Type,
    pub fused_glu: bool,
}

impl Choices {
    /// What ggml's CANN device accepts on a 310P.
    pub const PLAIN: Self = Self { method: Method::Softmax, word: Type::F32, fused_glu: true };

    /// Attention through lists needs a mask, which only `paged` attention has.
    pub fn best(paged: bool) -> Self {
        let method = if paged { Method::Listed } else { Method::Flash };
        Self { method, word: Type::I32, fused_glu: true }
    }

    /// The next best, if there is a way to do without `refused`.
    pub fn without(self, refused: &Tensor) -> Option<Self> {
        let Origin::Compute(kernel, ..) = refused.make else { return None };
        Some(match kernel {
            Kernel::FlashRows(_) => Self { method: Method::Flash, ..self },
            Kernel::Flash(_) => Self { method: Method::Softmax, ..self },
            Kernel::Glu(_) => Self { fused_glu: false, ..self },
            Kernel::GetRows | Kernel::Copy if refused.ty == Type::I32 => {
                Self { word: Type::F32, ..self }
            }
            _ => return None,
        })
    }
}
