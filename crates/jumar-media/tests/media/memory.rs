//! The memory that each step asks for, against what it takes.

#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use image::{ColorType, DynamicImage, ImageFormat};
use jumar_media::{Filter, Frame, Image, Limits};

use crate::{DECODER, assert_refused, decode, decode_within, encode, fixture, inputs, size};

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
fn every_large_picture_decodes_in_the_memory_that_it_asks_for() {
    let mut files = inputs("large");
    for (width, height, colour, format) in [
        (2000, 1500, ColorType::L8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgb8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgba8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgba16, ImageFormat::Png),
        (200_000, 15, ColorType::Rgb8, ImageFormat::Png),
        (2000, 1500, ColorType::Rgba32F, ImageFormat::Tiff),
        (2000, 1500, ColorType::Rgb8, ImageFormat::Bmp),
        (2000, 1500, ColorType::Rgb8, ImageFormat::Pnm),
    ] {
        let name = format!("{format:?} {colour:?} {width} wide");
        files.push((name, encode(DynamicImage::new(width, height, colour), format)));
    }
    for (name, bytes) in files {
        let frame = decode(&bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(frame.size().pixels(), 3_000_000, "{name}");
    }
}

#[test]
fn a_phones_photo_decodes_in_a_third_of_the_smallest_pool() {
    let file = encode(DynamicImage::new(4000, 3000, ColorType::L8), ImageFormat::Jpeg);
    let opening = Limits::default().with_memory(Image::opening_memory(&file).usual);
    let (image, to) = (DECODER.open(file, &opening).unwrap(), size(1024, 768));
    let usual = image.memory(to).usual;
    assert!(usual < 52 << 20, "{usual}");
    DECODER.decode(&image, (to, Filter::Bicubic), &opening.with_memory(usual)).unwrap();
}

/// A TIFF of 64 x 64 whose JPEG claims 12,000 x 12,000, in a frame header that is split between the
/// file's JPEG tables and its strip.
fn tiff_with_a_split_jpeg() -> Vec<u8> {
    let mut jpeg = fixture("formats/progressive.jpg");
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc2]).unwrap();
    jpeg[frame + 5..][..4].copy_from_slice(&[12_000u16.to_be_bytes(); 2].concat());
    let tables = [&jpeg[..=frame], b"\xff\xd9"].concat();
    let strip = [b"\xff\xd8", &jpeg[frame + 1..]].concat();
    let (strip_bytes, table_bytes) = (strip.len() as u32, tables.len() as u32);

    let entry = |tag: u32, kind: u32, count: u32, value| [tag | kind << 16, count, value];
    let numbers =
        [(256, 64), (257, 64), (258, 8), (259, 7), (262, 1), (273, 8), (279, strip_bytes)];
    let entries = numbers.map(|(tag, value)| entry(tag, 4, 1, value));
    let entries = [&entries[..], &[entry(347, 7, table_bytes, 8 + strip_bytes)]].concat();
    let entries: Vec<u8> = entries.concat().into_iter().flat_map(u32::to_le_bytes).collect();
    let directory = (8 + strip_bytes + table_bytes).to_le_bytes();
    [b"II*\0", &directory[..], &strip, &tables, &[8, 0], &entries, &[0; 4]].concat()
}

#[test]
fn a_file_that_takes_more_than_its_header_suggests_is_stopped() {
    let mut inner_frame = fixture("large/alpha.webp");
    let at = inner_frame.windows(3).position(|w| w == [0x9d, 0x01, 0x2a]).unwrap() + 3;
    inner_frame[at..at + 4].copy_from_slice(&[0xff, 0x3f, 0xff, 0x3f]);

    let mut long_tag = encode(DynamicImage::new(4, 4, ColorType::Rgb8), ImageFormat::Tiff);
    // BitsPerSample, of 16-bit values, and then their count.
    let entry = long_tag.windows(8).position(|it| it == [2, 1, 3, 0, 3, 0, 0, 0]).unwrap();
    long_tag[entry + 4..][..4].copy_from_slice(&8_000_000u32.to_le_bytes());

    for file in [tiff_with_a_split_jpeg(), inner_frame, long_tag, webp_with_code_groups(20_000)] {
        let (result, peak) = with_peak(|| decode(&file));
        assert_refused(result, "decoding it takes more than");
        assert!(peak < 16 << 20, "this process took {peak}");
        // The next picture does not notice.
        assert_eq!(decode(&fixture("formats/baseline.jpg")).unwrap().size(), size(21, 18));
    }
    assert_eq!(decode(&webp_with_code_groups(10)).unwrap().size(), size(1, 1));
    // This is `lossy.webp` with a few bytes changed, so that a partition claims 16 MB.
    assert_refused(decode(&fixture("damaged/long-partition.webp")), "image");
}

#[test]
fn a_decoder_is_held_to_what_it_is_allowed() {
    let file = fixture("large/progressive.jpg");
    let within = |mib: u64| decode_within(&file, &Limits::default().with_memory(mib << 20));
    // The pixels fit in 12 MiB, but not with their coefficients.
    assert_refused(within(12), "more than the 12 MiB");
    assert!(within(32).is_ok());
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
