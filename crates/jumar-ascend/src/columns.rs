//! Where the elements of a row lie on the device, whose kernels need rounder widths than models have.
//!
//! Padding is always zero. It costs no launch, because the product that makes a value has zero
//! weights for those outputs, and the product that reads it has zero weights for those inputs.

use std::ops::Range;

/// Widths are multiples of this. It suits int8 tiles, SwiGLU and RMS norms on every chip, and
/// starts each row at a multiple of 64 bytes, as copies within the device require.
const ALIGN: usize = 32;

/// A row of `count` runs of `run` elements, each padded to `pitch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Columns {
    count: usize,
    run: usize,
    pitch: usize,
}

impl Columns {
    /// Rows without padding are equal, however they are divided.
    fn new(count: usize, run: usize, pitch: usize) -> Self {
        if run == pitch { Self::dense(count * run) } else { Self { count, run, pitch } }
    }

    /// A row with no padding, which only a layer norm takes.
    pub fn dense(width: usize) -> Self {
        Self { count: 1, run: width, pitch: width }
    }

    /// A row that is padded at its end.
    pub fn plain(width: usize) -> Self {
        Self::new(1, width, width.next_multiple_of(ALIGN))
    }

    /// One head of attention. Each half is padded apart, so that RoPE pairs the same elements.
    pub fn head(size: usize) -> Self {
        // The vendor's own engines pad heads of 72 and 80 to 128.
        let padded = size.next_multiple_of(if size <= 64 { ALIGN } else { 128 });
        match size % 2 {
            0 => Self::new(2, size / 2, padded / 2),
            _ => Self::new(1, size, padded),
        }
    }

    /// Several such rows side by side.
    pub fn repeat(self, times: usize) -> Self {
        Self::new(self.count * times, self.run, self.pitch)
    }

    /// The elements in a row of the graph.
    pub fn width(self) -> usize {
        self.count * self.run
    }

    /// The elements in a row on the device.
    pub fn padded(self) -> usize {
        self.count * self.pitch
    }

    /// The column on the device of an element of the graph's row.
    pub fn place(self, column: usize) -> usize {
        column / self.run * self.pitch + column % self.run
    }

    /// The elements of the graph's row that lie within these columns on the device.
    pub fn within(self, padded: Range<usize>) -> Range<usize> {
        let before = |at: usize| at / self.pitch * self.run + (at % self.pitch).min(self.run);
        before(padded.start)..before(padded.end)
    }

    /// Copies rows to their places in `padded`, whose padding is left as it is. An element is
    /// `size` items of the slices.
    pub fn spread<T: Copy>(self, size: usize, rows: &[T], padded: &mut [T]) {
        let runs = rows.chunks(self.run * size).zip(padded.chunks_mut(self.pitch * size));
        runs.for_each(|(run, out)| out[..run.len()].copy_from_slice(run));
    }

    /// The runs of `padded` rows, without their padding.
    pub fn runs<T>(self, padded: &[T]) -> impl Iterator<Item = &[T]> {
        padded.chunks(self.pitch).map(move |run| &run[..self.run])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tower_of_qwen2_5_vl_is_padded_and_its_decoder_is_not() {
        let heads = Columns::head(80).repeat(16);
        assert_eq!((heads.padded(), Columns::plain(3420).padded()), (2048, 3424));
        assert_eq!([39, 40, 79, 80].map(|column| heads.place(column)), [39, 64, 103, 128]);
        assert_eq!(heads.within(32..160), 32..112);
        assert_eq!(Columns::head(128).repeat(28), Columns::plain(3584));
    }
}
