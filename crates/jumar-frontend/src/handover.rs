//! A request that is one half of another: this server reads the prompt for a peer, or takes it from one.

use std::sync::Arc;

use jumar_engine::{BlockStore, Role, Room, Taker, Ticket, Transfer};
use tokio::sync::oneshot;

use crate::refusal::Refusal;

/// What a router has said of the other half. See `docs/disaggregation.md`.
#[derive(Clone, Debug)]
pub enum Handover {
    /// Read the prompt, and offer its blocks under this ticket.
    Prefill(Ticket),
    /// Take the prompt's blocks from a peer, if the router has passed on a whole ticket.
    Decode(Option<(Peer, Ticket)>),
    /// Both servers get the same request, and each knows its own role.
    Room {
        /// The prefill server.
        peer: Peer,
        /// The room's number.
        room: u64,
    },
}

/// The host and the port at which a prefill server offers blocks.
pub type Peer = (String, u16);

/// This server's half.
pub(crate) enum Half {
    Whole,
    Prefill(Transfer),
    Decode(Arc<BlockStore>, Peer, Room),
}

impl Half {
    /// A prefill server opens its room at once, since the peer may be waiting already.
    pub fn begin(
        handover: Option<&Handover>,
        store: Option<&Arc<BlockStore>>,
    ) -> Result<Self, Refusal> {
        let linked = store.and_then(|store| Some((store, store.link()?.role)));
        let (Some(handover), Some((store, role))) = (handover, linked) else {
            let problem = "this server exchanges no KV blocks; start it with --kv-transfer-config";
            return match handover {
                // The router expects nothing back, and each server can answer by itself.
                None | Some(Handover::Room { .. }) => Ok(Self::Whole),
                Some(_) => Err(Refusal::invalid("kv_transfer_params", problem)),
            };
        };
        let decode = |peer: &Peer, room| Self::Decode(Arc::clone(store), peer.clone(), room);
        Ok(match (handover, role) {
            (Handover::Prefill(ticket), _) => Self::Prefill(store.give(Room::of(ticket))),
            (Handover::Decode(Some((peer, ticket))), _) => decode(peer, Room::of(ticket)),
            (Handover::Decode(None), _) => {
                store
                    .report_failure("the request's kv_transfer_params name no server or no ticket");
                Self::Whole
            }
            (&Handover::Room { room, .. }, Some(Role::Prefill)) => {
                Self::Prefill(store.give(Room::numbered(room)))
            }
            (Handover::Room { peer, room }, Some(Role::Decode)) => {
                decode(peer, Room::numbered(*room))
            }
            (Handover::Room { .. }, None) => {
                let problem = "this server has no role; start it with --disaggregation-mode prefill or decode";
                return Err(Refusal::invalid("bootstrap_room", problem));
            }
        })
    }

    /// The most tokens in an answer.
    pub fn longest_answer(&self) -> usize {
        if matches!(self, Self::Prefill(_)) { 1 } else { usize::MAX }
    }

    /// Waits until the peer has read the prompt, if there is one. Whatever goes wrong, this server
    /// reads it itself.
    pub async fn transfer(self) -> Transfer {
        match self {
            Self::Whole => Transfer::None,
            Self::Prefill(transfer) => transfer,
            Self::Decode(store, peer, room) => {
                let (sender, taken) = oneshot::channel();
                store.take(peer, room, Waiting(sender));
                taken.await.unwrap_or_default()
            }
        }
    }
}

struct Waiting(oneshot::Sender<Transfer>);

impl Taker for Waiting {
    fn is_waiting(&self) -> bool {
        !self.0.is_closed()
    }

    fn accept(self, transfer: Transfer) {
        _ = self.0.send(transfer);
    }
}
