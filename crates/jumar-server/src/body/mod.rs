//! From the bytes on a connection to a parsed request, within the memory plan.

mod upload;

use axum::body::Body;
use jumar_engine::{Engine, Lease};
use tokio::sync::Semaphore;

use self::upload::Upload;
use crate::error::ApiError;
use crate::json::{self, Json};
use crate::respond::offload;

const KIB: usize = 1 << 10;

/// A body up to this size arrives without asking for room and is parsed on the reactor.
const SMALL_BYTES: usize = 32 * KIB;

/// [`Engine::lease_body`] reserves three bytes for each byte asked: one for the raw body and two
/// for what it becomes. Here the two parts are reserved at different times.
const LEASE_FACTOR: usize = 3;

pub struct Intake {
    engine: Engine,
    /// The largest body that the plan has room for, and the largest that is accepted.
    planned_bytes: usize,
    max_bytes: usize,
    /// A permit for each KiB, the engine's own grain, of the large bodies that are still raw. With
    /// only one full body's worth, slow senders cannot take the memory that other requests need.
    /// It also rules out deadlock: the other two thirds are enough to parse any body.
    arriving: Semaphore,
}

impl Intake {
    pub fn new(engine: Engine, limit: Option<u64>) -> Self {
        let planned_bytes = engine.max_body_bytes() as usize;
        let max_bytes = limit.map_or(planned_bytes, |limit| planned_bytes.min(limit as usize));
        let arriving = Semaphore::new(planned_bytes.div_ceil(KIB));
        Self { engine, planned_bytes, max_bytes, arriving }
    }

    /// Receives `body` and gives it to `parse`. The lease covers the result.
    pub async fn read<T: Send + 'static>(
        &self,
        body: Body,
        parse: impl FnOnce(&Json) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Lease), ApiError> {
        let mut upload = Upload::new(body, self.max_bytes)?;
        let mut raw_lease = None;
        let mut _permits = None;
        if !upload.read_beyond(SMALL_BYTES).await? {
            let size = upload.greatest_size();
            let permits = self.arriving.acquire_many(size.div_ceil(KIB) as u32).await;
            _permits = Some(permits.map_err(ApiError::internal)?);
            raw_lease = Some(self.engine.lease_body(leased(size)).await);
            upload.read_rest().await?;
        }

        let mut bytes = upload.into_bytes();
        let most = json::parsed_bytes(bytes.len(), json::most_values(bytes.len()));
        let mut lease = self.engine.lease_body(leased(most.min(2 * self.planned_bytes))).await;
        // The leases go with the work, which runs on even if the client leaves.
        offload(bytes.len() > SMALL_BYTES, move || {
            let _raw_lease = raw_lease;
            let length = bytes.len();
            let json = Json::new(&mut bytes)?;
            let parsed = parse(&json)?;
            lease.shrink(leased(json::parsed_bytes(length, json.values_read())));
            Ok((parsed, lease))
        })
        .await
    }
}

/// What to ask of the engine in order to reserve `bytes`. Rounded up, the two parts of the largest
/// body would come to more than there is.
fn leased(bytes: usize) -> u64 {
    (bytes / LEASE_FACTOR) as u64
}
