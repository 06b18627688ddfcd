//! Request fields that more than one protocol has.

mod constraint;
mod content;
mod handover;
mod options;
mod rendering;
mod salt;
mod sampling;
mod unsupported;

pub use self::constraint::{ResponseType, any_object, constrain};
pub use self::content::{Content, Parts};
pub use self::handover::TransferParams;
pub use self::options::{ReplyOptions, describe_options, read_options};
pub use self::rendering::{Effort, Rendering};
pub use self::salt::CacheSalt;
pub(crate) use self::sampling::with_sampling;
pub use self::unsupported::{
    refuse_lacking, refuse_unsupported, refuse_unsupported_by_messages,
    refuse_unsupported_by_responses, refuse_unsupported_by_vllm, refuse_unsupported_parameters,
    unsupported,
};
