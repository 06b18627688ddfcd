use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use jumar_media::{Access, Error, Limits, read};
use tempfile::TempDir;

use crate::{assert_refused, fixture};

fn inline(url: &str, max_bytes: u64) -> Result<Vec<u8>, Error> {
    read(url, max_bytes, &Access::default(), &Limits::default())
}

#[test]
fn base64_is_read_in_every_spelling() {
    let bytes: Vec<u8> = (0..10_000u32).map(|n| (n * n / 7) as u8).collect();
    let text = STANDARD.encode(&bytes);
    let lines: Vec<_> = text.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
    for url in [
        format!("data:image/png;base64,{text}"),
        format!("data:image;base64,{text}"),
        format!(" DATA:;charset=utf-8;BASE64, {text}\n"),
        format!("data:;base64,{}", lines.join("\r\n")),
        format!("data:;base64,{}", URL_SAFE_NO_PAD.encode(&bytes)),
        format!("data:;base64,{}", text.replace('+', "%2B").replace('=', "%3D")),
        lines.join("\n"),
    ] {
        assert_eq!(inline(&url, 10_000).unwrap(), bytes, "{}", &url[..40]);
        assert_refused(inline(&url, 9_999), "has 10,000 bytes; the limit is 9,999");
    }
    assert_eq!(inline("data:,P1%201%201%200", 100).unwrap(), b"P1 1 1 0");
}

#[test]
fn a_bare_jpeg_is_not_taken_for_a_path() {
    let jpeg = fixture("formats/baseline.jpg");
    let text = STANDARD.encode(&jpeg);
    assert!(text.starts_with('/'));
    assert_eq!(inline(&text, 10_000).unwrap(), jpeg);
}

#[test]
fn malformed_urls_are_refused() {
    for (url, words) in [
        ("my holiday photo", "expected an http(s)"),
        ("photo.png", "expected an http(s)"),
        ("ftp://host.invalid/a.png", "expected an http(s)"),
        ("照片照片", "expected an http(s)"),
        ("data:image/png;base64,@@@@", "valid base64"),
        ("data:image/png;base64", "valid base64"),
        ("data:image/png;base64,", "no data"),
        ("", "no data"),
    ] {
        assert_refused(inline(url, 100), words);
    }
}

/// A folder `media`, with a file inside it, above it and in a look-alike beside it.
fn disk() -> TempDir {
    let root = TempDir::new().unwrap();
    for folder in ["", "media", "media-private"] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
        fs::write(root.path().join(folder).join("a b.png"), "pixels").unwrap();
    }
    root
}

fn local(url: &str, max_bytes: u64, folder: &Path) -> Result<Vec<u8>, Error> {
    let access = Access { local_path: Some(folder.to_owned()), ..Access::default() };
    read(url, max_bytes, &access, &Limits::default())
}

#[test]
fn files_in_the_allowed_folder_are_read() {
    let disk = disk();
    let (root, media) = (disk.path().display(), disk.path().join("media"));
    symlink("a b.png", media.join("link.png")).unwrap();
    for url in [
        format!("{root}/media/a b.png"),
        format!("file://{root}/media/a%20b.png"),
        format!("file://localhost{root}/media/link.png"),
        format!("file:{root}/media/./link.png"),
        // Served whether or not `nowhere` exists, which therefore cannot be learnt.
        format!("{root}/nowhere/../media/a b.png"),
    ] {
        assert_eq!(local(&url, 6, &media).unwrap(), b"pixels", "{url}");
        assert_refused(local(&url, 5, &media), "has 6 bytes; the limit is 5");
        assert_refused(inline(&url, 6), "not allowed unless the server has --allowed-local-media");
    }
}

#[test]
fn the_allowed_folder_may_itself_be_a_link() {
    let disk = disk();
    let alias = disk.path().join("alias");
    symlink("media", &alias).unwrap();
    for folder in [&alias, &alias.canonicalize().unwrap()] {
        assert_eq!(local(&format!("{}/a b.png", folder.display()), 6, &alias).unwrap(), b"pixels");
    }
}

#[test]
fn everything_else_gets_one_and_the_same_refusal() {
    let disk = disk();
    let media = disk.path().join("media");
    symlink("../a b.png", media.join("out.png")).unwrap();
    symlink("../absent.png", media.join("dangling.png")).unwrap();
    let _socket = UnixListener::bind(media.join("socket")).unwrap();
    for path in [
        "a b.png",
        "absent.png",
        "media/../a b.png",
        "media/%2e%2e/a b.png",
        "media-private/a b.png",
        "media/out.png",
        "media/dangling.png",
        "media/socket",
        "media",
    ] {
        let url = format!("file://{}/{path}", disk.path().display());
        assert_eq!(
            local(&url, 100, &media).unwrap_err().to_string(),
            "no such file in the folder allowed by --allowed-local-media-path",
            "{path}"
        );
    }
}

#[test]
fn frames_between_commas_are_a_list() {
    let frames = |url| jumar_media::read_frames(url, &Limits::default()).map(Result::unwrap);
    assert_eq!(frames("data:video/jpeg;base64,YQ==,Yg==").unwrap(), [b"a", b"b"]);
    assert_eq!(frames("data:video/jpeg;base64,/9j/").unwrap(), [[0xff, 0xd8, 0xff]]);
    for url in ["data:video/mp4;base64,YQ==", "data:,a,b", "https://example.com/a,b"] {
        assert_eq!(frames(url), None, "{url}");
    }
    let many = format!("data:video/jpeg;base64{}", ",YQ==".repeat(2049));
    let refusal = jumar_media::read_frames(&many, &Limits::default()).unwrap();
    assert_refused(refusal, "limit of 2,048 frames");
}
