//! Where a program's time goes.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

/// What an op did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// The time that it took.
    pub time: Duration,
    /// Bytes of weights, cache and values that it had to read or write.
    pub bytes: u64,
    /// Multiplications, each with its addition.
    pub products: u64,
    /// How often the CPU's threads waited for each other.
    pub barriers: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, more: Self) {
        self.time += more.time;
        self.bytes += more.bytes;
        self.products += more.products;
        self.barriers += more.barriers;
    }
}

/// Work summed by op and by node, with the same node of all layers counted as one.
#[derive(Clone, Debug, Default)]
pub struct Profile(BTreeMap<(String, &'static str), (u64, Work)>);

impl Profile {
    /// Adds `calls` of `op` at the node `name`, which did `work` between them.
    pub fn add(&mut self, name: &str, op: &'static str, calls: u64, work: Work) {
        let parts =
            name.split('.').map(|part| if part.parse::<u32>().is_ok() { "*" } else { part });
        let (count, sum) = self.0.entry((parts.collect::<Vec<_>>().join("."), op)).or_default();
        *count += calls;
        *sum += work;
    }

    /// Whether nothing has been added.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut rows: Vec<_> = self.0.iter().collect();
        rows.sort_by_key(|(_, (_, work))| std::cmp::Reverse(work.time));
        let total: f64 = rows.iter().map(|(_, (_, work))| work.time.as_secs_f64()).sum();
        writeln!(f, "      ms  share   calls barriers    GB/s  GFLOP/s  op         node")?;
        for ((name, op), (calls, work)) in rows {
            let seconds = work.time.as_secs_f64();
            let [bytes, flops] = [work.bytes, 2 * work.products].map(|n| n as f64 / seconds / 1e9);
            let (ms, share) = (1e3 * seconds, 100.0 * seconds / total);
            write!(f, "{ms:8.1} {share:5.1}% {calls:7} {:8} ", work.barriers)?;
            writeln!(f, "{bytes:7.1} {flops:8.0}  {op:10} {name}")?;
        }
        write!(f, "{:8.1} in all", 1e3 * total)
    }
}
