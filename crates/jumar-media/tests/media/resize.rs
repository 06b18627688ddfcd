use jumar_media::{Filter, Frame};

use crate::{decode, distance, fixture, size};

#[test]
fn every_filter_is_within_two_levels_of_pillow() {
    let source = decode(&fixture("resize/source.ppm")).unwrap();
    let filters = [
        ("bilinear", Filter::Bilinear),
        ("bicubic", Filter::Bicubic),
        ("lanczos", Filter::Lanczos),
    ];
    for (name, filter) in filters {
        for to in [size(16, 12), size(56, 40), size(28, 42)] {
            let name = format!("resize/{name}-{}x{}.ppm", to.width, to.height);
            let off =
                distance(&source.clone().resized(to, filter), &decode(&fixture(&name)).unwrap());
            println!("{name}: {off}");
            assert!(off <= 2, "{name} is {off} levels off");
        }
    }
}

#[test]
fn a_plain_colour_survives_extreme_shapes() {
    let plain = |to: jumar_media::Size| Frame::new(to, [9, 130, 255].repeat(to.pixels() as usize));
    for (from, to) in [(size(1, 1), size(56, 56)), (size(5000, 2), size(1, 300))] {
        assert_eq!(plain(from).map(|frame| frame.resized(to, Filter::Lanczos)), plain(to));
    }
}

#[test]
fn a_frame_needs_three_bytes_a_pixel() {
    assert!(Frame::new(size(2, 2), vec![0; 12]).is_some());
    assert!(Frame::new(size(2, 2), vec![0; 11]).is_none());
    assert!(Frame::new(size(0, 2), vec![]).is_none());
}
