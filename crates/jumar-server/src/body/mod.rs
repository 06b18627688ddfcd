//! From the bytes on a connection to a parsed request, within the memory plan.

mod upload;

use axum::body::Body;
use jumar_engine::{Engine, Lease, Pool};

use self::upload::Upload;
use crate::error::ApiError;
use crate::json::{self, Json};
use crate::respond::offload;

/// A body up to this size is part of what its connection costs, and is parsed on the reactor.
const SMALL_BYTES: usize = 32 << 10;

pub struct BodyReader {
    pool: Pool,
    max_bytes: usize,
    max_values: usize,
}

impl BodyReader {
    /// `limit` is the operator's own, which the plan has made room for.
    pub fn new(engine: &Engine, limit: Option<u64>) -> Self {
        let budget = engine.plan().budget;
        Self {
            pool: engine.body_pool().clone(),
            max_bytes: budget.body.min(limit.unwrap_or(u64::MAX)) as usize,
            max_values: budget.json_values() as usize,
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
                break self.pool.lease(self.parsing_bytes(upload.received())).await;
            }
            let greatest = upload.greatest_size();
            let Some(more) = self.pool.try_lease(room.min(greatest - room) as u64) else {
                let rest = (greatest - room) as u64;
                let mut lease = self.pool.lease(rest + self.parsing_bytes(greatest)).await;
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

    /// The most that parsing a body of `length` can take. A value needs at least two bytes.
    fn parsing_bytes(&self, length: usize) -> u64 {
        json::parsed_bytes(length, length.div_ceil(2).min(self.max_values))
    }
}
