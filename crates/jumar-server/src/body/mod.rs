//! From the bytes on a connection to a parsed request, within the memory plan.

mod upload;

use std::time::Duration;

use axum::body::Body;
use jumar_frontend::{EngineClient, Lease, MemoryPool, Refusal};
use tokio::time::timeout;

use self::upload::Upload;
use crate::error::ApiError;
use crate::json::{self, Json};
use crate::respond::offload;

/// A body up to this size is part of what its connection costs, and is parsed on the reactor.
const SMALL_BYTES: usize = 32 << 10;
/// A body that has waited this long for memory is turned away. Until it is parsed, its client
/// cannot be sent anything, and proxies hang up after 60 s of silence.
const LONGEST_WAIT: Duration = Duration::from_secs(45);

pub struct BodyReader {
    pool: MemoryPool,
    max_bytes: usize,
    max_values: usize,
}

impl BodyReader {
    /// `limit` is the operator's own, which the plan has made room for.
    pub fn new(engine: &EngineClient, limit: Option<u64>) -> Self {
        let budget = engine.budget();
        Self {
            pool: engine.body_pool().clone(),
            max_bytes: budget.body.min(limit.unwrap_or(u64::MAX)) as usize,
            max_values: budget.json_values as usize,
        }
    }

    /// Receives `body` and gives it to `parse`. The lease covers the result.
    pub async fn read<T: Send + 'static>(
        &self,
        body: Body,
        parse: impl FnOnce(&Json) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Lease), ApiError> {
        let mut upload = Upload::new(body, self.max_bytes)?;
        // A large body pays for its buffer as that grows, so a sender that pauses holds little more
        // than it has sent. Only when the pool's reserve runs out does it queue for all the rest.
        let (mut room, mut raw_leases) = (SMALL_BYTES, Vec::new());
        let mut lease = loop {
            if upload.read_beyond(room).await? {
                break self
                    .lease(self.parsing_bytes(upload.received(), upload.most_values()))
                    .await?;
            }
            let greatest = upload.greatest_size();
            let Some(more) = self.pool.try_lease(room.min(greatest - room) as u64) else {
                let rest = (greatest - room) as u64;
                let mut lease =
                    self.lease(rest + self.parsing_bytes(greatest, greatest / 2)).await?;
                raw_leases.push(lease.split(rest));
                upload.read_beyond(greatest).await?;
                break lease;
            };
            room += more.bytes() as usize;
            raw_leases.push(more);
        };

        let (mut bytes, max_values) = (upload.into_bytes(), self.max_values);
        // The leases go with the work, which runs on even if the client leaves.
        offload(bytes.len() > SMALL_BYTES, move || {
            let (_raw_leases, length) = (raw_leases, bytes.len());
            let json = Json::new(&mut bytes, max_values)?;
            let parsed = parse(&json)?;
            lease.shrink(json::parsed_bytes(length, json.values_read()));
            Ok((parsed, lease))
        })
        .await
    }

    /// The most that parsing a body can take. Its outer values are read several times.
    fn parsing_bytes(&self, length: usize, values: usize) -> u64 {
        json::parsed_bytes(length, (2 * values + 16).min(self.max_values))
    }

    async fn lease(&self, bytes: u64) -> Result<Lease, ApiError> {
        let lease = timeout(LONGEST_WAIT, self.pool.lease(bytes)).await;
        lease.map_err(|_| Refusal::Crowded.into())
    }
}
