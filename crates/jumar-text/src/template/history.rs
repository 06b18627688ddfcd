//! Fits the history that an agent sends to what a template can take.
//!
//! A chat that the template shows in full is left as it is, so its prompt is transformers'.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Value, json};

use super::dialect::Dialect;
use crate::{CallFormat, Chat, Message, Part, Role};

const CALLS: &str = "tool_calls";

pub fn fit<'a>(chat: &'a Chat, dialect: &Dialect) -> Cow<'a, Chat> {
    let mut chat = Cow::Borrowed(chat);
    let uses_tools = |message: &Message| message.role == Role::Tool || has_calls(message);
    if !chat.tools.is_empty() || chat.messages.iter().any(uses_tools) {
        fit_tools(chat.to_mut(), dialect);
    }
    let is_hidden = |(place, message): (usize, &Message)| {
        let shown = if place == 0 { dialect.shows_system } else { dialect.shows_late_system };
        is_system(message, dialect) && !shown
    };
    if chat.messages.iter().enumerate().any(is_hidden) {
        fit_system_turns(&mut chat.to_mut().messages, dialect);
    }
    let repeats = |pair: &[Message]| can_join(&pair[0], &pair[1]);
    if dialect.alternates && chat.messages.windows(2).any(repeats) {
        join_where(&mut chat.to_mut().messages, can_join);
    }
    chat
}

fn fit_tools(chat: &mut Chat, dialect: &Dialect) {
    let history = dialect.history.filter(|_| dialect.offers_tools || chat.tools.is_empty());
    let as_text = history.is_some_and(|history| history.arguments_as_text);
    let lists = chat.messages.iter_mut().filter_map(|it| it.extra.get_mut(CALLS)?.as_array_mut());
    for function in lists.flatten().filter_map(|call| call.get_mut("function")?.as_object_mut()) {
        fit_arguments(function.entry("arguments").or_insert(Value::Null), as_text);
    }
    match history {
        Some(history) if history.parallel => {}
        Some(_) => one_call_a_turn(&mut chat.messages),
        None => spell_out(chat, dialect),
    }
}

/// Clients send arguments as text. Text that is no object, as of a call that was cut short, stays.
fn fit_arguments(arguments: &mut Value, as_text: bool) {
    if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
        *arguments = json!({});
    }
    match arguments.as_str() {
        None if as_text => *arguments = arguments.to_string().into(),
        Some(text) if !as_text => {
            if let Ok(object @ Value::Object(_)) = serde_json::from_str(text) {
                *arguments = object;
            }
        }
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

/// Writes tools, calls and results as plain text, for a template that has no place for them.
fn spell_out(chat: &mut Chat, dialect: &Dialect) {
    for message in &mut chat.messages {
        for call in take_calls(message) {
            let function = &call["function"];
            let text = write_call(dialect.calls, &function["name"], &function["arguments"]);
            add_text(message, "\n", text);
        }
        if message.role == Role::Tool {
            message.content.insert(0, Part::Text("<tool_response>\n".into()));
            message.content.push(Part::Text("\n</tool_response>".into()));
        }
    }
    join_where(&mut chat.messages, |a, b| a.role == Role::Tool && b.role == Role::Tool);
    let results = chat.messages.iter_mut().filter(|message| message.role == Role::Tool);
    results.for_each(|result| result.role = Role::User);

    if chat.tools.is_empty() || dialect.offers_tools {
        return;
    }
    let tools: String = chat.tools.drain(..).map(|tool| format!("{tool}\n")).collect();
    let example = write_call(dialect.calls, &json!("NAME"), &json!({"PARAMETER": "VALUE"}));
    let offer = format!(
        "You can call these tools:\n<tools>\n{tools}</tools>\n\nWrite each call in this form:\n\
         {example}"
    );
    match chat.messages.first_mut().filter(|first| is_system(first, dialect)) {
        Some(system) => add_text(system, "\n\n", offer),
        None => chat.messages.insert(0, Message::text(Role::System, offer)),
    }
}

fn write_call(format: CallFormat, name: &Value, arguments: &Value) -> String {
    let object = format!(r#"{{"name": {name}, "{}": {arguments}}}"#, format.arguments_key());
    let (opener, closer) = format.markers();
    if closer.is_empty() { object } else { format!("{opener}\n{object}\n{closer}") }
}

/// The system messages that open the chat become one. Any that cannot be shown becomes the user's.
fn fit_system_turns(messages: &mut Vec<Message>, dialect: &Dialect) {
    let opening = messages.iter().take_while(|message| is_system(message, dialect)).count();
    let later = messages.split_off(opening);
    join_where(messages, |_, _| true);
    let kept = if dialect.shows_system { messages.len() } else { 0 };
    messages.extend(later);
    let hidden = messages[kept..].iter_mut().filter(|message| is_system(message, dialect));
    hidden.for_each(|message| message.role = Role::User);
}

fn join_where(messages: &mut Vec<Message>, belong_together: impl Fn(&Message, &Message) -> bool) {
    messages.dedup_by(|later, earlier| {
        let joined = belong_together(earlier, later);
        if joined {
            add_text(earlier, "\n\n", String::new());
            earlier.content.append(&mut later.content);
        }
        joined
    });
}

fn can_join(a: &Message, b: &Message) -> bool {
    a.role == b.role && a.role != Role::Tool && !has_calls(a) && !has_calls(b)
}

fn is_system(message: &Message, dialect: &Dialect) -> bool {
    message.role == Role::System || (message.role == Role::Developer && !dialect.knows_developer)
}

fn has_calls(message: &Message) -> bool {
    message.extra.get(CALLS).is_some_and(Value::is_array)
}

fn take_calls(message: &mut Message) -> Vec<Value> {
    match message.extra.shift_remove(CALLS) {
        Some(Value::Array(calls)) => calls,
        _ => Vec::new(),
    }
}

/// Adds `text`, after `gap` if the message has anything yet.
fn add_text(message: &mut Message, gap: &str, text: String) {
    let is_empty = |part: &Part| matches!(part, Part::Text(text) if text.is_empty());
    let gap = if message.content.iter().rev().all(is_empty) { "" } else { gap };
    message.content.push(Part::Text(format!("{gap}{text}")));
}
