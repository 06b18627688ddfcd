//! A fixed amount of memory that requests lease, and wait for when it is spent.
//!
//! Requests are served in the order that they came, with two rules that keep large ones from
//! holding up small ones:
//!
//! 1. A lease must leave as much free as it takes, or the pool's reserve if that is less. So
//!    whatever a crowd holds, there is room for a request of half their size.
//! 2. A lease may overtake those that wait if it takes at most half of what is left of the
//!    reserve. The first in line never needs the reserve, so it cannot starve.
//!
//! That order holds within a tenant. Among tenants, the one that holds least goes first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use jumar_engine::TenantId;
use tokio::sync::oneshot;

/// The size of a pool, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSize {
    /// The largest lease.
    pub limit: u64,
    /// What the pool has besides, for small leases to get past large ones.
    pub reserve: u64,
}

/// How full a pool is.
#[derive(Clone, Copy, Debug)]
pub struct PoolUsage {
    /// All that it holds, in bytes.
    pub capacity: u64,
    /// How much of that is leased.
    pub leased: u64,
    /// Requests that wait for a lease.
    pub waiting: usize,
}

/// Memory for one stage of a request. Clones share it.
#[derive(Clone)]
pub struct MemoryPool {
    size: PoolSize,
    state: Arc<Mutex<State>>,
    /// Whose leases this handle gives.
    tenant: TenantId,
}

/// Memory that is reserved until this is dropped. The default is none.
#[derive(Default)]
pub struct Lease {
    pool: Option<MemoryPool>,
    bytes: u64,
    source: Source,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Source {
    #[default]
    InTurn,
    Reserve,
}

#[derive(Default)]
struct State {
    free: u64,
    reserve: u64,
    /// How much of the reserve is held by leases that were not granted in turn.
    lent: u64,
    /// How much each tenant has been granted in turn, if it holds any of that.
    held: BTreeMap<TenantId, u64>,
    /// In the order of arrival.
    queue: Vec<Waiter>,
}

struct Waiter {
    tenant: TenantId,
    bytes: u64,
    grant: oneshot::Sender<Lease>,
}

/// A place in the queue. Leaving it may let others through.
struct Waiting<'a> {
    pool: &'a MemoryPool,
    grant: oneshot::Receiver<Lease>,
}

impl PoolSize {
    /// All that the pool holds.
    pub fn total(self) -> u64 {
        self.limit + self.reserve
    }
}

impl MemoryPool {
    pub(crate) fn new(size: PoolSize) -> Self {
        let state = State { free: size.total(), reserve: size.reserve, ..State::default() };
        Self { size, state: Arc::new(Mutex::new(state)), tenant: TenantId::default() }
    }

    /// A handle on this memory for the requests of `tenant`.
    pub(crate) fn for_tenant(&self, tenant: TenantId) -> Self {
        Self { tenant, ..self.clone() }
    }

    pub(crate) fn usage(&self) -> PoolUsage {
        let (free, waiting) = self.update(|state| (state.free, state.queue.len()));
        PoolUsage { capacity: self.size.total(), leased: self.size.total() - free, waiting }
    }

    /// The largest lease. Callers refuse what needs more.
    pub fn limit(&self) -> u64 {
        self.size.limit
    }

    /// Waits for `bytes`. The caller must hold no other lease of this pool, unless that came from
    /// [`try_lease`](Self::try_lease), or two callers could wait for each other.
    pub async fn lease(&self, bytes: u64) -> Lease {
        let (sender, grant) = oneshot::channel();
        let waiter = Waiter { tenant: self.tenant, bytes: bytes.min(self.limit()), grant: sender };
        let mut waiting = Waiting { pool: self, grant };
        self.update(|state| state.queue.push(waiter));
        (&mut waiting.grant).await.expect("a waiter leaves the queue only with its lease")
    }

    /// Takes `bytes` from the reserve, if that needs no waiting. Its holder may go on to wait in
    /// the queue, so it leaves half of the reserve to those that overtake.
    pub fn try_lease(&self, bytes: u64) -> Option<Lease> {
        let granted = self.update(|state| state.take_reserve(bytes, self.size.reserve / 2));
        granted.then(|| Lease { pool: Some(self.clone()), bytes, source: Source::Reserve })
    }

