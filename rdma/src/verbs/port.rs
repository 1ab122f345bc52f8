//! A device's ports and their GID tables.

use std::net::Ipv6Addr;

/// One port of a device, as `ibv_query_port` and the GID table describe it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port number, counted from 1.
    pub number: u8,
    /// The port's link layer and transport.
    pub kind: PortKind,
    /// Whether the port's state is `IBV_PORT_ACTIVE`.
    pub active: bool,
    /// The active MTU in bytes.
    pub mtu: u16,
    /// The local identifier (LID), which only InfiniBand uses.
    pub lid: u16,
    /// The valid entries of the port's GID table.
    pub gids: Vec<Gid>,
}

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortKind {
    /// Any link layer other than Ethernet.
    InfiniBand,
    /// RDMA over Converged Ethernet. Each [`Gid`] has its own RoCE version.
    Roce,
    /// iWARP, which is listed only so that an error can say that it is not supported.
    Iwarp,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// The entry's index in the table.
    pub index: u8,
    /// The GID itself. On RoCE it is an IP address, and an IPv4 address is IPv4-mapped.
    pub value: Ipv6Addr,
    /// Whether the entry's type is `IBV_GID_TYPE_ROCE_V2`.
    pub roce_v2: bool,
}
