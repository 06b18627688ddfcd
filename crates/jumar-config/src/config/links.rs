//! How this process finds other processes of jumar, and connects to them.

use std::path::PathBuf;
use std::time::Duration;

use jumar_server::Tls;

/// The hosts of one model, and the certificates of the links. No certificate is read unless its link
/// is opened.
#[derive(Clone, Debug, PartialEq)]
pub struct Links {
    /// Between the ranks of one model, if they are on several hosts. Without it they talk in clear.
    pub rank_tls: Option<Tls>,
    /// Between servers that hand each other KV blocks. Without it they talk in clear.
    pub kv_tls: Option<Tls>,
    /// `multiNodesInferEnabled`.
    pub uses_rank_table: bool,
    /// `RANK_TABLE_FILE`.
    pub rank_table: Option<PathBuf>,
    /// What the environment says that this host is called in that table.
    pub own_addresses: Vec<String>,
    /// The hosts of the model, where there is no table or launcher to say.
    pub nodes: usize,
    /// Which of them this is, if a flag says.
    pub node_rank: Option<usize>,
    /// The name or address of the first, if a flag says.
    pub master: Option<String>,
    /// Where its first rank listens for the others, if anything says.
    pub master_port: Option<u16>,
    /// How long the ranks wait for each other at the start.
    pub join_timeout: Duration,
}

impl Default for Links {
    fn default() -> Self {
        Self {
            rank_tls: None,
            kv_tls: None,
            uses_rank_table: false,
            rank_table: None,
            own_addresses: Vec::new(),
            nodes: 1,
            node_rank: None,
            master: None,
            master_port: None,
            join_timeout: Duration::from_secs(600),
        }
    }
}
