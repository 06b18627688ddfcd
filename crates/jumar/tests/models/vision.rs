//! What a model sees of the pictures that people send.

use std::io::Cursor;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::{Value, json};

use crate::support::{CHAT, Server, eventually, fixture, variant, with};
use crate::{assert_will_not_start, bits, copy, edit_tensors, parity, together};

pub fn png(picture: impl Into<DynamicImage>) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    picture.into().write_to(&mut bytes, ImageFormat::Png).unwrap();
    bytes.into_inner()
}

pub fn pattern(width: u32, height: u32, seed: u8) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        Rgb([(x * 3) as u8, (y * 5) as u8, (x ^ y) as u8 ^ seed])
    })
}

/// A question about one file, whose label says nothing of its format.
pub fn about(file: &[u8]) -> Value {
    let url = format!("data:image;base64,{}", BASE64_STANDARD.encode(file));
    let content = json!([
        {"type": "text", "text": "Look at this for a while, and take your time over it."},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is it?"},
    ]);
    let request = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 3});
    with(
        &request,
        json!({"temperature": 0, "ignore_eos": true, "logprobs": true, "top_logprobs": 3}),
    )
}

/// How many of a prompt's tokens are the placeholder of images.
fn image_tokens(server: &Server, request: &Value) -> usize {
    let pad =
        server.post("/tokenize", &json!({"prompt": "<|image_pad|>"})).ok()["tokens"][0].take();
    let tokens = server.post("/tokenize", request).ok()["tokens"].take();
    let tokens = tokens.as_array().unwrap();
    assert_eq!(server.ask(request)["usage"]["prompt_tokens"], tokens.len());
    tokens.iter().filter(|&token| *token == pad).count()
}

#[test]
fn a_photo_is_seen_upright() {
    let server = Server::start(fixture("qwen2_5_vl"), &[]);
    let halves = RgbImage::from_fn(112, 56, |x, y| {
        Rgb(if x < 56 { [255, y as u8, 0] } else { [0, 0, 255] })
    });
    let jpeg = |orientation: u8| {
        let mut bytes = Vec::new();
        let mut encoder = JpegEncoder::new(&mut bytes);
        let entry = [0x12, 1, 3, 0, 1, 0, 0, 0, orientation, 0, 0, 0];
        encoder
            .set_exif_metadata([b"II*\0\x08\0\0\0\x01\0", &entry[..], &[0; 4]].concat())
            .unwrap();
        encoder.encode_image(&halves).unwrap();
        bytes
    };
    let stored = image::load_from_memory(&jpeg(1)).unwrap();
    let upright = [
        stored.clone(),
        stored.fliph(),
        stored.rotate180(),
        stored.flipv(),
        stored.rotate90().fliph(),
        stored.rotate90(),
        stored.rotate270().fliph(),
        stored.rotate270(),
    ];
    assert!(upright[5].height() == 112 && upright[5].to_rgb8()[(20, 10)][0] > 200, "red is on top");
    for (orientation, upright) in (1..).zip(upright) {
        assert_eq!(bits(&server, &about(&jpeg(orientation))), bits(&server, &about(&png(upright))));
    }
}

#[test]
fn what_is_transparent_is_white() {
    let server = Server::start(fixture("qwen2_5_vl"), &[]);
    let cross = |x: u32, y: u32| x / 8 == 3 || y / 8 == 3;
    let hidden = |x, y| {
        Rgba(if cross(x, y) { [0, 0, 0, 255] } else { [(x * 41) as u8, (y * 77) as u8, 9, 0] })
    };
    let on_white = RgbImage::from_fn(56, 56, |x, y| Rgb([if cross(x, y) { 0 } else { 255 }; 3]));
    let transparent = about(&png(RgbaImage::from_fn(56, 56, hidden)));
    assert_eq!(bits(&server, &transparent), bits(&server, &about(&png(on_white))));
}

#[test]
fn odd_shapes_are_served_up_to_the_limit_on_their_ratio() {
    for (name, expected) in [("qwen2_5_vl", [11, 4]), ("qwen3_vl", [93, 64])] {
        let server = Server::start(fixture(name), &[]);
        let tokens =
            [(300, 20), (1, 1)].map(|(w, h)| image_tokens(&server, &about(&png(pattern(w, h, 0)))));
        assert_eq!(tokens, expected, "{name}");
        let error = server.post(CHAT, &about(&png(pattern(2010, 10, 0)))).error(400);
        assert!(error["message"].as_str().unwrap().contains("200:1"), "{error}");
    }
    let smol = Server::start(fixture("idefics3"), &[]);
    for (width, height) in [(1, 1), (3000, 1), (1, 3000)] {
        smol.ask(&about(&png(pattern(width, height, 0))));
    }
}

