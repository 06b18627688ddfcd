//! Holds back a call that is written in the thinking.
//!
//! It is only a draft if more thinking follows it, or the thinking is closed. But a model may also
//! forget to close its thinking, and end its reply with the call.

use super::finder::Finder;
use super::{CallDelta, CallOptions, Found};

pub struct CallInThinking {
    options: CallOptions,
    finder: Finder,
    /// The thinking that is held back, and the calls that have been found in it.
    held: String,
    found: Found,
}

impl CallInThinking {
    pub fn new(options: CallOptions) -> Self {
        let finder = Finder::new(CallOptions { parallel: true, ..options.clone() });
        Self { options, finder, held: String::new(), found: Found::default() }
    }

    pub fn push(&mut self, c: char, released: &mut String) {
        self.held.push(c);
        self.finder.push(c, &mut self.found);
        if !self.found.text.is_empty() {
            released.extend(self.held.drain(..self.held.len() - self.finder.held_len()));
            self.found.text.clear();
            self.found.calls.clear();
        }
    }

    /// Gives up what is held, as thinking.
    pub fn release(&mut self) -> String {
        std::mem::replace(self, Self::new(self.options.clone())).held
    }

    /// What is held, if it is whole calls of tools on offer, and valid where that is promised.
    pub fn take_calls(&mut self) -> Option<Vec<CallDelta>> {
        self.finder.finish(false, &mut self.found);
        let Found { text, calls } = std::mem::take(&mut self.found);
        self.options.admit_all(&calls).filter(|calls| text.is_empty() && !calls.is_empty())
    }
}
