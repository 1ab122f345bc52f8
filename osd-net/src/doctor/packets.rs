//! The packet counters that the kernel or the card keeps for a connection.

use osd_net_msgr::messenger::socket_addrs;

use crate::process::admin::tcp_info;
use crate::process::network::Network;
use crate::{Connection, Transport};

/// The packet counters of a connection's current link. Subtract two readings to see what happened
/// between them. A counter that the kernel or the card lacks is `None`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PacketCounts {
    /// The TCP segments with data that were sent.
    pub sent: Option<u64>,
    /// The segments that were sent again. A card counts only for its whole port, so over RDMA this
    /// includes the port's other users.
    pub retransmitted: Option<u64>,
    /// The retransmitted segments that the peer reported as duplicates. Those were late, not lost.
    pub duplicates: Option<u64>,
    /// The peer's segments that arrived out of order, as they do after a loss on the way here.
    pub received_out_of_order: Option<u64>,
    /// The most payload that one segment carries, which follows from the path's MTU.
    pub max_segment_bytes: Option<u64>,
}

impl PacketCounts {
    /// Reads the counters of one of `network`'s connections. They are all `None` while it has no link.
    /// The call blocks for a moment, since it asks the kernel through netlink or sysfs.
    pub fn read(network: &Network, connection: &Connection) -> Self {
        let Some(addrs) = socket_addrs(connection) else { return Self::default() };
        if connection.transport() != Transport::Tcp {
            let retransmitted = network.rdma_retransmissions(addrs.local.ip());
            return Self { retransmitted, ..Self::default() };
        }
        let info = tcp_info::read_one(addrs.local, addrs.remote);
        let field = |name| Some(info.as_ref()?.get(name)?.into());
        Self {
            sent: field("tcpi_data_segs_out"),
            retransmitted: field("tcpi_total_retrans"),
            duplicates: field("tcpi_dsack_dups"),
            received_out_of_order: field("tcpi_rcv_ooopack"),
            max_segment_bytes: field("tcpi_snd_mss"),
        }
    }
}
