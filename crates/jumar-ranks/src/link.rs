//! What carries messages between ranks. Everything above it is the same for threads and for processes.

use jumar_graph::{Error, Result};

/// The most words in a message. It stays in a core's own cache, and is long enough that a
/// network's latency is a small part of its cost.
pub const PIECE: usize = 1 << 15;

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// A rank's part in one round of a collective.
    Data,
    /// How a rank's work on a command has ended.
    Verdict,
    /// A piece of a long message, with more to come.
    More,
    /// The end of a long message.
    Last,
}

impl Tag {
    pub const ALL: [Self; 4] = [Self::Data, Self::Verdict, Self::More, Self::Last];
}

/// One rank's connections to all the others. Messages between two ranks keep their order.
///
/// An error means that a rank is lost for good.
pub trait Link: Send {
    /// Starts sending a copy of `words`, which are at most [`PIECE`]. It may wait for `to` to take
    /// the message before, but not this one.
    fn send(&mut self, to: usize, tag: Tag, words: &[u32]) -> Result<()>;

    /// Waits for the next message from a rank, and lends it to `read`.
    fn receive(&mut self, from: usize, read: &mut dyn FnMut(Tag, &[u32])) -> Result<()>;

    /// Waits until what was sent will arrive without further help from this thread.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// A loss that was noticed between messages.
    fn lost(&self) -> Option<Error> {
        None
    }
}

/// The memory of one rank's link: two messages for each other rank, and a sum in the making.
pub fn link_bytes(ranks: usize) -> u64 {
    (4 * PIECE * (2 * ranks - 1)) as u64
}
