//! What a particular template can take, found by trying it.

use serde_json::{Value, json};

use super::formats::{self, described_format, written_format};
use super::reasoning::Controls;
use super::trials::{Render, Trials, WORD};
use crate::{CallFormat, END_THINK, Role, THINK};

pub struct Capabilities {
    /// It understands content only as a list of parts, even when all of it is text.
    pub needs_parts: bool,
    /// The roles in whose messages it goes through a list of parts itself.
    walks_parts_of: Vec<Role>,
    pub knows_developer: bool,
    /// It shows a system message that opens the chat.
    pub shows_system: bool,
    /// It shows one that comes later, too.
    pub shows_late_system: bool,
    /// It refuses two user turns in a row.
    pub alternates: bool,
    pub mentions_thinking: bool,
    pub reasoning: Controls,
    /// How the model writes calls. `None` if the template asks for a format that is not supported.
    pub calls: Option<CallFormat>,
    /// It shows the tools on offer.
    pub shows_tools: bool,
    /// It shows the results of calls.
    pub shows_results: bool,
    /// `None` if it does not show the calls of earlier turns.
    pub history: Option<CallHistory>,
    /// What it writes for a user's image, and for a video.
    pub media_sample: String,
    /// What it writes around the turns of every role.
    pub turn_sample: String,
}

#[derive(Clone, Copy)]
pub struct CallHistory {
    /// The forms in which it takes a call's arguments. At least one is true.
    pub takes_object: bool,
    pub takes_text: bool,
    /// It shows more than one call in a turn.
    pub parallel: bool,
    /// It writes them in the format that replies are read in.
    pub matches_format: bool,
}

impl Capabilities {
    /// `named` is the format of calls that the operator named, if any.
    pub fn probe(source: &str, render: Render, named: Option<CallFormat>) -> Self {
        let trials = Trials::new(render);
        // If even a user's words are not shown, the trials say nothing, and nothing is changed.
        let shows_user = trials.shows(&[("user", WORD)]);
        let fails = |turns: &[_]| shows_user && !trials.shows(turns);
        let shows_system = !fails(&[("system", WORD), ("user", "a")]);

        let question = trials.turn("user", "a");
        let offer = trials.showing(std::slice::from_ref(&question), Some(WORD));
        let with_calls =
            |calls: &[_]| trials.showing(&[question.clone(), trials.calling(calls)], Some("f"));
        let object = formats::trial_arguments();
        let text = Value::from(object.to_string());
        let (of_object, of_text) = (with_calls(&[(WORD, &object)]), with_calls(&[(WORD, &text)]));
        let arguments = if of_object.is_none() && of_text.is_some() { &text } else { &object };
        let written = of_object.as_ref().or(of_text.as_ref());
        let own = match written {
            Some(prompt) => written_format(prompt),
            None => offer.as_deref().and_then(described_format),
        };

        // Where the template shows no tools, we describe them, and so can choose the format.
        let calls = named.or(own).or(offer.is_none().then_some(CallFormat::Hermes));

        let call = trials.calling(&[("f", arguments)]);
        let to_result = [question.clone(), call.clone(), trials.result(WORD)];
        let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
        Self {
            needs_parts: trials.needs_parts,
            walks_parts_of: roles.into_iter().filter(|&it| walks(&trials, it, &call)).collect(),
            // Trying does not tell here: many templates print any role that they are given.
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            shows_system,
            shows_late_system: !fails(&[("user", "a"), ("assistant", "b"), ("system", WORD)]),
            alternates: fails(&[("user", "a"), ("user", WORD)]),
            mentions_thinking: source.contains(THINK) || source.contains(END_THINK),
            reasoning: Controls::probe(source, &trials),
            calls,
            shows_tools: offer.is_some(),
            shows_results: trials.showing(&to_result, Some("f")).is_some(),
            history: written.map(|_| CallHistory {
                takes_object: of_object.is_some(),
                takes_text: of_text.is_some(),
                parallel: with_calls(&[("f", arguments), (WORD, arguments)]).is_some(),
                matches_format: own == calls,
            }),
            media_sample: media_sample(&trials),
            turn_sample: turn_sample(&trials, shows_system, &call),
        }
    }

    pub fn walks_parts(&self, role: Role) -> bool {
        self.walks_parts_of.contains(if role == Role::Developer { &Role::System } else { &role })
    }
}

/// Whether a list of text parts is shown as text, wherever a message of `role` is shown at all.
fn walks(trials: &Trials, role: Role, call: &Value) -> bool {
    const SECOND_WORD: &str = "decaf";
    let (user, assistant) = (trials.turn("user", "a"), trials.turn("assistant", "b"));
    let mut with_calls = trials.turn("assistant", WORD);
    with_calls["tool_calls"] = call["tool_calls"].clone();
    // Each is a chat, and the place in it of the message to try.
    let chats = match role {
        Role::System | Role::Developer => vec![
            (vec![trials.turn("system", WORD), user.clone()], 0),
            (vec![user, assistant, trials.turn("system", WORD)], 2),
        ],
        Role::User => vec![(vec![trials.turn("user", WORD)], 0)],
        Role::Assistant => vec![
            (vec![user.clone(), trials.turn("assistant", WORD)], 1),
            (vec![user, with_calls], 1),
        ],
        Role::Tool => vec![(vec![user, call.clone(), trials.result(WORD)], 2)],
    };
    let parts = [WORD, SECOND_WORD].map(|text| json!({"type": "text", "text": text}));
    let outcome = |(chat, place): &(Vec<Value>, usize), tool| {
        let plain = trials.showing(chat, tool)?;
        let mut chat = chat.clone();
        chat[*place]["content"] = json!(parts);
        // A template that prints the list as it is also prints its keys.
        let keys = |prompt: &str| prompt.matches("text").count();
        let listed = trials.showing(&chat, tool);
        Some(listed.is_some_and(|it| it.contains(SECOND_WORD) && keys(&it) == keys(&plain)))
    };
    let outcomes = chats.iter().flat_map(|chat| [outcome(chat, None), outcome(chat, Some("f"))]);
    outcomes.flatten().reduce(|all, this| all && this) == Some(true)
}

fn media_sample(trials: &Trials) -> String {
    let prompt = |kind| {
        let content = json!([{"type": kind}, {"type": "text", "text": "a"}]);
        trials.prompt(&[json!({"role": "user", "content": content})], None)
    };
    ["image", "video"].into_iter().filter_map(prompt).collect()
}

/// The chats bring their own system message and offer no tools, if the template allows that, so
/// that the sample has none of its instructions to the model.
fn turn_sample(trials: &Trials, shows_system: bool, call: &Value) -> String {
    let system = shows_system.then(|| trials.turn("system", "a"));
    let [user, assistant, developer] =
        ["user", "assistant", "developer"].map(|role| trials.turn(role, "a"));
    let result = trials.result("a");
    let chats = [
        vec![&user, &assistant, &user],
        vec![&user, call, &result, &assistant],
        vec![&user, call, &result],
        vec![&developer, &user],
    ];
    let prompt = |chat: Vec<&Value>| {
        let messages: Vec<_> = system.iter().chain(chat).cloned().collect();
        let with =
            |tool| trials.prompt_with(&messages, tool, json!({"add_generation_prompt": true}));
        with(None).or_else(|| with(Some("f")))
    };
    chats.into_iter().filter_map(prompt).collect()
}
