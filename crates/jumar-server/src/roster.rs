//! The generations in progress, so that they can be waited for or interrupted from outside.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{SetOnce, watch};

use crate::error::{ApiError, Cause, shorten};
use crate::record::Record;

#[derive(Clone, Default)]
pub struct Roster(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// By the id of their record.
    jobs: HashMap<String, Arc<Entry>>,
    closed: bool,
}

struct Entry {
    record: Arc<Record>,
    interruption: SetOnce<ApiError>,
}

/// A job is on the roster until this is dropped.
pub struct Place {
    roster: Roster,
    entry: Arc<Entry>,
}

impl Roster {
    pub fn join(&self, record: &Arc<Record>) -> Result<Place, ApiError> {
        let entry = Arc::new(Entry { record: record.clone(), interruption: SetOnce::new() });
        let joined = self.0.send_if_modified(|state| {
            !state.closed && state.jobs.insert(record.id.clone(), entry.clone()).is_none()
        });
        joined.then(|| Place { roster: self.clone(), entry }).ok_or_else(stopping)
    }

    pub fn check_open(&self) -> Result<(), ApiError> {
        if self.0.borrow().closed { Err(stopping()) } else { Ok(()) }
    }

    /// Lets no more jobs join. False if it was closed already.
    pub fn close(&self) -> bool {
        self.0.send_if_modified(|state| !std::mem::replace(&mut state.closed, true))
    }

    pub fn count(&self) -> usize {
        self.0.borrow().jobs.len()
    }

    pub async fn emptied(&self) {
        // Waiting fails only when the sender is gone, and this is the sender.
        _ = self.0.subscribe().wait_for(|state| state.jobs.is_empty()).await;
    }

    /// Interrupts the job that goes by `id`. Clients choose ids, so two strangers can share one.
    pub fn cancel(&self, id: &str) -> Result<(), ApiError> {
        let state = self.0.borrow();
        let named: Vec<_> = state.jobs.values().filter(|entry| entry.record.goes_by(id)).collect();
        let id = shorten(id);
        match named[..] {
            [entry] => {
                let reason = ApiError::new(StatusCode::CONFLICT, "stopInfer ended the request");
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

    /// Interrupts every job, and returns their number.
    pub fn abort(&self) -> usize {
        let state = self.0.borrow();
        state.jobs.values().for_each(|entry| entry.interrupt(stopping()));
        state.jobs.len()
    }
}

impl Entry {
    /// An earlier reason stands.
    fn interrupt(&self, reason: ApiError) {
        _ = self.interruption.set(reason);
    }
}

impl Place {
    /// Waits until the job must end, and says why.
    pub async fn interruption(&self) -> ApiError {
        self.entry.interruption.wait().await.clone()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.roster.0.send_modify(|state| _ = state.jobs.remove(&self.entry.record.id));
    }
}

fn stopping() -> ApiError {
    ApiError::unread(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
}