#[test]
fn a_size_limit_works_wherever_it_is_given_or_is_refused() {
    let (server, request) =
        (Server::start(fixture("qwen2_5_vl"), &[]), about(&png(pattern(1120, 840, 0))));
    assert_eq!(image_tokens(&server, &request), 1200);
    let limited = |kwargs| with(&request, json!({"mm_processor_kwargs": kwargs}));
    assert_eq!(image_tokens(&server, &limited(json!({"max_pixels": 200704}))), 234);
    assert_eq!(image_tokens(&server, &limited(json!({"size": {"longest_edge": 200704}}))), 234);
    let mut on_the_part = request.clone();
    on_the_part["messages"][0]["content"][1]["max_pixels"] = json!(200704);
    assert_eq!(image_tokens(&server, &on_the_part), 234);
    let flags = ["--mm-processor-kwargs", r#"{"max_pixels": 200704}"#];
    let strict = Server::start(fixture("qwen2_5_vl"), &flags);
    assert_eq!(image_tokens(&strict, &request), 234);

    let smol = Server::start(fixture("idefics3"), &[]);
    let refusals = [
        (&strict, json!({"max_pixels": 1 << 20}), "--mm-processor-kwargs"),
        (&server, json!({"min_pixels": u32::MAX, "max_pixels": u32::MAX}), "lower max_pixels"),
        (&server, json!({"max_pixels": 0}), "max_pixels"),
        (&smol, json!({"max_pixels": 200704}), "max_pixels does not apply"),
    ];
    for (server, kwargs, words) in refusals {
        let error = server.post(CHAT, &limited(kwargs)).error(400);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    assert_will_not_start(fixture("idefics3"), &flags, &["--mm-processor-kwargs", "max_pixels"]);
}

#[test]
fn too_many_pictures_are_refused_by_the_flags_name() {
    let server = Server::start(fixture("idefics3"), &["--limit-mm-per-prompt", r#"{"image": 1}"#]);
    let mut request = about(&png(pattern(9, 9, 0)));
    server.ask(&request);
    request["messages"][0]["content"][2] = request["messages"][0]["content"][1].clone();
    let error = server.post(CHAT, &request).error(400);
    assert!(error["message"].as_str().unwrap().contains("--limit-mm-per-prompt"), "{error}");
}

#[test]
fn a_video_of_six_frames_has_the_references_three_timestamps() {
    let cases = parity::cases("qwen3_vl");
    let Some(case) = cases.iter().find(|case| case["name"] == "video_six_frames") else { return };
    let server = Server::start(fixture("qwen3_vl"), &[]);
    let tokens = server.post("/tokenize", &case["request"]).ok()["tokens"].take();
    assert_eq!(tokens, case["expected"]["prompt_token_ids"]);
    let text = server.post("/detokenize", &json!({"tokens": tokens})).ok()["prompt"].take();
    assert_eq!(text.as_str().unwrap().matches(" seconds>").count(), 3);
}

#[test]
fn the_prefix_cache_tells_pictures_apart() {
    let (a, mut b) = (pattern(224, 224, 0), pattern(224, 224, 0));
    (0..28 * 28).for_each(|i| b.put_pixel(196 + i % 28, 196 + i / 28, Rgb([255, 0, 255])));
    let [a, b] = [a, b].map(|picture| about(&png(picture)));
    let start = || Server::start(fixture("qwen2_5_vl"), &["--block-size", "16"]);
    let fresh = [&a, &b].map(|request| bits(&start(), request));
    assert_ne!(fresh[0], fresh[1]);

    let server = start();
    let replies = [&a, &b, &a].map(|request| server.ask(request));
    assert!([0, 1, 2].map(|i| replies[i]["choices"] == fresh[i % 2]) == [true; 3]);
    let tokens = server.post("/tokenize", &a).ok()["tokens"].take();
    let tokens = tokens.as_array().unwrap();
    let image = tokens.windows(4).position(|run| run.iter().all(|token| *token == run[0])).unwrap();
    let cached =
        replies.map(|reply| reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone());
    assert_eq!(cached, [0, image / 16 * 16, (tokens.len() - 1) / 16 * 16].map(Value::from));

    let crowd: Vec<_> = (0..16).map(|i| [&a, &b][i % 2].clone()).collect();
    for server in [server, start()] {
        assert!(
            together(&server, &crowd).iter().enumerate().all(|(i, bits)| *bits == fresh[i % 2])
        );
    }
}

/// The feature cache of this context holds two such pictures, and twelve wait for it.
#[test]
fn more_pictures_than_the_feature_cache_holds_take_turns() {
    let server = Server::start(fixture("qwen2_5_vl"), &["--max-model-len", "512"]);
    let requests: Vec<_> = (0..12).map(|seed| about(&png(pattern(560, 560, seed)))).collect();
    let quiet = Server::start(fixture("qwen2_5_vl"), &[]);
    assert!(together(&server, &requests).iter().zip(&requests).all(|(b, r)| *b == bits(&quiet, r)));
}

fn with_scaled_tower(factor: f32) -> tempfile::TempDir {
    let folder = copy("qwen2_5_vl");
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        let weight = tensors.get_mut("visual.blocks.1.mlp.down_proj.weight").unwrap();
        assert_eq!(weight.dtype, safetensors::Dtype::BF16);
        weight.change(|values| values.iter_mut().for_each(|x| *x *= factor));
    });
    folder
}

#[test]
fn a_tower_past_the_range_of_f16_is_right_or_names_its_overflow() {
    let (request, float16) = (about(&png(pattern(84, 84, 0))), ["--dtype", "float16"]);
    // Either update swamps the residual, and the next norm undoes its size.
    let logprob = |factor: f32| {
        let server = Server::start(with_scaled_tower(factor).path(), &float16);
        bits(&server, &request)[0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap()
    };
    assert!((logprob(4096.0) - logprob(16_777_216.0)).abs() < 0.01);

    let server = Server::start(with_scaled_tower(1e30).path(), &float16);
    let error = server.post(CHAT, &request).error(500);
    let message = error["message"].as_str().unwrap();
    assert!(message.contains("visual.") && message.contains("not finite"), "{error}");
    server.ask(&crate::probe(5, 0, 2));
}

#[test]
fn a_template_without_a_place_for_pictures_is_a_refusal() {
    let blind = json!({"chat_template": "{{ messages[0].role }}"});
    let server = Server::start(variant("qwen2_5_vl", "chat_template.json", blind).path(), &[]);
    let error = server.post(CHAT, &about(&png(pattern(9, 9, 0)))).error(400);
    assert!(error["message"].as_str().unwrap().contains("chat template"), "{error}");
}

#[test]
fn a_picture_is_seen_in_a_turn_that_the_template_shows_only_the_text_of() {
    let template = "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}\
        {% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}\
        {% elif m.role == 'user' %}<|image_pad|>{% endif %}{% endfor %}{% endif %}{% endfor %}";
    let folder = variant("qwen2_5_vl", "chat_template.json", json!({"chat_template": template}));
    let mut request = about(&png(pattern(56, 84, 0)));
    request["messages"][0]["role"] = json!("system");
    assert_eq!(image_tokens(&Server::start(folder.path(), &[]), &request), 6);
}

#[test]
fn a_limit_on_a_part_is_never_ignored() {
    let (server, request) =
        (Server::start(fixture("qwen2_5_vl"), &[]), about(&png(pattern(280, 280, 0))));
    let limited = |key: &str, value: Value| {
        let mut request = request.clone();
        request["messages"][0]["content"][1][key] = value;
        request
    };
    assert_eq!(image_tokens(&server, &limited("size", json!({"longest_edge": 140 * 140}))), 25);
    for key in ["resized_height", "total_pixels"] {
        let error = server.post(CHAT, &limited(key, json!(56))).error(400);
        assert!(error["message"].as_str().unwrap().contains(key), "{error}");
    }
}

#[test]
fn keys_that_have_their_default_values_may_be_left_out() {
    let (sparse, request) = (copy("qwen2_5_vl"), about(&png(pattern(170, 140, 0))));
    crate::edit_json(sparse.path().join("config.json"), |config| {
        for key in ["patch_size", "spatial_merge_size", "temporal_patch_size", "window_size"] {
            config["vision_config"].as_object_mut().unwrap().remove(key).unwrap();
        }
    });
    let full = Server::start(fixture("qwen2_5_vl"), &[]);
    assert_eq!(bits(&Server::start(sparse.path(), &[]), &request), bits(&full, &request));
}

/// SmolVLM's larger sizes have tiles of 384 pixels and patches of 14.
#[test]
fn pixels_beyond_a_tiles_last_whole_patch_are_not_seen() {
    let one_tile = |side: u32| {
        let edge = json!({"longest_edge": side});
        let folder = variant(
            "idefics3",
            "preprocessor_config.json",
            json!({"size": edge, "max_image_size": edge}),
        );
        crate::edit_json(folder.path().join("config.json"), |config| {
            config["vision_config"]["image_size"] = json!(side)
        });
        bits(&Server::start(folder.path(), &[]), &about(&png(pattern(side, side, 0))))
    };
    assert_eq!(one_tile(34), one_tile(32));
}

#[test]
fn the_family_decides_whether_mrope_is_interleaved() {
    let (folder, request) = (copy("qwen3_vl"), about(&png(pattern(170, 140, 0))));
    crate::edit_json(folder.path().join("config.json"), |config| {
        let rope = config["text_config"]["rope_parameters"].as_object_mut().unwrap();
        rope.remove("mrope_interleaved").unwrap();
    });
    let full = Server::start(fixture("qwen3_vl"), &[]);
    assert_eq!(bits(&Server::start(folder.path(), &[]), &request), bits(&full, &request));
}

#[test]
fn a_processor_may_ask_for_its_frames_to_be_capped() {
    let capped = json!({"cap_pixels_per_frame": true});
    let folder = variant("qwen2_5_vl", "preprocessor_config.json", capped);
    let server = Server::start(folder.path(), &[]);
    // The cap is for video, and leaves this picture its size.
    assert_eq!(image_tokens(&server, &about(&png(pattern(1120, 840, 0)))), 1200);
}

/// The ids of the server's child processes that are called `name`.
fn children(server: &Server, name: &str) -> Vec<u32> {
    let ids = std::fs::read_dir("/proc").unwrap().flatten();
    let ids = ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_one = |id: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
        let lines = [format!("Name:\t{name}"), format!("PPid:\t{}", server.pid())];
        lines.iter().all(|wanted| status.lines().any(|line| line == wanted))
    };
    ids.filter(is_one).collect()
}

#[test]
fn one_process_decodes_picture_after_picture_and_is_replaced_if_it_dies() {
    let (server, request) =
        (Server::start(fixture("qwen2_5_vl"), &[]), about(&png(pattern(56, 56, 0))));
    let (answer, decoders) = (bits(&server, &request), children(&server, "jumar-decoder"));
    assert_eq!(bits(&server, &request), answer);
    assert_eq!((decoders.len(), &decoders), (1, &children(&server, "jumar-decoder")));

    let kill = format!("kill -KILL {}", decoders[0]);
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    eventually("the decoder to die", || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", decoders[0])).unwrap();
        status.contains("State:\tZ").then_some(())
    });
    assert_eq!(bits(&server, &request), answer);
}

/// A request about `copies` of a black MP4.
fn about_clips(size: &str, seconds: usize, copies: usize) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "ffmpeg -v error -f lavfi -i color=s={size}:r=30:d=1 -c:v mpeg4 second.mp4 && \
         ffmpeg -v error -stream_loop {} -i second.mp4 -c copy whole.mp4",
        seconds - 1
    );
    let made = Command::new("sh").args(["-c", &script]).current_dir(&folder).status();
    assert!(made.unwrap().success());
    let file = BASE64_STANDARD.encode(std::fs::read(folder.path().join("whole.mp4")).unwrap());
    let part = json!({"type": "video_url", "video_url": format!("data:video/mp4;base64,{file}")});
    json!({
        "messages": [{"role": "user", "content": vec![part; copies]}],
        "mm_processor_kwargs": {"num_frames": 2, "max_pixels": 20_000},
        "max_tokens": 1,
    })
}

#[test]
fn the_videos_of_a_client_that_left_are_not_decoded() {
    if !crate::has_ffmpeg() {
        return;
    }
    let server = Server::start(fixture("qwen2_5_vl"), &[]);
    let (many, short) = (about_clips("1280x720", 30, 16), about_clips("64x64", 1, 1));
    let client = server.send(&many);
    eventually("ffmpeg to start", || children(&server, "ffmpeg").pop());
    drop(client);
    // Clips take turns, so by this answer any that were left would be under way again.
    server.ask(&short);
    for _ in 0..20 {
        assert_eq!([children(&server, "ffprobe"), children(&server, "ffmpeg")], [[0; 0]; 2]);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
