//! A device's ports and their GID tables.

use std::net::{IpAddr, Ipv6Addr};

use super::attr::DeviceCaps;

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
    /// The port's P_Key table, which only InfiniBand uses.
    pub pkeys: Vec<u16>,
    /// What the port's card can do.
    pub caps: DeviceCaps,
}

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortKind {
    /// InfiniBand's transport on any link layer but Ethernet, which includes Omni-Path.
    InfiniBand,
    /// RDMA over Converged Ethernet. Each [`Gid`] has its own RoCE version.
    Roce,
    /// iWARP, whose QPs only rdma_cm can connect.
    Iwarp,
    /// A transport without reliable connection (RC) QPs, such as that of EFA or usNIC.
    WithoutRc,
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
    /// On RoCE, the index of the network interface that has this address.
    pub ifindex: u32,
}

/// What the host's network interfaces say about one of its IP addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The index of the interface that has the address.
    pub index: Option<u32>,
    /// The port GUID and the P_Key, if that is an IPoIB interface.
    pub ipoib: Option<([u8; 8], u16)>,
}

impl Interface {
    /// Looks the address up on this host.
    pub(super) fn with_address(ip: IpAddr) -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let Some(interface) = interfaces.iter().find(|it| it.ip() == ip) else {
            return Self::default();
        };
        // An alias such as `ib0:1` has no folder of its own.
        let name = interface.name.split(':').next().unwrap_or_default();
        let read = |file| std::fs::read_to_string(format!("/sys/class/net/{name}/{file}")).ok();
        let ipoib = read("pkey").and_then(|pkey| parse_ipoib(&read("address")?, &pkey));
        Self { index: interface.index, ipoib }
    }
}

/// An IPoIB interface's link-layer address has 20 bytes, and ends with the port GUID.
fn parse_ipoib(link_address: &str, pkey: &str) -> Option<([u8; 8], u16)> {
    let bytes = link_address.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
    let bytes: [u8; 20] = bytes.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some((*bytes.last_chunk()?, u16::from_str_radix(pkey.trim().strip_prefix("0x")?, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipoib_names_its_port_and_its_partition() {
        let link_address = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:23:45\n";
        let guid = [0, 2, 0xc9, 3, 0, 1, 0x23, 0x45];
        assert_eq!(parse_ipoib(link_address, "0x8001\n"), Some((guid, 0x8001)));
        assert_eq!(parse_ipoib("52:54:00:12:34:56\n", "0x8001\n"), None);
    }
}
