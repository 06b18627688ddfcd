//! Image files: what the header promises about size and memory must hold for the decoder.

#![no_main]

use std::time::Duration;

use jumar_media::{Image, Limits};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Nothing is reserved for reading a header, so it has to be cheap.
const HEADER_BYTES: u64 = 8 << 20;

libfuzzer_sys::fuzz_target!(
    // libFuzzer's hook aborts on any panic, even a decoder's that becomes a refusal. Those that
    // reach the target still count as crashes.
    init: drop(std::panic::take_hook()),
    |file: &[u8]| {
        let limits = Limits {
            max_pixels: 1 << 16,
            max_decode_bytes: 32 << 20,
            decode_timeout: Duration::from_secs(2),
            ..Limits::default()
        };
        let (opened, held) = measured(|| Image::open(file, &limits));
        assert!(held <= HEADER_BYTES, "reading the header took {held} bytes");
        let Ok(image) = opened else { return };

        let (name, size, price) = (format!("{image:?}"), image.size(), image.decode_bytes());
        assert!((1..=limits.max_pixels).contains(&size.pixels()));
        let (decoded, held) = measured(|| image.decode());
        assert!(held <= price, "{name} took {held} bytes, and was priced at {price}");
        if let Ok(frame) = decoded {
            assert_eq!((frame.size(), frame.pixels().len() as u64), (size, size.rgb_bytes()));
        }
    }
);

/// The result of `work`, and the most that it added to the heap.
fn measured<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = HEAP.current_usage();
    HEAP.reset_peak_usage();
    let result = work();
    (result, HEAP.peak_usage().saturating_sub(before) as u64)
}