    /// Makes a change, and then serves every waiter that can be served.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (result, served) = (change(&mut state), state.serve());
        drop(state);
        for (Waiter { tenant, bytes, grant }, source) in served {
            // If the waiter has just left, the lease is dropped and so comes back.
            let _ = grant.send(Lease { pool: Some(self.for_tenant(tenant)), bytes, source });
        }
        result
    }
}

impl State {
    fn serve(&mut self) -> Vec<(Waiter, Source)> {
        self.queue.retain(|waiter| !waiter.grant.is_closed());
        let (mut sources, mut is_first) = (vec![None; self.queue.len()], true);
        for index in self.order() {
            let Waiter { tenant, bytes, .. } = self.queue[index];
            if is_first && self.take_in_turn(bytes) {
                self.set_held(tenant, self.held_by(tenant) + bytes);
                sources[index] = Some(Source::InTurn);
            } else if self.take_reserve(bytes, self.reserve) {
                sources[index] = Some(Source::Reserve);
            } else {
                is_first = false;
            }
        }
        let mut served = Vec::new();
        for (waiter, source) in std::mem::take(&mut self.queue).into_iter().zip(sources) {
            match source {
                Some(source) => served.push((waiter, source)),
                None => self.queue.push(waiter),
            }
        }
        served
    }

    /// The places in the queue, ordered by what each waiter's tenant will hold before it is served.
    fn order(&self) -> Vec<usize> {
        let mut ahead = BTreeMap::new();
        let key = |(index, &Waiter { tenant, bytes, .. }): (usize, &Waiter)| {
            let ahead = ahead.entry(tenant).or_insert_with(|| self.held_by(tenant));
            *ahead += bytes;
            (*ahead - bytes, index)
        };
        let mut keys: Vec<_> = self.queue.iter().enumerate().map(key).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, index)| index).collect()
    }

    fn held_by(&self, tenant: TenantId) -> u64 {
        self.held.get(&tenant).copied().unwrap_or(0)
    }

    fn set_held(&mut self, tenant: TenantId, bytes: u64) {
        match bytes {
            0 => self.held.remove(&tenant),
            _ => self.held.insert(tenant, bytes),
        };
    }

    fn take_in_turn(&mut self, bytes: u64) -> bool {
        // What has overtaken is already using the room that would be left for it.
        let fits = bytes + bytes.min(self.reserve).saturating_sub(self.lent) <= self.free;
        self.free -= if fits { bytes } else { 0 };
        fits
    }

    fn take_reserve(&mut self, bytes: u64, reserve: u64) -> bool {
        let fits = bytes <= self.free.min(reserve.saturating_sub(self.lent)) / 2;
        if fits {
            self.free -= bytes;
            self.lent += bytes;
        }
        fits
    }
}

impl Lease {
    /// How much is reserved.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Gives back all but `bytes`.
    pub fn shrink(&mut self, bytes: u64) {
        drop(self.split(self.bytes.saturating_sub(bytes)));
    }

