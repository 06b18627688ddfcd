//! Numbers that must not be mistaken for each other.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
        #[derive(Serialize, Deserialize)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// Its place in a table.
            pub fn index(self) -> usize {
                self.0 as usize
            }

            /// Reads plain numbers as ids, without copying them.
            pub fn slice(numbers: &[u32]) -> &[Self] {
                bytemuck::cast_slice(numbers)
            }

            /// Reads ids as plain numbers, without copying them.
            pub fn numbers(ids: &[Self]) -> &[u32] {
                bytemuck::cast_slice(ids)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A token's number in the vocabulary.
    TokenId
}

id! {
    /// A block's number in its pool of the cache, or in the swap space that follows it.
    BlockId
}
