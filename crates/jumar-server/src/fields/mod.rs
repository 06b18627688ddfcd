//! Request fields that more than one protocol has.

mod constraint;
mod content;
mod options;
mod unsupported;

pub use self::content::Parts;
pub use self::options::{Delivery, describe_options, read_options};
pub use self::unsupported::{refuse_unsupported, unsupported};
