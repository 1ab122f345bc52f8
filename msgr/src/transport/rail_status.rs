//! What an RDMA link publishes about its rails.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

/// The rails of one link, which any thread may read. The first is the link's own queue pair.
pub type RailStatuses = Arc<Mutex<Vec<RailStatus>>>;

/// One of the queue pairs over which a link spreads its large payloads.
#[derive(Clone, Debug)]
pub struct RailStatus {
    /// The local address that selects the card.
    pub addr: IpAddr,
    /// The card, once the rail has been up.
    pub device: Option<String>,
    /// Whether the rail is in use.
    pub is_up: bool,
    /// Why the rail is down.
    pub reason: Option<String>,
    /// The bytes that this side has fetched over the rail.
    pub read_bytes: u64,
}

impl RailStatus {
    /// Describes a rail that has not been set up yet.
    pub fn new(addr: IpAddr) -> Self {
        Self { addr, device: None, is_up: false, reason: None, read_bytes: 0 }
    }
}
