//! Finds this host's own addresses: in a network such as `public_network`, or towards a peer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use ipnet::IpNet;

/// One address of a network interface.
pub(super) struct Interface {
    name: String,
    ip: IpAddr,
    /// Whether the interface is up and has a carrier.
    is_up: bool,
}

/// Lists this host's addresses. With `names`, it lists only those of these interfaces.
pub(super) fn list(names: &[String]) -> Result<Vec<Interface>, String> {
    let all = if_addrs::get_if_addrs()
        .map_err(|error| format!("cannot list this host's addresses: {error}"))?;
    let wanted = all.into_iter().filter(|it| names.is_empty() || names.contains(&it.name));
    Ok(wanted.map(|it| Interface { ip: it.ip(), is_up: it.is_oper_up(), name: it.name }).collect())
}

/// Returns the best address in the earliest of `networks` that has one.
///
/// An address on the loopback interface comes last, because that is where a load balancer keeps the
/// virtual address that several hosts share.
pub(super) fn choose(interfaces: &[Interface], networks: &[IpNet]) -> Result<IpAddr, String> {
    let within = || {
        networks.iter().flat_map(|network| interfaces.iter().filter(|it| network.contains(&it.ip)))
    };
    let is_on_loopback = |it: &&Interface| it.name == "lo" || it.name.starts_with("lo:");
    match (within().filter(|it| it.is_up).min_by_key(is_on_loopback), within().next()) {
        (Some(best), _) => Ok(best.ip),
        (None, Some(down)) => Err(format!(
            "{} is on {}, which is down: check the card and its cable",
            down.ip, down.name
        )),
        (None, None) => {
            let networks: Vec<_> = networks.iter().map(IpNet::to_string).collect();
            Err(format!("this host has no address in {}", networks.join(", ")))
        }
    }
}

/// Returns the address from which this host would reach `peer`. No packet is sent.
pub(super) fn source_towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_that_is_up_comes_before_loopback_and_one_that_is_down_is_never_chosen() {
        let host =
            [("eth0", "192.0.2.1", false), ("lo", "192.0.2.2", true), ("eth1", "192.0.2.3", true)];
        let host = host.map(|(name, ip, is_up)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            is_up,
        });
        let networks = ["203.0.113.0/24", "192.0.2.9/24"].map(|network| network.parse().unwrap());
        let chosen = |count: usize| choose(&host[..count], &networks).map(|ip| ip.to_string());
        assert_eq!(chosen(3).unwrap(), "192.0.2.3");
        assert_eq!(chosen(2).unwrap(), "192.0.2.2");
        assert!(chosen(1).unwrap_err().contains("eth0, which is down"));
        assert!(chosen(0).unwrap_err().contains("no address in 203.0.113.0/24"));
    }
}
