//! Why a connection failed.

use std::io::{self, ErrorKind};
use std::time::Duration;

/// The result of using a link.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A cause, worded to follow the name of the peer. The connection is of no use after one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No connection was made. The peer may only be late in starting.
    #[error("it cannot be reached: {0}")]
    Unreachable(io::Error),
    /// One side does not accept the other, which trying again will not change.
    #[error("{0}")]
    Refused(String),
    /// The peer has hung up, or its process has ended.
    #[error("it closed the connection")]
    Closed,
    /// A frame or a handshake was not complete in time.
    #[error("it did not answer within {:.1} s", .0.as_secs_f32())]
    TimedOut(Duration),
    /// A frame is beyond the limit that its receiver set.
    #[error("a frame has {bytes} bytes, and the limit is {most}")]
    #[expect(missing_docs, reason = "the message covers the fields")]
    TooLong { bytes: usize, most: usize },
    /// Any other failure of the socket.
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Self::Closed
            }
            _ => Self::Io(error),
        }
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        Self::Refused(crate::tls::refusal(&error, "peer"))
    }
}