    /// Moves up to `bytes` into a lease of their own.
    pub fn split(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { pool: self.pool.clone(), bytes, source: self.source }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.as_ref().filter(|_| self.bytes > 0) {
            pool.update(|state| {
                state.free += self.bytes;
                if self.source == Source::Reserve {
                    state.lent -= self.bytes;
                } else {
                    state.set_held(pool.tenant, state.held_by(pool.tenant) - self.bytes);
                }
            });
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if !self.grant.is_terminated() {
            self.grant.close();
            self.pool.update(|_| ());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    type Asking<'a> = Pin<Box<dyn Future<Output = Lease> + 'a>>;

    fn pool() -> MemoryPool {
        MemoryPool::new(PoolSize { limit: 1000, reserve: 200 })
    }

    fn poll(asking: &mut Asking) -> Option<Lease> {
        match asking.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(lease) => Some(lease),
            Poll::Pending => None,
        }
    }

    /// A lease, or the future that waits for it.
    fn ask(pool: &MemoryPool, bytes: u64) -> Result<Lease, Asking<'_>> {
        let mut asking: Asking = Box::pin(pool.lease(bytes));
        poll(&mut asking).ok_or(asking)
    }

    #[test]
    fn a_crowd_leaves_room_for_a_request_of_half_its_size() {
        for size in [2, 30, 150, 200, 700, 1000] {
            let pool = pool();
            let crowd: Vec<_> = (0..700).map(|_| ask(&pool, size)).collect();
            assert!(crowd.last().unwrap().is_err(), "{size}");
            assert!(ask(&pool, size.min(200) / 2).is_ok(), "{size}");
        }
    }

    #[test]
    fn leases_that_do_not_wait_leave_room_for_overtaking() {
        let pool = pool();
        let (_held, _first) = (ask(&pool, 900), ask(&pool, 900));
        let _uploads: Vec<_> = (1..200).rev().filter_map(|bytes| pool.try_lease(bytes)).collect();
        assert!(pool.try_lease(1).is_none() && ask(&pool, 50).is_ok());
    }

    #[test]
    fn equals_are_served_in_order() {
        let pool = pool();
        let held = ask(&pool, 600);
        let [mut second, mut third] = [(); 2].map(|()| ask(&pool, 600).err().unwrap());
        drop(held);
        assert!(poll(&mut third).is_none() && poll(&mut second).is_some());
        assert!(poll(&mut third).is_some());
    }

    #[test]
    fn a_tenant_that_holds_less_goes_before_anothers_crowd() {
        let ours = pool();
        let theirs = ours.for_tenant(TenantId(1));
        let mut crowd: Vec<_> = (0..200).map(|_| ask(&theirs, 250)).collect();
        let mut newcomer = ask(&ours, 250).err().unwrap();
        assert!(crowd.remove(0).is_ok());
        assert!(poll(&mut newcomer).is_some());
    }

    #[test]
    fn small_leases_cannot_starve_the_largest() {
        let pool = pool();
        let earlier = ask(&pool, 10);
        let mut largest = ask(&pool, 1000).err().unwrap();
        let later: Vec<_> = (0..500).map(|_| ask(&pool, 10)).collect();
        assert!(later[0].is_ok());
        drop(earlier);
        assert_eq!(poll(&mut largest).unwrap().bytes(), 1000);
    }

    #[test]
    fn a_waiter_that_leaves_lets_the_next_through() {
        let pool = pool();
        let (_held, first) = (ask(&pool, 500), ask(&pool, 900).err().unwrap());
        let mut next = ask(&pool, 300).err().unwrap();
        drop(first);
        assert!(poll(&mut next).is_some());
    }

    #[test]
    fn random_use_never_passes_the_size_and_loses_nothing() {
        let (pool, mut rng) = (pool(), SmallRng::seed_from_u64(1));
        let tenants = [0, 1, 2].map(|tenant| pool.for_tenant(TenantId(tenant)));
        let (mut held, mut waiting) = (Vec::<Lease>::new(), Vec::new());
        for _ in 0..20_000 {
            let bytes = rng.random_range(0..=1000) >> rng.random_range(0..8);
            let pool = &tenants[rng.random_range(0..3)];
            match rng.random_range(0..6) {
                0 | 1 => waiting.push(Box::pin(pool.lease(bytes)) as Asking),
                2 => held.extend(pool.try_lease(bytes)),
                3 => held.iter_mut().take(1).for_each(|lease| lease.shrink(bytes)),
                4 => waiting.retain(|_| rng.random_bool(0.8)),
                _ => held.retain(|_| rng.random_bool(0.6)),
            }
            waiting.retain_mut(|asking| poll(asking).map(|lease| held.push(lease)).is_none());
            assert!(held.iter().map(Lease::bytes).sum::<u64>() <= 1200);
        }
        drop((waiting, held));
        let state = pool.state.lock().unwrap();
        assert_eq!((state.free, state.lent, state.queue.len(), state.held.len()), (1200, 0, 0, 0));
    }
}
