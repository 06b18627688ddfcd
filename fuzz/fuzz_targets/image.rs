//! Image files: what the header promises about size must hold for the decoder.
//!
//! The server decodes in a child process with a limit on its memory. Here the decoders run in the
//! fuzzer's own process, so that it can watch them.

#![no_main]

use std::panic;

use jumar_media::ImageDecoder;

libfuzzer_sys::fuzz_target!(
    // libFuzzer's hook aborts on any panic, even a decoder's, which the server turns into a refusal.
    init: drop(panic::take_hook()),
    |file: &[u8]| {
        let decoded = panic::catch_unwind(|| ImageDecoder::decode_unconfined(file, 1 << 16));
        if let Ok(Some((size, frame))) = decoded {
            assert_eq!((frame.size(), frame.pixels().len() as u64), (size, size.rgb_bytes()));
        }
    }
);
