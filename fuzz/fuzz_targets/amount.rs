//! Amounts of memory on the command line, such as `700MiB`.

#![no_main]

use jumar_frontend::Bytes;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(amount) = text.parse::<Bytes>() else { return };
    assert!(text.contains(|c: char| c.is_ascii_digit()), "{text:?} has no number");
    if let Ok(exact) = text.parse::<u32>() {
        assert_eq!(amount, Bytes(exact.into()));
    }

    // People copy amounts from the plan into flags. It prints whole KiB, or at worst two digits.
    let Bytes(again) = amount.to_string().parse().unwrap();
    assert!(again.abs_diff(amount.0) <= 1024.max(amount.0 / 20), "{text:?} is shown as {amount}");
});
