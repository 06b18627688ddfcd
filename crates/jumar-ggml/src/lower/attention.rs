//! Attention, over the KV cache or within segments. [`crate::form`] says how a step is divided.

use jumar_graph::{Attention, Heads, Value};

use super::{Feed, Lowering};
use crate::form::{Group, Method};
use crate::net::{Address, Area, Id, Kernel, Net, Type};

/// From `[size, heads, rows, members]`, as rows are stored, to `[size, rows, heads, members]`, as
/// they are multiplied; and back.
const BY_HEAD: [usize; 4] = [0, 2, 1, 3];
/// From the same to `[rows, size, heads, members]`.
const TRANSPOSED: [usize; 4] = [1, 2, 0, 3];

/// Queries are divided by this as well as scaled, and the softmax undoes it.
/// A device may form the scores in f16, and Qwen2's queries and keys both reach lengths of hundreds.
const HEADROOM: f32 = 16.0;

/// What the pieces of a group share.
#[derive(Clone, Copy)]
struct Seen {
    keys: Id,
    values: Id,
    list: Id,
}

impl Lowering<'_> {
    pub(super) fn paged(
        &mut self,
        [q, k, v]: [Value; 3],
        attention: Attention,
        layer: usize,
    ) -> Id {
        let ([width, rows], tokens) = (self.shape(k), self.cache_tokens[attention.pool()]);
        let slots = self.feed(Feed::Slots(attention.pool()), Type::I32, &[rows]);
        let pools = [(k, 2 * layer), (v, 2 * layer + 1)].map(|(new, pool)| {
            let pool = self.net.leaf(Type::F16, &[width, tokens + 1], Area::Pool(pool).at(0));
            let new = self.value(new);
            self.net.set_rows(pool, new, slots);
            pool
        });
        self.attend(q, pools, attention, true)
    }

    pub(super) fn segmented(&mut self, [q, k, v]: [Value; 3], heads: Heads) -> Id {
        let pools = [k, v].map(|all| self.held(all, Type::F16).expect("keys and values are held"));
        self.attend(q, pools, heads.into(), false)
    }

    fn attend(&mut self, q: Value, pools: [Id; 2], attention: Attention, causal: bool) -> Id {
        let (heads, pool, scale) = (attention.heads, attention.pool(), attention.scale as f32);
        let (form, [width, rows], q) = (&self.form.groupings[pool], self.shape(q), self.value(q));
        let mask = |this: &mut Self, group: usize, piece: usize| {
            let Group { members, keys, ref pieces } = form.groups[group];
            let shape = [keys, pieces[piece].queries.len(), 1, members];
            causal.then(|| this.feed(Feed::Mask(pool, group, piece), Type::F16, &shape))
        };
        if let (true, [group]) = (form.in_order, &form.groups[..]) {
            let (seen, mask) = (self.seen(0, pools, attention), mask(self, 0, 0));
            let shape = [heads.size, heads.query, rows / group.members, group.members];
            let q = self.net.reshape(q, &shape);
            return self.piece(q, scale, seen, mask);
        }

        let order = self.feed(Feed::Spread(pool), Type::I32, &[form.spread_rows()]);
        let spread = self.net.get_rows(q, order);
        let (queries, results) =
            (self.net.expose(spread), self.net.reserve(self.net[spread].room()));
        let row = |spot: Address, row: usize| spot.area.at(spot.offset + 4 * width * row);
        let free = self.net.scratch;
        for (number, group) in form.groups.iter().enumerate() {
            self.net.scratch = free;
            let (seen, free) = (self.seen(number, pools, attention), self.net.scratch);
            for (index, piece) in group.pieces.iter().enumerate() {
                self.net.scratch = free;
                let shape = [heads.size, heads.query, piece.queries.len(), group.members];
                let q = self.net.leaf(Type::F32, &shape, row(queries, piece.row));
                let mask = mask(self, number, index);
                let mixed = self.piece(q, scale, seen, mask);
                self.net.settle(mixed, row(results, piece.row));
                self.net.expose(mixed);
            }
        }
        let results = self.net.leaf(Type::F32, &[width, form.spread_rows()], results);
        let order = self.feed(Feed::Collect(pool), Type::I32, &[rows]);
        self.net.get_rows(results, order)
    }

    /// A group's keys and values, in the form that the method takes.
    fn seen(&mut self, group: usize, pools: [Id; 2], attention: Attention) -> Seen {
        let (heads, pool) = (attention.heads, attention.pool());
        let (Group { members, keys, .. }, choices) =
            (&self.form.groupings[pool].groups[group], self.layout.choices);
        let list = self.feed(Feed::Keys(pool, group), Type::I32, &[keys * members]);
        let net = &mut self.net;
        let [k, v] = pools.map(|pool| {
            let [width, rows, ..] = net[pool].shape;
            if choices.method == Method::Listed {
                return net.reshape(pool, &[heads.size, heads.kv, rows]);
            }
            // Given f16, `get_rows` makes f32, and CANN first converts the whole pool. Given pairs
            // as words, it only moves them.
            let words = net.reinterpret(pool, choices.word, &[width / 2, rows]);
            let gathered = net.get_rows(words, list);
            net.reinterpret(gathered, Type::F16, &[heads.size, heads.kv, *keys, *members])
        });
        let values = match choices.method {
            Method::Listed | Method::Flash => net.permute(v, BY_HEAD),
            Method::Softmax => {
                let transposed = net.permute(v, TRANSPOSED);
                net.copy(transposed)
            }
        };
        Seen { keys: net.permute(k, BY_HEAD), values, list: net.reshape(list, &[*keys, *members]) }
    }

    /// Both `q` and the result are `[size, heads, queries, members]`.
    fn piece(&mut self, q: Id, scale: f32, seen: Seen, mask: Option<Id>) -> Id {
        let (net, Seen { keys, values, list }) = (&mut self.net, seen);
        let shape = net[q].shape;
        let q = net.map(Kernel::Scale(scale / HEADROOM), &[q]);
        let (kernel, list) = match self.layout.choices.method {
            Method::Listed => (Kernel::FlashRows(HEADROOM), Some(list)),
            Method::Flash => (Kernel::Flash(HEADROOM), None),
            Method::Softmax => return by_softmax(net, q, seen, mask),
        };
        let operands = [net.permute(q, BY_HEAD), keys, values].into_iter().chain(mask).chain(list);
        net.compute(kernel, &operands.collect::<Vec<_>>(), Type::F32, &shape)
    }
}

