//! Data URLs and bare base64. No input here can name a host or a file.

#![no_main]

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use jumar_media::{Access, Limits};

libfuzzer_sys::fuzz_target!(|input: (u16, &[u8])| {
    let (limit, bytes) = (usize::from(input.0), input.1);
    let read = |url: &str| {
        jumar_media::read(url, limit as u64, &Access::default(), &Limits::default()).ok()
    };

    // The bytes as a URL. With no colon it has no scheme, and after a letter it is not a path.
    let text = String::from_utf8_lossy(bytes);
    for url in [format!("data:{text}"), format!("A{}", text.replace(':', ""))] {
        if let Some(file) = read(&url) {
            assert!((1..=limit).contains(&file.len()), "{} bytes from {url:?}", file.len());
        }
    }

    // The bytes as a file, in each spelling that clients use.
    let standard = BASE64_STANDARD.encode(bytes);
    let lines: Vec<_> = standard.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
    let escaped: String = bytes.iter().map(|byte| format!("%{byte:02x}")).collect();
    let expected = (1..=limit).contains(&bytes.len()).then_some(bytes);
    for url in [
        format!("data:image/png;base64,{}", lines.join("\r\n")),
        format!("data:;BASE64,{}", standard.replace('+', "%2B").replace('=', "%3D")),
        format!("data:,{escaped}"),
        BASE64_URL_SAFE_NO_PAD.encode(bytes),
    ] {
        assert_eq!(read(&url).as_deref(), expected, "{url}");
    }
});
