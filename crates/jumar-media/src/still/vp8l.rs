//! Counts the prefix codes of a lossless WebP stream (RFC 9649), without decoding its pixels.
//!
//! A stream may have 65,536 groups of codes whatever its size, and the decoder builds tables for
//! them all: 600 MiB from a file of 4 MB. Their number is not in the header. It is the highest
//! value in a small image that follows the transforms, so those have to be walked through.
//!
//! `None` means that the stream breaks off or is malformed, so the decoder will stop there too.

use crate::Size;

/// The order in which the lengths of the code for code lengths are written.
const LENGTH_ORDER: [usize; 19] =
    [17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// Of a `VP8L` chunk, which states its own size.
pub(super) fn picture_groups(chunk: &[u8]) -> Option<u32> {
    let mut bits = Bits { bytes: chunk, position: 8 };
    let size = Size { width: bits.read(14)? + 1, height: bits.read(14)? + 1 };
    bits.read(4)?;
    groups(&mut bits, size)
}

/// Of an `ALPH` chunk, which has the size of its frame and need not be compressed.
pub(super) fn alpha_groups(chunk: &[u8], size: Size) -> Option<u32> {
    let compressed = chunk.first()? & 3 == 1;
    if compressed { groups(&mut Bits { bytes: chunk, position: 8 }, size) } else { Some(0) }
}

fn groups(bits: &mut Bits, mut size: Size) -> Option<u32> {
    let blocks = |size: Size, shift: u32| {
        u64::from(size.width.div_ceil(4 << shift)) * u64::from(size.height.div_ceil(4 << shift))
    };
    let mut seen = [false; 4];
    while bits.flag()? {
        let transform = bits.read(2)?;
        if std::mem::replace(&mut seen[transform as usize], true) {
            return None;
        }
        match transform {
            0 | 1 => {
                let pixels = blocks(size, bits.read(3)?);
                highest_value(bits, pixels)?;
            }
            2 => {}
            _ => {
                let colours = bits.read(8)? + 1;
                highest_value(bits, colours.into())?;
                // The indices into a small palette are packed several to a pixel.
                let packed = [2, 4, 16].iter().filter(|&&most| colours <= most).count();
                size.width = size.width.div_ceil(1 << packed);
            }
        }
    }
    cache_size(bits)?;
    if !bits.flag()? {
        return Some(1);
    }
    let pixels = blocks(size, bits.read(3)?);
    Some(highest_value(bits, pixels)? + 1)
}

/// Passes over an image, and gives the most that its red and green make as one number. Copies and
/// the colour cache only repeat earlier pixels, so no pixel has to be kept.
fn highest_value(bits: &mut Bits, mut pixels: u64) -> Option<u32> {
    let alphabets = [280 + cache_size(bits)?, 256, 256, 256, 40];
    let [green, red, blue, alpha, distance] = alphabets.map(|size| Code::read(bits, size));
    let (green, red, blue, alpha, distance) = (green?, red?, blue?, alpha?, distance?);
    let mut highest = 0;
    while pixels > 0 {
        let start = bits.position;
        let run = match green.next(bits)? {
            low @ ..256 => {
                highest = highest.max(red.next(bits)? << 8 | low);
                blue.next(bits)?;
                alpha.next(bits)?;
                1
            }
            prefix @ 256..280 => {
                let length = bits.extend(prefix - 256)?;
                distance.next(bits).and_then(|prefix| bits.extend(prefix))?;
                length
            }
            280.. => 1,
        };
        // What took no bits would repeat to the end. Stopping bounds the time by the file's length.
        pixels = if bits.position == start { 0 } else { pixels.saturating_sub(run.into()) };
    }
    Some(highest)
}

fn cache_size(bits: &mut Bits) -> Option<usize> {
    Some(if bits.flag()? { 1 << bits.read(4)? } else { 0 })
}

/// A canonical prefix code.
struct Code {
    /// How many symbols have each length.
    counts: [u32; 16],
    /// Shortest first.
    symbols: Vec<u32>,
}

impl Code {
    fn read(bits: &mut Bits, alphabet: usize) -> Option<Self> {
        if bits.flag()? {
            let (has_second, is_wide) = (bits.flag()?, bits.flag()?);
            let mut symbols = vec![bits.read(if is_wide { 8 } else { 1 })?];
            if has_second {
                symbols.push(bits.read(8)?);
            }
            let known = symbols.iter().all(|&symbol| (symbol as usize) < alphabet);
            let counts = std::array::from_fn(|length| if length == 1 { 2 } else { 0 });
            return known.then_some(Self { counts, symbols });
        }

        let mut lengths = [0; LENGTH_ORDER.len()];
        for &symbol in &LENGTH_ORDER[..4 + bits.read(4)? as usize] {
            lengths[symbol] = bits.read(3)?;
        }
        let of_lengths = Self::from_lengths(&lengths);
        let mut most_runs = alphabet;
        if bits.flag()? {
            let width = 2 + 2 * bits.read(3)?;
            most_runs = 2 + bits.read(width)? as usize;
        }
        let (mut lengths, mut previous) = (Vec::new(), 8);
        for _ in 0..most_runs {
            if lengths.len() >= alphabet {
                break;
            }
            let (length, run) = match of_lengths.next(bits)? {
                16 => (previous, 3 + bits.read(2)?),
                17 => (0, 3 + bits.read(3)?),
                18 => (0, 11 + bits.read(7)?),
                length => (length, 1),
            };
            previous = if length == 0 { previous } else { length };
            lengths.extend(std::iter::repeat_n(length, run as usize));
        }
        (lengths.len() <= alphabet).then(|| Self::from_lengths(&lengths))
    }

    fn from_lengths(lengths: &[u32]) -> Self {
        let mut symbols: Vec<u32> = (0..lengths.len() as u32).collect();
        symbols.retain(|&symbol| lengths[symbol as usize] > 0);
        symbols.sort_by_key(|&symbol| lengths[symbol as usize]);
        let mut counts = [0; 16];
        lengths.iter().for_each(|&length| counts[length as usize] += 1);
        Self { counts, symbols }
    }

    fn next(&self, bits: &mut Bits) -> Option<u32> {
        if let [only] = self.symbols[..] {
            return Some(only);
        }
        // `rank` is the place of the bits so far among the codes of their length.
        let (mut rank, mut shorter) = (0, 0);
        for &count in &self.counts[1..] {
            rank = 2 * rank + bits.read(1)?;
            if rank < count {
                return Some(self.symbols[(shorter + rank) as usize]);
            }
            (rank, shorter) = (rank - count, shorter + count);
        }
        None
    }
}

/// Reads the lowest bit of each byte first.
struct Bits<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl Bits<'_> {
    fn read(&mut self, count: u32) -> Option<u32> {
        (0..count).try_fold(0, |value, place| Some(value | u32::from(self.flag()?) << place))
    }

    fn flag(&mut self) -> Option<bool> {
        let bit = self.bytes.get(self.position / 8)? >> (self.position % 8) & 1;
        self.position += 1;
        Some(bit == 1)
    }

    /// A length or a distance, from its prefix and the extra bits that the prefix calls for.
    fn extend(&mut self, prefix: u32) -> Option<u32> {
        if prefix < 4 {
            return Some(prefix + 1);
        }
        let extra = prefix / 2 - 1;
        Some(((2 + prefix % 2) << extra) + self.read(extra)? + 1)
    }
}
