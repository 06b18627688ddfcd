//! From a parsed request to the bytes of its reply, whole or streamed, for every protocol.
//!
//! [`respond`] starts the job and adds each of its events to the [`Reply`]. A [`Protocol`] only
//! says how that is written.

mod driver;
mod frames;
mod protocol;
mod state;

pub use self::driver::{Submission, respond};
pub use self::frames::{Frames, Framing};
pub use self::protocol::Protocol;
pub use self::state::Reply;
