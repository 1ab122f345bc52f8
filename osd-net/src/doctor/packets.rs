//! The packet counters that the kernel or the card keeps for a connection.

use std::time::Duration;

use osd_net_msgr::messenger::{socket_addrs, tcp_info};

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
    /// The peer's segments that arrived out of order, as they do after a loss on the way here, or if it reorders them.
    pub received_out_of_order: Option<u64>,
    /// The TCP segments that the peer's kernel has not acknowledged yet. This is no total.
    pub unacked: Option<u64>,
    /// TCP's estimate of a round trip.
    pub round_trip: Option<Duration>,
    /// The most payload that one segment carries, which follows from the path's MTU.
    pub max_segment_bytes: Option<u64>,
}

impl PacketCounts {
    /// Reads the counters of one of `network`'s connections. They are all `None` while it has no link.
    /// The call blocks for a moment, since it asks the kernel or reads sysfs.
    pub fn read(network: &Network, connection: &Connection) -> Self {
        let Some(addrs) = socket_addrs(connection) else { return Self::default() };
        if connection.transport() != Transport::Tcp {
            let retransmitted = network.rdma_retransmissions(addrs.local.ip());
            return Self { retransmitted, ..Self::default() };
        }
        let Some(info) = tcp_info(connection) else { return Self::default() };
        Self {
            sent: info.tcpi_data_segs_out().map(u64::from),
            retransmitted: info.tcpi_total_retrans().map(u64::from),
            duplicates: info.tcpi_dsack_dups().map(u64::from),
            received_out_of_order: info.tcpi_rcv_ooopack().map(u64::from),
            unacked: info.tcpi_unacked().map(u64::from),
            round_trip: info.tcpi_rtt().map(|micros| Duration::from_micros(micros.into())),
            max_segment_bytes: info.tcpi_snd_mss().map(u64::from),
        }
    }
}
