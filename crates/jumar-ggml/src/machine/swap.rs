//! The blocks of the KV cache that are in host memory, and copies to and from them.

use jumar_graph::{BlockCopy, BlockId, ByPool, Cache, CachePool};

use crate::ffi::Session;
use crate::net::Area;

pub struct Swap {
    /// The blocks on the device. Those on the host are numbered after them.
    on_device: ByPool<usize>,
    /// For each tensor of the cache: its pool, the bytes of a block, and its blocks on the host.
    tensors: Vec<(CachePool, usize, Vec<u8>)>,
}

impl Swap {
    pub fn new(cache: Cache, rows: impl Iterator<Item = (CachePool, usize)>) -> Self {
        let tensor = |(pool, row): (CachePool, usize)| {
            let block = row * cache.block_size;
            (pool, block, vec![0; block * cache.swap_blocks[pool]])
        };
        Self { on_device: cache.blocks, tensors: rows.map(tensor).collect() }
    }

    pub fn copy(&mut self, session: &mut Session, copies: &[BlockCopy]) {
        let on_device = self.on_device;
        let on_host = |pool, block: BlockId| block.index().checked_sub(on_device[pool]);
        let sides =
            |it: &BlockCopy| [it.from, it.to].map(|block| on_host(it.pool, block).is_some());
        // A transfer has a high fixed cost, so neighbours that cross the bus go together.
        let follows = |a: &BlockCopy, b: &BlockCopy| {
            (a.pool, a.from.0 + 1, a.to.0 + 1) == (b.pool, b.from.0, b.to.0)
                && sides(a) == sides(b)
                && sides(a)[0] != sides(a)[1]
        };
        for run in copies.chunk_by(follows) {
            let BlockCopy { pool, from, to } = run[0];
            let tensors = self.tensors.iter_mut().enumerate().filter(|(_, it)| it.0 == pool);
            for (number, (_, block, host)) in tensors {
                let spot = |first: BlockId| Area::Pool(number).at(first.index() * *block);
                let bytes = |first: usize| first * *block..(first + run.len()) * *block;
                match (on_host(pool, from), on_host(pool, to)) {
                    (None, Some(to)) => session.read(spot(from), &mut host[bytes(to)]),
                    (Some(from), None) => session.write(spot(to), &host[bytes(from)]),
                    (Some(from), Some(to)) => host.copy_within(bytes(from), bytes(to).start),
                    (None, None) => {
                        let mut passing = vec![0; *block];
                        session.read(spot(from), &mut passing);
                        session.write(spot(to), &passing);
                    }
                }
            }
        }
    }
}
