//! What the answers to one request share.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc::UnboundedSender;

use super::masks::MaskCost;
use crate::intake::Terms;
use crate::replicas::Ticket;
use crate::{Event, Fault, Lease};

/// A request in the engine. Its channel is unbounded, so that a slow reader holds up nobody; the
/// memory for all that it could hold was reserved beforehand.
pub struct Job {
    pub terms: Terms,
    pub mask_cost: MaskCost,
    events: UnboundedSender<Result<Event, Fault>>,
    has_failed: AtomicBool,
    _ticket: Ticket,
    /// The memory of its answers' grammars.
    _matchers: Option<Lease>,
}

impl Job {
    pub fn new(
        terms: Terms,
        events: UnboundedSender<Result<Event, Fault>>,
        ticket: Ticket,
        matchers: Option<Lease>,
    ) -> Self {
        let (mask_cost, has_failed) = Default::default();
        Self { terms, mask_cost, events, has_failed, _ticket: ticket, _matchers: matchers }
    }

    /// Whether it has failed, or its client has left.
    pub fn is_abandoned(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed) || self.events.is_closed()
    }

    pub fn send(&self, event: Event) {
        // If the client has left, the next step notices.
        let _ = self.events.send(Ok(event));
    }

    /// Ends all its answers.
    pub fn fail(&self, fault: Fault) {
        self.has_failed.store(true, Ordering::Relaxed);
        let _ = self.events.send(Err(fault));
    }

    /// Ends all its answers, and blames the field that gave the grammar.
    pub fn fail_grammar(&self, error: &jumar_grammar::Error) {
        let field = self.terms.grammar_field.clone().unwrap_or_default();
        self.fail(Fault::Grammar { field, problem: error.to_string() });
    }
}
