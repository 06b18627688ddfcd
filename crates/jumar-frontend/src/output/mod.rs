//! Turns the engine's tokens into events, and narrows the tokens that a guided answer may choose.

mod guide;

use jumar_engine::{
    AllowedTokens, Client, End, Fault, NextMask, OutputProcessor, PromptOutput, TokenOutput,
};
use jumar_text::{Emitted, TextStream};
use tokio::sync::mpsc::UnboundedSender;

pub use self::guide::Guide;
use crate::event::{Event, EventKind, Finish};
use crate::input::RequestParams;

/// The channel is unbounded, so that a slow reader holds up nobody. The memory for all that it could
/// hold was leased beforehand. If the reader has left, a send fails and the next step notices.
type Sender = UnboundedSender<Result<Event, Fault>>;

/// A request's channel, as the engine holds it.
pub struct EventChannel<H> {
    sender: Sender,
    /// What the request holds for as long as the engine has work for it.
    _held: H,
}

/// Decodes one answer, sorts it into thinking, text and calls, and looks for its stop strings.
pub struct Detokenizer {
    choice: usize,
    text: TextStream,
    guide: Option<Box<Guide>>,
    /// Whether a stop token is shown in the text.
    include_stop: bool,
    sender: Sender,
}

impl<H> EventChannel<H> {
    pub fn new(sender: Sender, held: H) -> Self {
        Self { sender, _held: held }
    }
}

impl<H: Send + Sync> Client for EventChannel<H> {
    fn is_gone(&self) -> bool {
        self.sender.is_closed()
    }

    fn fail(&self, fault: Fault) {
        _ = self.sender.send(Err(fault));
    }
}

impl Detokenizer {
    pub fn new(
        choice: usize,
        text: TextStream,
        guide: Option<Guide>,
        params: &RequestParams,
        sender: Sender,
    ) -> Self {
        let include_stop = params.stream.include_stop;
        Self { choice, text, guide: guide.map(Box::new), include_stop, sender }
    }
}

impl OutputProcessor for Detokenizer {
    fn prompt(&mut self, output: PromptOutput) {
        let PromptOutput { started, cached_tokens, logprobs, is_last, step } = output;
        let kind = EventKind::Prompt { started, cached_tokens, logprobs };
        let finish = is_last.then_some(Finish::Length);
        _ = self.sender.send(Ok(Event { choice: self.choice, kind, finish, step }));
    }

    fn token(&mut self, output: TokenOutput) -> Result<bool, Fault> {
        let TokenOutput { id, logprobs, may_stop, end, step } = output;
        let is_stop_token = matches!(end, Some(End::StopToken | End::Eos));
        let ends_grammar = match &mut self.guide {
            Some(guide) if !is_stop_token => guide.follow(id, &mut self.text)?,
            _ => false,
        };
        let mut emitted = Emitted::default();
        if !is_stop_token || self.include_stop {
            emitted = self.text.push(id.0, may_stop);
        }
        let finish = match (emitted.stopped_by.take(), end) {
            (Some(stop), _) => Some(Finish::StopString(stop)),
            (_, Some(End::StopToken)) => Some(Finish::StopToken(id.0)),
            (_, Some(End::Eos)) => Some(Finish::Eos),
            _ if ends_grammar || self.text.is_complete() => Some(Finish::Eos),
            (_, Some(End::Length)) => Some(Finish::Length),
            (_, None) => None,
        };
        match finish {
            None => {}
            Some(Finish::Length) => self.text.cut_off(&mut emitted),
            Some(_) => self.text.finish(&mut emitted),
        }
        let (Emitted { text, reasoning, calls, .. }, goes_on) = (emitted, finish.is_none());
        let kind = EventKind::Token { id: id.0, text, reasoning, calls: calls.into(), logprobs };
        _ = self.sender.send(Ok(Event { choice: self.choice, kind, finish, step }));
        Ok(goes_on)
    }

    fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    fn next_mask(&mut self) -> NextMask {
        let mask = self.guide.as_mut().map(|guide| guide.next_mask(&self.text));
        self.guide.take_if(|guide| guide.is_done(&self.text));
        mask.unwrap_or(NextMask::Ready(AllowedTokens::Any))
    }
}
