//! The stated costs against the heap's real peak. Run with `--nocapture` to see both.

#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use image::{ColorType, DynamicImage, ImageFormat};
use jumar_media::{Filter, Frame, Image, Limits};

use crate::{encode, inputs, size};

thread_local! {
    /// Bytes held by this thread now, and at their most.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn record(change: isize) {
    let (now, peak) = HELD.get();
    HELD.set((now + change, peak.max(now + change)));
}

// SAFETY: every call goes to the system allocator unchanged, and `record` does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        record(size as isize - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

fn with_peak<T>(work: impl FnOnce() -> T) -> (T, u64) {
    HELD.set((0, 0));
    (work(), HELD.get().1 as u64)
}

#[test]
fn decode_bytes_bounds_the_peak_and_stays_near_it() {
    let mut files = inputs("large");
    for (width, height, colour, format) in [
        (2000, 1500, ColorType::L8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgb8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgba8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgba16, ImageFormat::Png),
        (200_000, 15, ColorType::Rgb8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgb8, ImageFormat::Bmp),
        (2000, 1500, ColorType::Rgb8, ImageFormat::Pnm),
    ] {
        let name = format!("{format:?} {colour:?} {width} wide");
        files.push((name, encode(DynamicImage::new(width, height, colour), format)));
    }
    for (name, bytes) in files {
        let (image, opening) = with_peak(|| Image::open(&bytes, &Limits::default()).unwrap());
        let stated = image.decode_bytes();
        let (frame, peak) = with_peak(|| image.decode().unwrap());
        let per_pixel = |bytes| bytes as f64 / frame.size().pixels() as f64;
        println!("{name}: {:.2} bytes a pixel, {:.2} stated", per_pixel(peak), per_pixel(stated));
        assert!(opening < 1 << 20, "{name}: opening took {opening}");
        assert!((peak..3 * peak).contains(&stated), "{name}: took {peak}, stated {stated}");
    }
}

#[test]
fn resize_bytes_bounds_the_peak() {
    let sizes = [size(1, 1), size(640, 480), size(640, 28), size(3000, 7), size(5, 900)];
    for from in sizes {
        for to in sizes {
            let frame = Frame::new(from, vec![0; from.rgb_bytes() as usize]).unwrap();
            let (_, peak) = with_peak(|| frame.resized(to, Filter::Lanczos));
            assert!(peak <= Frame::resize_bytes(from, to), "{from} to {to} took {peak}");
        }
    }
}
