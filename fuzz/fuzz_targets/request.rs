//! The body of a chat or a completion, up to the request that the engine is given.

#![no_main]

use jumar_frontend::Prompt;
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
    let text = str::from_utf8(body).unwrap_or_default();
    // The server also reads half a surrogate pair, which a plain parser refuses.
    let Ok(tree) = serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')) else {
        return;
    };
    assert!(!prompts.is_empty());
    for (index, prompt) in prompts.iter().enumerate() {
        let sent = [&tree["prompt"], &tree["prompt"][index]];
        match prompt {
            Prompt::Text { text, .. } => assert!(sent.contains(&&text.as_str().into())),
            Prompt::Tokens(ids) => {
                // An id may also be spelled loosely, as in 5.0 or "5".
                let is = |(id, &read): (&Value, &u32)| {
                    id.as_u64().is_none_or(|id| id == u64::from(read))
                };
                let lists = sent.iter().filter_map(|it| it.as_array());
                assert!(
                    lists.filter(|it| it.len() == ids.len()).any(|it| it.iter().zip(ids).all(is))
                );
            }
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
