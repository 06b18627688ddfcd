//! The calls in progress, so that they can be waited for or interrupted from outside.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{SetOnce, watch};

use super::log::RequestLog;
use crate::error::{ApiError, Cause, shorten};
use crate::tenants::Tenant;

#[derive(Clone, Default)]
pub struct ActiveCalls(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// By the id that the server gave them.
    calls: HashMap<String, Arc<Entry>>,
    /// It will soon be `closed`.
    discouraged: bool,
    closed: bool,
}

struct Entry {
    log: Arc<RequestLog>,
    interruption: SetOnce<ApiError>,
}

/// A call counts as active until this is dropped.
pub struct Registration {
    active: ActiveCalls,
    entry: Arc<Entry>,
}

impl ActiveCalls {
    pub fn register(&self, log: &Arc<RequestLog>) -> Result<Registration, ApiError> {
        let entry = Arc::new(Entry { log: log.clone(), interruption: SetOnce::new() });
        let joined = self.0.send_if_modified(|state| {
            !state.closed && state.calls.insert(log.id.clone(), entry.clone()).is_none()
        });
        joined.then(|| Registration { active: self.clone(), entry }).ok_or_else(stopping)
    }

    /// Whether further calls are wanted.
    pub fn check_wanted(&self) -> Result<(), ApiError> {
        let State { discouraged, closed, .. } = *self.0.borrow();
        if discouraged || closed { Err(stopping()) } else { Ok(()) }
    }

    /// Further calls are no longer wanted, though they are still taken.
    pub fn discourage(&self) {
        self.0.send_modify(|state| state.discouraged = true);
    }

    /// Refuses all further calls. False if it was closed already.
    pub fn close(&self) -> bool {
        self.0.send_if_modified(|state| !std::mem::replace(&mut state.closed, true))
    }

    pub fn count(&self) -> usize {
        self.0.borrow().calls.len()
    }

    pub async fn emptied(&self) {
        // Waiting fails only when the sender is gone, and this is the sender.
        _ = self.0.subscribe().wait_for(|state| state.calls.is_empty()).await;
    }

    /// Interrupts the call of `tenant` that goes by `id`. Clients choose ids, so two can share one.
    pub fn cancel(&self, tenant: &Tenant, id: &str) -> Result<(), ApiError> {
        let state = self.0.borrow();
        let is_own = |log: &RequestLog| log.tenant().is_ok_and(|own| own.name == tenant.name);
        let named = state.calls.values().filter(|it| it.log.goes_by(id) && is_own(&it.log));
        let named: Vec<_> = named.collect();
        let id = shorten(id);
        match named[..] {
            [entry] => {
                let reason = ApiError::new(
                    StatusCode::CONFLICT,
                    "the request was cancelled through stopInfer",
                );
                entry.interrupt(reason.because(Cause::Cancelled));
                Ok(())
            }
            [] => {
                let message = format!("id: no request called {id:?} is in progress");
                Err(ApiError::new(StatusCode::NOT_FOUND, message))
            }
            _ => {
                let message = format!(
                    "id: several running requests have the id {id:?}, so none was stopped; give \
                     each request its own id, or name one by its RequestUUID"
                );
                Err(ApiError::new(StatusCode::CONFLICT, message))
            }
        }
    }

    /// Interrupts every call, and returns their number.
    pub fn abort(&self) -> usize {
        let state = self.0.borrow();
        state.calls.values().for_each(|entry| entry.interrupt(stopping()));
        state.calls.len()
    }
}

impl Entry {
    /// If the call has been interrupted already, the first reason is kept.
    fn interrupt(&self, reason: ApiError) {
        _ = self.interruption.set(reason);
    }
}

impl Registration {
    /// Waits until the call must end, and says why.
    pub async fn interruption(&self) -> ApiError {
        self.entry.interruption.wait().await.clone()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.active.0.send_modify(|state| _ = state.calls.remove(&self.entry.log.id));
    }
}

fn stopping() -> ApiError {
    ApiError::unread(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
}
