//! How this process connects to other processes of jumar.

use jumar_server::Tls;

/// The certificates of the links. No file is read unless its link is opened.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Links {
    /// Between the ranks of one model. Without it they talk in clear.
    pub rank_tls: Option<Tls>,
    /// Between servers that hand each other KV blocks. Without it they talk in clear.
    pub kv_tls: Option<Tls>,
}
