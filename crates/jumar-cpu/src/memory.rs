//! Memory from the system, and two ways to lend out parts of it.

#![expect(unsafe_code, reason = "several parts of one slice are borrowed at once")]

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use jumar_graph::{Error, Result};
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed memory that becomes resident only when touched. It asks for huge pages, without which
/// decoding would miss the TLB every 4 KiB of weights.
pub struct Region {
    map: MmapMut,
    used: Range<usize>,
}

impl Region {
    /// The most that a region of `bytes` can make resident.
    pub fn resident(bytes: usize) -> u64 {
        bytes.next_multiple_of(HUGE_PAGE) as u64
    }

    pub fn new(purpose: &str, bytes: usize) -> Result<Self> {
        let refused = |error| Error::at(purpose, format!("cannot reserve {bytes} bytes: {error}"));
        let map =
            MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE) + HUGE_PAGE).map_err(refused)?;
        // Only a hint, which a kernel without transparent huge pages refuses.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map, used: start..start + bytes })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }

    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(self.bytes())
    }

    pub fn floats_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }
}

/// A slice that several threads write, each in parts of its own.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out `&mut [T]`, under a contract that keeps them apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// Where element `at` is, for a prefetch.
    #[inline(always)]
    pub fn address(&self, at: usize) -> *const T {
        self.start.wrapping_add(at)
    }

    /// # Safety
    ///
    /// No other part that is still in use may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range is inside the slice, and the caller keeps it unshared.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// # Safety
    ///
    /// No [`part`](Self::part) that is still in use may overlap this one.
    #[inline(always)]
    pub unsafe fn shared_part(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range is inside the slice, and the caller keeps writers out of it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

/// Lends parts of an arena for one instruction, checking as `RefCell` would that what is written
/// overlaps nothing else. A mistake in buffer planning is then a panic, not a wrong answer.
pub struct Lender<'a> {
    arena: Disjoint<'a, f32>,
    /// Each part that is out, and whether it is being written.
    loans: RefCell<Vec<(Range<usize>, bool)>>,
}

impl<'a> Lender<'a> {
    pub fn new(arena: &'a mut [f32]) -> Self {
        Self { arena: Disjoint::new(arena), loans: RefCell::new(Vec::with_capacity(8)) }
    }

    pub fn read(&self, part: Range<usize>) -> &'a [f32] {
        self.record(&part, false);
        // SAFETY: `record` has checked that the part is in the arena and is not being written.
        unsafe { std::slice::from_raw_parts(self.arena.start.add(part.start), part.len()) }
    }

    pub fn write(&self, part: Range<usize>) -> &'a mut [f32] {
        self.record(&part, true);
        // SAFETY: `record` has checked that no other loan overlaps it.
        unsafe { self.arena.part(part.start, part.len()) }
    }

    fn record(&self, part: &Range<usize>, write: bool) {
        let mut loans = self.loans.borrow_mut();
        let clashes = |(other, written): &(Range<usize>, bool)| {
            (write || *written) && part.start.max(other.start) < part.end.min(other.end)
        };
        assert!(part.start <= part.end && part.end <= self.arena.len && !loans.iter().any(clashes));
        loans.push((part.clone(), write));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "assertion failed"]
    fn what_is_read_cannot_be_written() {
        let mut arena = [0.0; 8];
        let lender = Lender::new(&mut arena);
        let _shared = (lender.read(0..4), lender.read(2..4), lender.write(4..8));
        lender.write(3..4);
    }
}
