//! Resolves `mon_host`, and finds the local address in `public_network` or `cluster_network`.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::EntityAddr;

const MSGR2_PORT: u16 = 3300;
const MSGR1_PORT: u16 = 6789;

/// Returns the msgr2 addresses in a `mon_host` list. Host names are looked up in DNS.
pub(super) fn resolve_mon_host(list: &str) -> Result<Vec<EntityAddr>, String> {
    let items = list.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty());
    let mut addrs = Vec::new();
    for item in items.map(without_list_brackets).filter(|item| !item.starts_with("v1:")) {
        let host = item.trim_start_matches("v2:").trim_start_matches("any:");
        let host = host.split_once('/').map_or(host, |(host, _nonce)| host);
        let found = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Ok(vec![SocketAddr::new(ip, MSGR2_PORT)].into_iter()),
            Err(_) if host.contains(':') => host.to_socket_addrs(),
            Err(_) => (host, MSGR2_PORT).to_socket_addrs(),
        };
        for socket in found.map_err(|error| format!("mon_host has {item:?}: {error}"))? {
            // An old ceph.conf names the msgr1 port, but the monitor listens on the msgr2 port too.
            let is_msgr1 = socket.port() == MSGR1_PORT && !item.starts_with("v2:");
            let port = if is_msgr1 { MSGR2_PORT } else { socket.port() };
            addrs.push(SocketAddr::new(socket.ip(), port).into());
        }
    }
    if addrs.is_empty() {
        Err("mon_host names no msgr2 monitor: pass -c with the cluster's ceph.conf".into())
    } else {
        Ok(addrs)
    }
}

/// Strips the brackets of an address list, such as `[v2:...,v1:...]`, from its first or last item.
/// The brackets of an IPv6 address stay, and are recognised by being balanced within the item.
fn without_list_brackets(item: &str) -> &str {
    let item = item
        .strip_prefix('[')
        .filter(|rest| rest.starts_with(['v', '[']) || !rest.contains(']'))
        .unwrap_or(item);
    item.strip_suffix(']')
        .filter(|_| item.matches(']').count() > item.matches('[').count())
        .unwrap_or(item)
}

/// Returns this host's first address within one of these networks, such as `192.0.2.0/24`.
pub(super) fn local_ip_in(networks: &[String]) -> Result<IpAddr, String> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|error| format!("cannot list this host's addresses: {error}"))?;
    for network in networks {
        let parsed = network
            .split_once('/')
            .and_then(|(ip, len)| Some((ip.parse::<IpAddr>().ok()?, len.parse::<u32>().ok()?)));
        let (base, len) =
            parsed.ok_or_else(|| format!("{network:?} is no network such as 192.0.2.0/24"))?;
        let shares_prefix = |ip: &IpAddr| match (ip, base) {
            (IpAddr::V4(ip), IpAddr::V4(base)) => {
                (ip.to_bits() ^ base.to_bits()).leading_zeros() >= len
            }
            (IpAddr::V6(ip), IpAddr::V6(base)) => {
                (ip.to_bits() ^ base.to_bits()).leading_zeros() >= len
            }
            _ => false,
        };
        if let Some(ip) = interfaces.iter().map(if_addrs::Interface::ip).find(shares_prefix) {
            return Ok(ip);
        }
    }
    Err(format!("this host has no address in {}", networks.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_mon_host_gives_its_msgr2_addresses() {
        for (list, expected) in [
            ("[192.0.2.1:3300,192.0.2.2:6789]", "v2:192.0.2.1:3300 v2:192.0.2.2:3300"),
            (
                "192.0.2.1, 192.0.2.2:6789;192.0.2.3:40",
                "v2:192.0.2.1:3300 v2:192.0.2.2:3300 v2:192.0.2.3:40",
            ),
            (
                "[v2:192.0.2.1:3300/0,v1:192.0.2.1:6789/0] [v1:192.0.2.2:6789,v2:192.0.2.2:7]",
                "v2:192.0.2.1:3300 v2:192.0.2.2:7",
            ),
            (
                "::1 [::2] [::3]:7 [v2:[::4]:8,v1:[::4]:9] [v2:[::5]]",
                "v2:[::1]:3300 v2:[::2]:3300 v2:[::3]:7 v2:[::4]:8 v2:[::5]:3300",
            ),
        ] {
            assert_eq!(
                resolve_mon_host(list)
                    .unwrap()
                    .iter()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
                expected
            );
        }
        assert!(
            resolve_mon_host("localhost").unwrap().iter().all(|it| it.socket().ip().is_loopback())
        );
        assert!(resolve_mon_host("v1:192.0.2.1:6789").unwrap_err().contains("no msgr2 monitor"));
    }

    #[test]
    fn a_network_selects_the_local_address_within_it() {
        assert_eq!(
            local_ip_in(&["203.0.113.0/30".into(), "127.0.0.0/8".into()]).unwrap().to_string(),
            "127.0.0.1"
        );
        assert!(local_ip_in(&["127.0.0.1".into()]).is_err());
    }
}
