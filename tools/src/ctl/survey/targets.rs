//! Lists the paths from this host to the OSDs of a map.

use std::net::IpAddr;

use ipnet::IpNet;
use osd_net::cluster::OsdMap;
use osd_net::{Config, EntityAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::ctl) enum NetworkKind {
    Public,
    Cluster,
}

impl NetworkKind {
    pub(in crate::ctl) fn name(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Cluster => "cluster",
        }
    }
}

/// One OSD on one network.
#[derive(Clone, PartialEq)]
pub(in crate::ctl) struct Target {
    pub(in crate::ctl) osd: u32,
    pub(in crate::ctl) network: NetworkKind,
    /// The OSD's host in the CRUSH map, or else its public IP address.
    pub(in crate::ctl) host: Option<String>,
    /// This is `None` for an OSD that has never been up.
    pub(in crate::ctl) addr: Option<EntityAddr>,
    pub(in crate::ctl) is_up: bool,
}

impl Target {
    pub(in crate::ctl) fn ip(&self) -> Option<IpAddr> {
        Some(self.addr?.socket().ip())
    }
}

/// Returns each OSD's public address, and after it its cluster address, if that is another and this host is on its network.
pub(in crate::ctl) fn targets(map: &OsdMap, config: &Config) -> Vec<Target> {
    let (reachable, mut targets) = (own_networks(config), Vec::new());
    for (osd, info) in map.osds().filter(|(_, info)| !info.is_destroyed()) {
        let addr = info.addrs.map(|it| it.public);
        let host =
            map.host_of(osd).map(String::from).or(addr.map(|it| it.socket().ip().to_string()));
        let public = Target { osd, network: NetworkKind::Public, host, addr, is_up: info.up };
        let cluster = Target {
            network: NetworkKind::Cluster,
            addr: info.addrs.map(|it| it.cluster),
            ..public.clone()
        };
        let is_seen =
            |ip| Some(ip) != public.ip() && reachable.iter().any(|network| network.contains(&ip));
        let cluster = cluster.ip().is_some_and(is_seen).then_some(cluster);
        targets.extend([public].into_iter().chain(cluster));
    }
    targets
}

/// Returns the subnets of this host's interfaces. If one of those is in `cluster_network`, the others of that option are
/// reached through routers.
fn own_networks(config: &Config) -> Vec<IpNet> {
    let subnet = |interface: if_addrs::Interface| match interface.addr {
        if_addrs::IfAddr::V4(it) => IpNet::new(it.ip.into(), it.prefixlen).ok(),
        if_addrs::IfAddr::V6(it) => IpNet::new(it.ip.into(), it.prefixlen).ok(),
    };
    let mut own: Vec<_> =
        if_addrs::get_if_addrs().into_iter().flatten().filter_map(subnet).collect();
    let listed = config.get("cluster_network").unwrap_or_default();
    let listed: Vec<IpNet> = listed.split(',').filter_map(|it| it.parse().ok()).collect();
    if own.iter().any(|subnet| listed.iter().any(|it| it.contains(&subnet.addr()))) {
        own.extend(listed);
    }
    own
}