fn by_softmax(net: &mut Net, q: Id, Seen { keys, values, .. }: Seen, mask: Option<Id>) -> Id {
    let ([size, heads, queries, members], [_, count, kv, _]) = (net[q].shape, net[keys].shape);
    // The query heads that share a KV head are rows of one product, which reads that head once.
    let rows = heads / kv * queries;
    let q = swap_heads_and_rows(net, q);
    let q = net.reshape(q, &[size, rows, kv, members]);
    let scores = net.mul_mat(keys, q, true);
    let scores = net.reshape(scores, &[count, queries, heads, members]);
    let operands: Vec<_> = [scores].into_iter().chain(mask).collect();
    let shares = net.map(Kernel::SoftMax(HEADROOM), &operands);
    let shares = net.reshape(shares, &[count, rows, kv, members]);
    let mixed = net.mul_mat(values, shares, true);
    let mixed = net.reshape(mixed, &[size, queries, heads, members]);
    swap_heads_and_rows(net, mixed)
}

/// As [`BY_HEAD`], but contiguous. In decoding there is one row, and nothing has to move.
fn swap_heads_and_rows(net: &mut Net, x: Id) -> Id {
    let [size, a, b, members] = net[x].shape;
    if a == 1 || b == 1 {
        return net.reshape(x, &[size, b, a, members]);
    }
    let swapped = net.permute(x, BY_HEAD);
    net.copy(swapped)
}
