//! The clients that an OSD must refuse: Ceph's `blocklist` and `range_blocklist`.

use std::collections::HashSet;
use std::net::SocketAddr;

use ipnet::IpNet;
use osd_net_msgr::wire::codec::{AnyAddr, Decoder};

use crate::{DecodeError, EntityAddr};

/// The monitors remove an entry when it expires, so its time is not kept.
#[derive(Clone, Debug, Default)]
pub(super) struct Blocklist {
    /// An entry with neither a port nor a nonce stands for every client at its IP address.
    pub(super) addrs: AddrSet,
    /// Each entry is a network, with the length of its prefix in place of a nonce.
    pub(super) ranges: AddrSet,
}

#[derive(Clone, Debug, Default)]
pub(super) struct AddrSet(HashSet<EntityAddr>);

impl AddrSet {
    /// Reads the entries that a map adds, each with the time at which it expires.
    pub(super) fn add(&mut self, input: &mut Decoder<'_>) -> Result<(), DecodeError> {
        let entries: Vec<(AnyAddr, u64)> = input.get()?;
        self.0.extend(entries.into_iter().filter_map(|(addr, _)| addr.untyped()));
        Ok(())
    }

    /// Reads the entries that an incremental map adds, and then those that it removes.
    pub(super) fn change(&mut self, input: &mut Decoder<'_>) -> Result<(), DecodeError> {
        self.add(input)?;
        let removed: Vec<AnyAddr> = input.get()?;
        removed.into_iter().filter_map(AnyAddr::untyped).for_each(|addr| _ = self.0.remove(&addr));
        Ok(())
    }
}

impl Blocklist {
    pub(super) fn contains(&self, client: EntityAddr) -> bool {
        let ip = client.socket().ip();
        let covers = |range: &EntityAddr| {
            let prefix_len = range.nonce().try_into().unwrap_or(u8::MAX);
            IpNet::new(range.socket().ip(), prefix_len).is_ok_and(|network| network.contains(&ip))
        };
        [client, SocketAddr::new(ip, 0).into()].iter().any(|addr| self.addrs.0.contains(addr))
            || self.ranges.0.iter().any(covers)
    }
}
