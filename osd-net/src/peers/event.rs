use std::fmt;

/// A change in what heartbeats say of a [`Peer`](super::Peer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// It answers on both networks.
    Up,
    /// It does not. This comes again if the networks that fail change, or the cause does.
    #[non_exhaustive]
    Down {
        /// Where it fails.
        networks: Networks,
        /// How that showed.
        cause: Cause,
    },
    /// It is up, but RDMA datagrams do not get through, and its heartbeats use TCP.
    #[non_exhaustive]
    Degraded {
        /// Where they are lost.
        networks: Networks,
    },
    /// Datagrams get through again.
    Restored,
}

/// One or both of an OSD's networks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Networks {
    /// The clients' network, which Ceph's heartbeats call the front.
    Public,
    /// The network between OSDs, or the back.
    Cluster,
    /// Both.
    Both,
}

/// Why a peer is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Cause {
    /// It answered no ping for `osd_heartbeat_grace`.
    Silent,
    /// Nothing listens at its address.
    Refused,
    /// The OSD map shows it down, or another process has taken its number.
    Withdrawn,
}

impl Networks {
    pub(crate) fn of([public, cluster]: [bool; 2]) -> Option<Self> {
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
