//! What the sequences of one request share while they are in the engine.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::fault::Fault;
use crate::request::{Client, GenerationParams};

pub struct ActiveRequest {
    pub params: GenerationParams,
    /// A moving average of the microseconds that its masks have taken to build.
    pub mask_micros: AtomicU64,
    client: Box<dyn Client>,
    has_failed: AtomicBool,
}

impl ActiveRequest {
    pub fn new(params: GenerationParams, client: Box<dyn Client>) -> Self {
        Self { params, mask_micros: AtomicU64::new(0), client, has_failed: AtomicBool::new(false) }
    }

    /// Whether it has failed, or its client has left.
    pub fn is_abandoned(&self) -> bool {
        self.has_failed.load(Relaxed) || self.client.is_gone()
    }

    /// Ends all its sequences.
    pub fn fail(&self, fault: Fault) {
        self.has_failed.store(true, Relaxed);
        self.client.fail(fault);
    }
}
