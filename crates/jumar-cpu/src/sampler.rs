//! The sampling kernel alone, for a backend whose device cannot sample.

use jumar_graph::{Result, SamplingRow};

use crate::kernels::sample;
use crate::simd::Simd;
use crate::thread_pool::{THREAD_BYTES, ThreadPool};
use crate::{Kernels, WithSimd};

/// Runs [`Op::Sample`](jumar_graph::Op::Sample) on logits that are in host memory.
pub struct Sampler {
    pool: ThreadPool,
    vocabulary: usize,
}

impl Sampler {
    /// The memory that one takes.
    pub fn bytes(threads: usize, vocabulary: usize) -> usize {
        threads * (4 * sample::scratch(vocabulary) + THREAD_BYTES)
    }

    /// Its threads sleep between calls, because the backend's own may need the cores.
    pub fn new(threads: usize, vocabulary: usize) -> Result<Self> {
        Ok(Self { pool: ThreadPool::sleeping(threads, sample::scratch(vocabulary))?, vocabulary })
    }

    /// Writes a [`Sampled`](jumar_graph::Sampled) to `out` for each of `rows`.
    pub fn sample(&mut self, logits: &[f32], rows: &[SamplingRow], out: &mut [f32]) {
        struct Call<'a>(&'a mut Sampler, &'a [f32], &'a [SamplingRow<'a>], &'a mut [f32]);
        impl WithSimd for Call<'_> {
            type Output = ();
            fn with<S: Simd>(self, simd: S) {
                let Self(Sampler { pool, vocabulary }, logits, rows, out) = self;
                sample::sample(simd, pool, (logits, *vocabulary), rows, out);
            }
        }
        let fastest = Kernels::available().next().unwrap_or(Kernels::Portable);
        fastest.dispatch(Call(self, logits, rows, out));
    }
}
