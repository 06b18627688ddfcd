//! Amounts of memory, as people write and read them.

use std::fmt;
use std::str::FromStr;

pub(crate) const MIB: u64 = 1 << 20;

/// An amount of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mib = self.0 as f64 / f64::from(1 << 20);
        f.pad(&match self.0 {
            ..0x10_0000 => format!("{} KiB", self.0.div_ceil(1 << 10)),
            0x10_0000..0x1_0000_0000 => format!("{mib:.1} MiB"),
            _ => format!("{:.2} GiB", mib / 1024.0),
        })
    }
}

impl FromStr for Bytes {
    type Err = String;

    /// As in vLLM, a bare `K`, `M`, `G` or `T` is binary. `GB` and `g` are decimal.
    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not an amount of memory such as 700MiB or 8GiB");
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number: f64 = number.trim().parse().map_err(|_| wrong())?;
        let lower = unit.to_ascii_lowercase();
        let Some(power) = "kmgt".chars().position(|prefix| lower.starts_with(prefix)) else {
            let plain = matches!(&*lower, "" | "b") && number >= 0.0;
            return plain.then_some(Self(number as u64)).ok_or_else(wrong);
        };
        let base: f64 = match &lower[1..] {
            "i" | "ib" => 1024.0,
            "" if unit != lower => 1024.0,
            "" | "b" => 1000.0,
            _ => return Err(wrong()),
        };
        (number >= 0.0)
            .then(|| Self((number * base.powi(power as i32 + 1)) as u64))
            .ok_or_else(wrong)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units() {
        let parse = |text: &str| text.parse().ok().map(|Bytes(bytes)| bytes);
        assert_eq!(parse("700MiB"), Some(700 << 20));
        assert_eq!(parse("1.5 Gi"), Some(3 << 29));
        assert_eq!([parse("2G"), parse("2g")], [Some(2 << 30), Some(2_000_000_000)]);
        assert_eq!([parse("2GB"), parse("4096")], [Some(2_000_000_000), Some(4096)]);
        assert_eq!(["", "-1", "-1G", "lots", "3 Mice", "1é"].map(parse), [None; 6]);
    }
}
