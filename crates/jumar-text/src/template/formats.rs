//! Tells the format of a model's calls from what its template writes.

use serde_json::{Value, json};

use super::trials::WORD;
use crate::CallFormat;

const VALUE: &str = "beaded";

/// The arguments of the call that [`written_format`] looks at.
pub fn trial_arguments() -> Value {
    json!({"k": VALUE})
}

/// The format of the trial call that `prompt` ends with. A model writes calls as its template does.
pub fn written_format(prompt: &str) -> Option<CallFormat> {
    let up_to_value = |format: CallFormat| {
        let call = format.syntax().write([(WORD, &trial_arguments())]);
        // Kimi's templates differ in the number that they give a call.
        let end = if format == CallFormat::KimiK2 { call.find(':') } else { call.find(VALUE) };
        call[..end.unwrap_or(call.len())].to_owned()
    };
    // White space counts at first, since nothing else tells GLM's two formats apart.
    let all = || CallFormat::ALL.into_iter().filter(|format| format.syntax().tags().is_some());
    let dense_prompt = dense(prompt);
    let exact = all().find(|&format| prompt.contains(&up_to_value(format)));
    let loose = || all().find(|&format| dense_prompt.contains(&dense(&up_to_value(format))));
    exact.or_else(loose).or_else(|| object_format(&dense_prompt))
}

/// The format of a call that is one object, which may have further members or stand in a list.
fn object_format(dense_prompt: &str) -> Option<CallFormat> {
    let (before, after) = dense_prompt.split_once(WORD)?;
    let marked = before.rfind(CallFormat::Hermes.syntax().open);
    let is_llama = before.ends_with(r#"{"name":""#) && after.starts_with(r#"","parameters":"#);
    // An earlier marker, which has been closed, belongs to the template's instructions.
    let call = marked.map(|start| &before[start..]).filter(|call| !call.contains("</"));
    call.and_then(described_format).or(is_llama.then_some(CallFormat::Llama3))
}

/// The format of the calls that `prompt` gives as examples.
pub fn described_format(prompt: &str) -> Option<CallFormat> {
    let prompt = dense(prompt);
    let has_opening = |format: &CallFormat| {
        let syntax = format.syntax();
        let tags = syntax.tags().filter(|tags| !tags.before_name.is_empty());
        tags.is_some_and(|tags| prompt.contains(&dense(&[syntax.open, tags.before_name].concat())))
    };
    let is_hermes = ["<tool_call>{", "<tool_call>[{"].iter().any(|it| prompt.contains(it));
    CallFormat::ALL.into_iter().find(has_opening).or(is_hermes.then_some(CallFormat::Hermes))
}

fn dense(text: &str) -> String {
    text.split_whitespace().collect()
}
