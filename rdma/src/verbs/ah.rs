//! Address vectors, and the address handles (AHs) that UD SENDs need.

use std::net::Ipv6Addr;

/// The path from a local port to a peer's port: the fields of `ibv_ah_attr` that vary.
#[derive(Clone, Copy, Debug)]
pub struct AhAttr {
    /// The local port.
    pub port_num: u8,
    /// The index of the source GID in the local port's table.
    pub sgid_index: u8,
    /// The service level, which is the priority on RoCE.
    pub sl: u8,
    /// The traffic class of the global routing header (GRH).
    pub traffic_class: u8,
    /// The peer's GID.
    pub dgid: Ipv6Addr,
    /// The peer's LID.
    pub dlid: u16,
}

/// An `ibv_ah`, which is destroyed on drop.
pub trait AddressHandle: Send + Sync {
    /// Returns the value that names this AH in a UD SEND. It is valid until the AH is dropped.
    fn handle(&self) -> usize;
}
