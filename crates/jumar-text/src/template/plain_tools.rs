//! Tools, calls and results as plain text, for a template that has no place for them.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Value, json};

use super::capabilities::Capabilities;
use super::messages::{CALLS, add_text, append, is_system, join_where, take_calls};
use crate::{CallFormat, Chat, Message, Part, Role, Syntax};

/// Follows the results of calls. Without it, SmolLM2-1.7B makes the same call for ever, and so it
/// does after "Use this to answer my question." With this it answers, or goes on to another tool.
const AFTER_RESULTS: &str = "Do not repeat that call. Tell me the answer in plain words, or call \
                             another tool if you need more.";
/// Follows the results of calls that had all been made before. It is not used from the start,
/// because it also keeps that model from a second tool that it needs.
const AFTER_A_REPEAT: &str = "Now answer my question in plain words, using this result.";

/// Writes calls as plain text, and their results too if the template has no place for them.
pub fn spell_out(messages: &mut Vec<Message>, capabilities: &Capabilities) {
    if !(capabilities.shows_tools && capabilities.shows_results) {
        retell_results(messages);
    }
    for message in messages {
        let calls = take_calls(message);
        if !calls.is_empty() {
            let functions = calls.iter().map(|call| &call["function"]);
            let calls = functions.map(|it| (it["name"].as_str().unwrap_or(""), &it["arguments"]));
            add_text(message, "\n", &syntax(capabilities).write(calls));
        }
    }
}

/// Describes the chat's tools in its system message.
pub fn offer_tools(chat: &mut Chat, capabilities: &Capabilities) {
    let tools: String = chat.tools.drain(..).map(|tool| format!("{tool}\n")).collect();
    let example = syntax(capabilities).write([("NAME", &json!({"PARAMETER": "VALUE"}))]);
    let offer = format!(
        "You can call these tools:\n<tools>\n{tools}</tools>\n\nWrite each call in this form:\n\
         {example}"
    );
    match chat.messages.first_mut().filter(|first| is_system(first, capabilities)) {
        Some(system) => add_text(system, "\n\n", &offer),
        None => chat.messages.insert(0, Message::text(Role::System, offer)),
    }
}

/// Makes each run of results one turn, in which the user says which tool returned what.
fn retell_results(messages: &mut Vec<Message>) {
    let (mut unanswered, mut made, mut is_looping) = (Unanswered::default(), HashSet::new(), false);
    let mut rest = messages.iter_mut().peekable();
    while let Some(message) = rest.next() {
        if let Some(calls) = message.extra.get(CALLS).and_then(Value::as_array) {
            unanswered = Unanswered::new(calls);
            let before = made.len();
            made.extend(calls.iter().map(|call| call["function"].to_string()));
            is_looping = made.len() == before;
        }
        if message.role == Role::User {
            made = HashSet::new();
        } else if message.role == Role::Tool {
            let preface = match unanswered.tool_of(message) {
                Some(name) => format!("The tool {name} returned: "),
                None => "The tool returned: ".into(),
            };
            let result = std::mem::replace(&mut message.content, vec![Part::Text(preface)]);
            append(message, "", result);
            if rest.peek().is_none_or(|next| next.role != Role::Tool) {
                add_text(message, "\n\n", if is_looping { AFTER_A_REPEAT } else { AFTER_RESULTS });
            }
        }
    }
    join_where(messages, |a, b| a.role == Role::Tool && b.role == Role::Tool);
    let results = messages.iter_mut().filter(|message| message.role == Role::Tool);
    results.for_each(|result| result.role = Role::User);
}

/// The tools that the last turn of calls named, for results that have not been seen yet.
#[derive(Default)]
struct Unanswered {
    by_id: HashMap<String, String>,
    in_order: VecDeque<String>,
}

impl Unanswered {
    fn new(calls: &[Value]) -> Self {
        let name = |call: &Value| Some(call["function"]["name"].as_str()?.to_owned());
        let with_id = |call: &Value| Some((call["id"].as_str()?.to_owned(), name(call)?));
        Self {
            by_id: calls.iter().filter_map(with_id).collect(),
            in_order: calls.iter().filter_map(name).collect(),
        }
    }

    /// A result belongs to the call with its id, else to the tool that it names, else to the call
    /// in its place.
    fn tool_of(&mut self, result: &Message) -> Option<String> {
        let field = |name| result.extra.get(name).and_then(Value::as_str);
        let by_place = self.in_order.pop_front();
        let by_id = field("tool_call_id").and_then(|id| self.by_id.remove(id));
        by_id.or(field("name").map(str::to_owned)).or(by_place)
    }
}

fn syntax(capabilities: &Capabilities) -> &'static Syntax {
    capabilities.calls.unwrap_or(CallFormat::Hermes).syntax()
}
