//! The kinds of transport.

use std::fmt;

/// The kind of transport that carries a connection's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// A TCP socket.
    #[default]
    Tcp,
    /// A reliable connected (RC) queue pair, to another osd-net peer.
    Rdma,
    /// An RC queue pair, in the dialect of stock Ceph's `async+rdma`.
    RdmaCeph,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::RdmaCeph => "rdma-ceph",
        })
    }
}
