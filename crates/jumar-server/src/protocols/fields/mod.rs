//! Request fields that more than one protocol has.

mod constraint;
mod content;
mod options;
mod salt;
mod unsupported;

pub use self::content::{Content, Parts};
pub use self::options::{ReplyOptions, describe_options, read_options};
pub use self::salt::CacheSalt;
pub use self::unsupported::{
    refuse_unsupported, refuse_unsupported_by_vllm, refuse_unsupported_parameters, unsupported,
};
