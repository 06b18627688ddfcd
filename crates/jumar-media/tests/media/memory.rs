//! The stated costs against the heap's real peak. Run with `--nocapture` to see both.

#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use image::{ColorType, DynamicImage, ImageFormat};
use jumar_media::{Filter, Frame, Image, Limits};

use crate::{assert_refused, encode, fixture, inputs, size};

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
fn a_small_webp_is_priced_for_what_it_makes_the_decoder_allocate() {
    // The first is `lossy.webp` with a few bytes changed, so that a partition claims 16 MB.
    for file in [fixture("damaged/long-partition.webp"), webp_with_code_groups(2000)] {
        let image = Image::open(&file, &Limits::default()).unwrap();
        let stated = image.decode_bytes();
        let (_, peak) = with_peak(|| image.decode());
        assert!((15_000_000..=stated).contains(&peak), "took {peak}, stated {stated}");
    }
}

/// A valid lossless picture of one pixel, which uses only the last of its groups of codes.
fn webp_with_code_groups(groups: u32) -> Vec<u8> {
    // Each field is a value and its width. After the header: no transform, no cache, many groups.
    let mut fields = vec![(0x2f, 8), (0, 32), (0b100, 3), (0, 3), (0, 1)];
    for only_symbol in [(groups - 1) % 256, (groups - 1) / 256, 0, 0, 0] {
        fields.extend([(0b101, 3), (only_symbol, 8)]);
    }
    for _ in 0..5 * groups {
        // The lengths 1 to 10 and 10 again, which fill the decoder's table, in a code of their own.
        fields.extend([(0, 1), (10, 4)]);
        fields.extend([0, 0, 0, 3, 3, 3, 3, 3, 0, 3, 4, 4, 4, 4].map(|length| (length, 3)));
        fields.extend([(1, 1), (1, 3), (9, 4)]);
        fields.extend([0, 4, 2, 6, 1, 5].map(|code| (code, 3)));
        fields.extend([3, 11, 7, 15, 15].map(|code| (code, 4)));
    }
    fields.push((0, 32));

    let bits = fields.iter().flat_map(|&(value, width)| (0..width).map(move |i| value >> i & 1));
    let bits: Vec<u32> = bits.collect();
    let byte = |bits: &[u32]| bits.iter().rfold(0, |byte, &bit| byte << 1 | bit as u8);
    let stream: Vec<u8> = bits.chunks(8).map(byte).collect();
    let length = |more: u32| (stream.len() as u32 + more).to_le_bytes();
    [b"RIFF", &length(12)[..], b"WEBPVP8L", &length(0), &stream].concat()
}

#[test]
fn a_tiff_tag_of_millions_of_values_is_refused_unread() {
    let mut file = encode(DynamicImage::new(4, 4, ColorType::Rgb8), ImageFormat::Tiff);
    // BitsPerSample, of 16-bit values, and then their count.
    let entry = file.windows(8).position(|it| it == [2, 1, 3, 0, 3, 0, 0, 0]).unwrap();
    file[entry + 4..][..4].copy_from_slice(&8_000_000u32.to_le_bytes());
    let (opened, peak) = with_peak(|| Image::open(&file, &Limits::default()));
    assert!(peak < 1 << 20, "opening took {peak}");
    assert_refused(opened, "values, and the limit is");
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
