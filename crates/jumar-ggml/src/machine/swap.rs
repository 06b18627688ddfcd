//! The blocks of the KV cache that are in host memory, and copies to and from them.

use jumar_graph::{BlockCopy, BlockId, ByPool, Cache, CachePool, Result};

use crate::cache::CacheTensor;
use crate::ffi::Session;
use crate::net::Address;

pub struct Swap {
    /// The blocks on the device. Those on the host are numbered after them.
    on_device: ByPool<usize>,
    /// Each tensor of the cache, with the bytes of a block, and its blocks on the host.
    tensors: Vec<(CacheTensor, usize, Vec<u8>)>,
}

impl Swap {
    pub fn new(cache: Cache, tensors: impl Iterator<Item = CacheTensor>) -> Self {
        let with_room = |tensor: CacheTensor| {
            let block = tensor.block_bytes(cache);
            (tensor, block, vec![0; block * cache.swap_blocks[tensor.pool]])
        };
        Self { on_device: cache.blocks, tensors: tensors.map(with_room).collect() }
    }

    pub fn export(
        &self,
        session: &mut Session,
        pool: CachePool,
        block: BlockId,
        out: &mut Vec<u8>,
    ) {
        for (address, bytes) in self.parts(pool, block) {
            let start = out.len();
            out.resize(start + bytes, 0);
            session.read(address, &mut out[start..]);
        }
    }

    pub fn import(
        &self,
        session: &mut Session,
        pool: CachePool,
        block: BlockId,
        mut left: &[u8],
    ) -> Result<()> {
        Cache::check_length(left, self.parts(pool, block).map(|(_, bytes)| bytes).sum())?;
        for (address, bytes) in self.parts(pool, block) {
            session.write(address, &left[..bytes]);
            left = &left[bytes..];
        }
        Ok(())
    }

    /// Where a block on the device lies in each tensor of its pool, and its bytes there.
    fn parts(&self, pool: CachePool, block: BlockId) -> impl Iterator<Item = (Address, usize)> {
        let tensors = self.tensors.iter().filter(move |it| it.0.pool == pool);
        tensors.map(move |&(tensor, bytes, _)| (tensor.area.at(block.index() * bytes), bytes))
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
            for (tensor, block, host) in self.tensors.iter_mut().filter(|it| it.0.pool == pool) {
                let spot = |first: BlockId| tensor.area.at(first.index() * *block);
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
