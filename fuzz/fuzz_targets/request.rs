//! The body of a chat or a completion, up to the request that the engine is given.

#![no_main]

use jumar_engine::Prompt;
use jumar_text::Part;
use serde_json::Value;

/// A refusal may quote the body, but only in part.
const LONGEST_REFUSAL: usize = 2048;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    for parsed in jumar_server::parse_both_ways(body) {
        match parsed {
            Ok(request) => check_prompts(&request.prompts, body),
            Err((status, message)) => {
                assert_eq!(status, 400, "{message}");
                assert!(message.len() <= LONGEST_REFUSAL, "{message}");
            }
        }
    }
});

/// Holds the prompts to what a plain JSON parser finds in the body.
fn check_prompts(prompts: &[Prompt], body: &[u8]) {
    let text = str::from_utf8(body).unwrap().trim_start_matches('\u{feff}');
    let tree: Value = serde_json::from_str(text).unwrap();
    assert!(!prompts.is_empty());
    for (index, prompt) in prompts.iter().enumerate() {
        let sent = [&tree["prompt"], &tree["prompt"][index]];
        match prompt {
            Prompt::Text { text, .. } => assert!(sent.contains(&&text.as_str().into())),
            Prompt::Tokens(ids) => assert!(sent.contains(&&ids.as_slice().into())),
            Prompt::Chat { chat, attachments } => {
                assert_eq!(chat.messages.len(), tree["messages"].as_array().unwrap().len());
                // The engine pairs places with attachments by their order alone.
                let parts = chat.messages.iter().flat_map(|message| &message.content);
                let places = parts.filter(|part| !matches!(part, Part::Text(_)));
                assert_eq!(places.count(), attachments.len());
            }
        }
    }
}
