//! Multi-head latent attention, and the indexer that makes it sparse.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Interleave, Value};

/// Causal attention in which all heads share one cached entry for each position: a latent `c` and a
/// rotary key `r`. The latent is both the rest of the key and the value. For each head:
///
/// ```text
/// score[s] = scale * (q_latent · c[s] + q_rope · r[s])
/// result   = Σ softmax(score)[s] * c[s]
/// ```
///
/// This is the *absorbed* form. The model multiplies a head's query into the latent's space before
/// it, and the result back out after it, each by an [`Op::HeadLinear`](crate::Op::HeadLinear).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LatentAttention {
    /// Query heads.
    pub heads: usize,
    /// Which of the checkpoint's heads is the first: 0, unless ranks share them.
    pub first_head: usize,
    /// Elements in `c`, in a head of `q_latent`, and in a head of the result.
    pub rank: usize,
    /// Elements in `r`, and in a head of `q_rope`.
    pub rope: usize,
    /// Multiplies each product of a query and a key.
    pub scale: f64,
    /// Set if this rank holds only some positions. Of those that are chosen, it attends to its own.
    pub interleave: Option<Interleave>,
}

impl LatentAttention {
    /// Which of the checkpoint's heads it has.
    pub fn stored_heads(self) -> Range<usize> {
        self.first_head..self.first_head + self.heads
    }
}

/// The operands of [`LatentAttention`]. RoPE has already turned those that need it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LatentInputs {
    /// `heads * rank` wide.
    pub q_latent: Value,
    /// `heads * rope` wide.
    pub q_rope: Value,
    /// The new rows of `c`.
    pub latent: Value,
    /// The new rows of `r`.
    pub k_rope: Value,
    /// An [`Indexer`]'s result, if each row is to see only the positions that it lists. Several
    /// layers may read the same one.
    pub chosen: Option<Value>,
}

/// DeepSeek's lightning indexer, which chooses the positions that a row attends to. It caches one key
/// for each position, and ranks position `s`, up to the row's own, by
///
/// ```text
/// Σ weights[head] * max(0, q[head] · k[s])
/// ```
///
/// A row of its result lists the `keys` that rank highest, the earlier winning a tie. They are in
/// order of position, and [`NONE`](Self::NONE) fills what is left. A row that sees more than `keys`
/// and has a rank that is not finite lists none, so that its attention is not finite either.
///
/// Only latent attention reads the result, so a backend may hold it in any form, such as a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Indexer {
    /// Query heads.
    pub heads: usize,
    /// Elements in a head, and in a key.
    pub size: usize,
    /// The most positions that a row chooses.
    pub keys: usize,
}

impl Indexer {
    /// Stands for no position.
    pub const NONE: u32 = u32::MAX;
}
