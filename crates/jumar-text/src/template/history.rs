//! Fits the history that an agent sends to what a template can take.
//!
//! A chat that the template shows in full is left as it is, so its prompt is transformers'.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Value, json};

use super::capabilities::{CallHistory, Capabilities};
use super::messages::{CALLS, has_calls, is_system, join_where, take_calls};
use super::plain_tools::{offer_tools, spell_out};
use crate::{Chat, Message, Role, Tags};

pub fn fit<'a>(chat: &'a Chat, capabilities: &Capabilities) -> Cow<'a, Chat> {
    let mut chat = Cow::Borrowed(chat);
    let uses_tools = |message: &Message| message.role == Role::Tool || has_calls(message);
    if !chat.tools.is_empty() || chat.messages.iter().any(uses_tools) {
        fit_tools(chat.to_mut(), capabilities);
    }
    let is_hidden = |(place, message): (usize, &Message)| {
        let shown =
            if place == 0 { capabilities.shows_system } else { capabilities.shows_late_system };
        is_system(message, capabilities) && !shown
    };
    if chat.messages.iter().enumerate().any(is_hidden) {
        fit_system_turns(&mut chat.to_mut().messages, capabilities);
    }
    let repeats = |pair: &[Message]| can_join(&pair[0], &pair[1]);
    if capabilities.alternates && chat.messages.windows(2).any(repeats) {
        join_where(&mut chat.to_mut().messages, can_join);
    }
    chat
}

fn fit_tools(chat: &mut Chat, capabilities: &Capabilities) {
    // If we describe the tools, earlier calls must look like the ones that we ask for.
    let is_as_asked = |history: &CallHistory| history.matches_format && capabilities.shows_results;
    let describes_tools = !capabilities.shows_tools && !chat.tools.is_empty();
    let history = capabilities.history.filter(|it| !describes_tools || is_as_asked(it));
    let tags = capabilities.calls.and_then(|format| format.syntax().tags());
    if tags.is_some_and(|tags| tags.is_numbered) {
        number_calls(&mut chat.messages);
    }
    let lists = chat.messages.iter_mut().filter_map(|it| it.extra.get_mut(CALLS)?.as_array_mut());
    for function in lists.flatten().filter_map(|call| call.get_mut("function")?.as_object_mut()) {
        fit_arguments(function.entry("arguments").or_insert(Value::Null), history);
    }
    match history {
        Some(history) if history.parallel => {}
        Some(_) => one_call_a_turn(&mut chat.messages),
        None => spell_out(&mut chat.messages, capabilities),
    }
    if describes_tools {
        offer_tools(chat, capabilities);
    }
}

/// Kimi's template shows a call's id and not its tool, so each id must name the tool as the model
/// did when it wrote the call. Clients send back the ids that their server made up.
fn number_calls(messages: &mut [Message]) {
    let (mut renamed, mut count) = (HashMap::<String, Value>::new(), 0);
    for message in messages {
        let calls = message.extra.get_mut(CALLS).and_then(Value::as_array_mut);
        for call in calls.into_iter().flatten() {
            let Some(name) = call["function"]["name"].as_str() else { continue };
            let prefix = Tags::id_prefix(name);
            if !call["id"].as_str().is_some_and(|id| id.starts_with(&prefix)) {
                let id = Value::from(format!("{prefix}{count}"));
                renamed.insert(std::mem::replace(&mut call["id"], id.clone()).to_string(), id);
            }
            count += 1;
        }
        if let Some(id) = message.extra.get_mut("tool_call_id")
            && let Some(new) = renamed.get(&id.to_string())
        {
            id.clone_from(new);
        }
    }
}

/// Clients send arguments as text, and most templates want an object. Text that is no object, as of
/// a call that was cut short, stays if the template takes text.
fn fit_arguments(arguments: &mut Value, history: Option<CallHistory>) {
    let (takes_object, takes_text) =
        history.map_or((true, true), |it| (it.takes_object, it.takes_text));
    if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
        *arguments = json!({});
    }
    match arguments.as_str() {
        None if !takes_object => *arguments = arguments.to_string().into(),
        Some(text) if takes_object => match serde_json::from_str(text) {
            Ok(object @ Value::Object(_)) => *arguments = object,
            _ if !takes_text => *arguments = json!({"arguments": text}),
            _ => {}
        },
        _ => {}
    }
}

/// Retells a turn of several calls as a turn for each, followed by its result.
fn one_call_a_turn(messages: &mut Vec<Message>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = take_calls(&mut message);
        if calls.is_empty() {
            messages.push(message);
            continue;
        }
        let mut results: Vec<_> =
            std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)).collect();
        let places: HashMap<_, _> =
            calls.iter().map(|call| call["id"].to_string()).zip(0..).collect();
        let place = |result: &Message| {
            result.extra.get("tool_call_id").and_then(|id| places.get(&id.to_string()).copied())
        };
        results.sort_by_cached_key(|result| place(result).unwrap_or(usize::MAX));
        let mut results = results.into_iter();
        for call in calls {
            let mut turn = std::mem::replace(&mut message, Message::text(Role::Assistant, ""));
            turn.extra.insert(CALLS.into(), json!([call]));
            messages.push(turn);
            messages.extend(results.next());
        }
        messages.extend(results);
    }
}

/// The system messages that open the chat become one. Any that cannot be shown becomes the user's.
fn fit_system_turns(messages: &mut Vec<Message>, capabilities: &Capabilities) {
    let opening = messages.iter().take_while(|message| is_system(message, capabilities)).count();
    let later = messages.split_off(opening);
    join_where(messages, |_, _| true);
    let kept = if capabilities.shows_system { messages.len() } else { 0 };
    messages.extend(later);
    let hidden = messages[kept..].iter_mut().filter(|message| is_system(message, capabilities));
    hidden.for_each(|message| message.role = Role::User);
}

fn can_join(a: &Message, b: &Message) -> bool {
    a.role == b.role && a.role != Role::Tool && !has_calls(a) && !has_calls(b)
}
