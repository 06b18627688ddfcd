//! The blocks of the KV cache that are in host memory, and copies to and from them.

use jumar_graph::Cache;

use crate::ffi::Session;
use crate::net::Area;

pub struct Swap {
    /// The blocks on the device. Those on the host are numbered after them.
    on_device: usize,
    /// For each pool, the bytes of a block, and its blocks on the host.
    pools: Vec<(usize, Vec<u8>)>,
}

impl Swap {
    pub fn new(cache: Cache, pool_rows: impl Iterator<Item = usize>) -> Self {
        let blocks = pool_rows.map(|row| row * cache.block_size);
        let pools = blocks.map(|block| (block, vec![0; block * cache.swap_blocks])).collect();
        Self { on_device: cache.blocks, pools }
    }

    pub fn copy(&mut self, session: &mut Session, copies: &[(u32, u32)]) {
        let on_device = self.on_device;
        let on_host = |block: u32| (block as usize).checked_sub(on_device);
        let sides = |(from, to)| (on_host(from).is_some(), on_host(to).is_some());
        // A transfer has a high fixed cost, so neighbours that cross the bus go together.
        let follows = |&a: &(u32, u32), &b: &(u32, u32)| {
            (a.0 + 1, a.1 + 1) == b && sides(a) == sides(b) && sides(a).0 != sides(a).1
        };
        for run in copies.chunk_by(follows) {
            let (from, to) = run[0];
            for (number, (block, host)) in self.pools.iter_mut().enumerate() {
                let spot = |first: u32| Area::Pool(number).at(first as usize * *block);
                let bytes = |first: usize| first * *block..(first + run.len()) * *block;
                match (on_host(from), on_host(to)) {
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
