//! Small edits to a chat's messages.

use serde_json::Value;

use super::capabilities::Capabilities;
use crate::{Message, Part, Role};

pub const CALLS: &str = "tool_calls";

pub fn join_where(
    messages: &mut Vec<Message>,
    belong_together: impl Fn(&Message, &Message) -> bool,
) {
    messages.dedup_by(|later, earlier| {
        let joined = belong_together(earlier, later);
        if joined {
            append(earlier, "\n\n", std::mem::take(&mut later.content));
        }
        joined
    });
}

pub fn is_system(message: &Message, capabilities: &Capabilities) -> bool {
    message.role == Role::System
        || (message.role == Role::Developer && !capabilities.knows_developer)
}

pub fn has_calls(message: &Message) -> bool {
    message.extra.get(CALLS).is_some_and(Value::is_array)
}

pub fn take_calls(message: &mut Message) -> Vec<Value> {
    match message.extra.shift_remove(CALLS) {
        Some(Value::Array(calls)) => calls,
        _ => Vec::new(),
    }
}

pub fn add_text(message: &mut Message, gap: &str, text: &str) {
    append(message, gap, vec![Part::Text(text.into())]);
}

/// Adds `parts`, after `gap` if the message has anything yet. Text on both sides of the seam
/// becomes one part, so that nothing else is put between.
pub fn append(message: &mut Message, gap: &str, parts: Vec<Part>) {
    let is_empty = |part: &Part| matches!(part, Part::Text(text) if text.is_empty());
    while message.content.pop_if(|part| is_empty(part)).is_some() {}
    let gap = (!message.content.is_empty()).then(|| Part::Text(gap.into()));
    let mut parts = parts.into_iter();
    for part in gap.into_iter().chain(parts.next()) {
        match (message.content.last_mut(), part) {
            (Some(Part::Text(text)), Part::Text(more)) => *text += &more,
            (_, part) => message.content.push(part),
        }
    }
    message.content.extend(parts);
}
