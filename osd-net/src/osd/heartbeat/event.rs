//! The events that tell the embedder how a peer's heartbeats are going.

use std::fmt;

/// A change in the state of a [`Peer`](crate::Peer), as its heartbeats show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// The peer answers on both networks.
    Up,
    /// The peer fails on at least one network. The event comes again if the failing networks
    /// change, or if a more definite [`Cause`] becomes known.
    #[non_exhaustive]
    Down {
        /// The networks on which the peer fails.
        networks: Networks,
        /// How the failure was detected.
        cause: Cause,
    },
    /// The peer is up, but RDMA datagrams do not get through, so its heartbeats use TCP.
    #[non_exhaustive]
    Degraded {
        /// The networks on which datagrams are lost.
        networks: Networks,
    },
    /// RDMA datagrams get through again, after [`Degraded`](Self::Degraded).
    Restored,
}

/// One or both of an OSD's networks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Networks {
    /// The clients' network, which Ceph's heartbeats call the front.
    Public,
    /// The network between OSDs, which Ceph's heartbeats call the back.
    Cluster,
    /// Both networks.
    Both,
}

/// The reason why a peer is down. Causes are ordered from the least definite to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Cause {
    /// The peer has answered no ping for `osd_heartbeat_grace`.
    Silent,
    /// Connections are refused at an address that has answered before, so the peer has gone.
    Refused,
    /// The OSD map shows the peer down, or a new process has taken over its id.
    Withdrawn,
}

impl Networks {
    /// Returns the networks whose flag is set, or `None` if neither is.
    pub(super) fn from_flags([public, cluster]: [bool; 2]) -> Option<Self> {
        match (public, cluster) {
            (true, true) => Some(Self::Both),
            (true, false) => Some(Self::Public),
            (false, true) => Some(Self::Cluster),
            (false, false) => None,
        }
    }
}

impl fmt::Display for Networks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Public => "the public network",
            Self::Cluster => "the cluster network",
            Self::Both => "both networks",
        })
    }
}

impl fmt::Display for PeerEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up => f.write_str("up"),
            Self::Down { networks, cause: Cause::Silent } => {
                write!(f, "down: no heartbeat on {networks}")
            }
            Self::Down { networks, cause: Cause::Refused } => {
                write!(f, "down: connection refused on {networks}")
            }
            Self::Down { .. } => f.write_str("down: marked so in the OSD map, or restarted"),
            Self::Degraded { networks } => {
                write!(f, "up, but degraded: RDMA datagrams are lost on {networks}, and TCP works")
            }
            Self::Restored => f.write_str("up, and RDMA datagrams get through again"),
        }
    }
}
