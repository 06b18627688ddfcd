//! How much memory to take.

use anyhow::{Context, Result};
use jumar_engine::{Bytes, CacheSize};

const USUAL_SHARE: f64 = 0.9;

/// What the operator has said about memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    /// The most that the process may hold.
    pub limit: Option<Bytes>,
    /// The limit as a share of what the host or its cgroup has.
    pub share: Option<f64>,
    /// The KV cache of each rank.
    pub cache: Option<Bytes>,
    /// Whether `limit` may be another machine's, as it may be for `jumar plan`.
    pub for_any_machine: bool,
}

impl Memory {
    /// The limit, where `host` is what the host or its cgroup has.
    pub fn limit(&self, host: Option<Bytes>) -> Result<Bytes> {
        let of_host = |share: f64| host.map(|Bytes(all)| Bytes((all as f64 * share) as u64));
        let limit = match self.limit {
            Some(limit) if self.for_any_machine && host.is_some_and(|host| host < limit) => {
                Some(limit)
            }
            // A limit above the cgroup's would only move the failure to the kernel's OOM killer.
            Some(limit) => {
                Some(of_host(self.share.unwrap_or(1.0)).map_or(limit, |host| host.min(limit)))
            }
            None => of_host(self.share.unwrap_or(USUAL_SHARE)),
        };
        limit.context("this system does not tell its memory; give --memory-limit")
    }

    /// Whoever sets a limit means the cache to fill it, and a card has no other use.
    pub(crate) fn cache_size(&self, accelerated: bool) -> CacheSize {
        match self {
            Self { cache: Some(bytes), .. } => CacheSize::Exactly(*bytes),
            Self { limit: None, share: None, .. } if !accelerated => CacheSize::Auto,
            _ => CacheSize::Fill,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_setting_takes_the_limit_above_the_cgroups() {
        let outcome = |mib: Option<u64>, share| {
            let memory =
                Memory { limit: mib.map(|mib| Bytes(mib << 20)), share, ..Memory::default() };
            (memory.limit(Some(Bytes(2 << 30))).unwrap().0 >> 20, memory.cache_size(false))
        };
        assert_eq!(outcome(None, None), (1843, CacheSize::Auto));
        assert_eq!(outcome(None, Some(0.9)), (1843, CacheSize::Fill));
        assert_eq!(outcome(Some(700), None), (700, CacheSize::Fill));
        assert_eq!(outcome(Some(65536), None), (2048, CacheSize::Fill));
    }
}
