//! What a graph keeps between steps.

use jumar_graph::CachePool;

use crate::device::Type;

/// One tensor of the cache.
#[derive(Clone, Copy, Debug)]
pub enum Store {
    /// A layer's keys or its values: so many `heads` of a padded `size` for each token.
    Heads { pool: CachePool, ty: Type, heads: usize, size: usize },
    /// One entry of this size for each token, which all heads share.
    Entries(usize),
    /// The same, for one in so many `ranks` of the tokens.
    Interleaved { size: usize, ranks: usize },
    /// One part of a latent entry, of so many elements, in NZ on any chip.
    Strips(Type, usize),
    /// A recurrent state of so many elements.
    State(Type, usize),
}

/// Which keys a layer's rows see. Layers with the same reach share a step's tables and masks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    pub window: Option<usize>,
    /// How many keys an indexer chooses. A row that has more is attended to apart.
    pub chosen: Option<usize>,
}

impl Store {
    pub fn pool(self) -> CachePool {
        match self {
            Self::Heads { pool, .. } => pool,
            Self::Entries(_) | Self::Interleaved { .. } | Self::Strips(..) => CachePool::Full,
            Self::State(..) => CachePool::State,
        }
    }

    /// The bytes of one token, or of one state.
    pub fn bytes(self) -> usize {
        match self {
            Self::Heads { ty, heads, size, .. } => ty.bytes() * heads * size,
            Self::Entries(size) => 2 * size,
            Self::Interleaved { size, ranks } => 2 * size / ranks,
            Self::Strips(ty, elements) | Self::State(ty, elements) => ty.bytes() * elements,
        }
    }
}

impl Reach {
    pub fn pool(self) -> CachePool {
        CachePool::of_window(self.window)
    }
}
