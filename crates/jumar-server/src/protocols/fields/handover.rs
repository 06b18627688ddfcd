//! The fields by which routers split a request between a prefill and a decode server.

use std::net::{IpAddr, SocketAddr};

use jumar_frontend::{Handover, Request, Ticket};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::json::Json;

/// SGLang's port, which its router leaves out unless it was given another.
const BOOTSTRAP_PORT: u16 = 8998;

#[derive(Deserialize, ToSchema)]
pub(super) struct Fields {
    kv_transfer_params: Option<TransferParams>,
    /// The prefill server. With several prompts or answers, this and the next two are lists.
    #[schema(value_type = Option<Value>)]
    bootstrap_host: Option<First<String>>,
    #[schema(value_type = Option<Value>)]
    bootstrap_port: Option<First<Option<u16>>>,
    /// Where the two servers meet.
    #[schema(value_type = Option<Value>)]
    bootstrap_room: Option<First<u64>>,
}

/// What a router sends a prefill server, and then takes from its reply to a decode server.
#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct TransferParams {
    /// Only read the prompt, and reply with a ticket.
    do_remote_decode: Option<bool>,
    /// This is a ticket.
    do_remote_prefill: Option<bool>,
    remote_host: Option<String>,
    remote_port: Option<u16>,
    /// The ticket's secret.
    remote_request_id: Option<String>,
}

/// A value, or the first of a list of them. One room holds all the blocks of a request.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a value of the right type, or a list of them")]
enum First<T> {
    Only(T),
    Of(Vec<T>),
}

impl Fields {
    /// Notes in `request` which half it is, if it is one.
    pub fn read(json: &Json, request: &mut Request, stream: bool) -> Result<(), ApiError> {
        let Self { kv_transfer_params, bootstrap_host, bootstrap_port, bootstrap_room } =
            json.read()?;
        let params = kv_transfer_params.unwrap_or_default();
        request.handover = if params.do_remote_decode == Some(true) {
            if stream {
                let problem = "do_remote_decode is answered with a ticket, so stream must be false";
                return Err(ApiError::invalid("kv_transfer_params", problem));
            }
            // Routers lower one limit and leave the others, which must not then contradict it.
            request.stopping.min_tokens = 0;
            Some(Handover::Prefill(Ticket::random()))
        } else if params.do_remote_prefill == Some(true) {
            let peer = params.remote_host.zip(params.remote_port);
            Some(Handover::Decode(peer.zip(params.remote_request_id.map(Ticket))))
        } else {
            let port = bootstrap_port.and_then(First::get).flatten().unwrap_or(BOOTSTRAP_PORT);
            match (bootstrap_host.and_then(First::get), bootstrap_room.and_then(First::get)) {
                (Some(host), Some(room)) => Some(Handover::Room { peer: (host, port), room }),
                (None, Some(_)) => {
                    return Err(ApiError::invalid("bootstrap_room", "needs bootstrap_host"));
                }
                (_, None) => None,
            }
        };
        Ok(())
    }
}

impl TransferParams {
    /// The ticket for blocks that are offered at `address`, if anywhere. If that is every address of
    /// this host, it names the one that the router has `reached`.
    pub fn ticket(
        Ticket(secret): &Ticket,
        address: Option<SocketAddr>,
        reached: Option<IpAddr>,
    ) -> Self {
        let host = |ip: IpAddr| reached.filter(|_| ip.is_unspecified()).unwrap_or(ip).to_string();
        Self {
            do_remote_decode: Some(false),
            do_remote_prefill: Some(true),
            remote_host: address.map(|address| host(address.ip())),
            remote_port: address.map(|address| address.port()),
            remote_request_id: Some(secret.clone()),
        }
    }
}

impl<T> First<T> {
    fn get(self) -> Option<T> {
        match self {
            Self::Only(value) => Some(value),
            Self::Of(values) => values.into_iter().next(),
        }
    }
}
