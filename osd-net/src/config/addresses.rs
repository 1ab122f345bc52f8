//! `mon_host`, and the choice of an address within a network.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::EntityAddr;

const MSGR2_PORT: u16 = 3300;
const MSGR1_PORT: u16 = 6789;

/// The monitors' msgr2 addresses. Names are looked up.
pub(super) fn monitors(list: &str) -> Result<Vec<EntityAddr>, String> {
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
            // An old file names msgr1's port, and the monitor has msgr2's beside it.
            let is_old = socket.port() == MSGR1_PORT && !item.starts_with("v2:");
            addrs.push(
                SocketAddr::new(socket.ip(), if is_old { MSGR2_PORT } else { socket.port() })
                    .into(),
            );
        }
    }
    if addrs.is_empty() {
        Err("mon_host names no msgr2 monitor: pass -c with the cluster's ceph.conf".into())
    } else {
        Ok(addrs)
    }
}

/// Brackets also enclose an IPv6 address, whose own are in balance.
fn without_list_brackets(item: &str) -> &str {
    let item = item
        .strip_prefix('[')
        .filter(|rest| rest.starts_with(['v', '[']) || !rest.contains(']'))
        .unwrap_or(item);
    item.strip_suffix(']')
        .filter(|_| item.matches(']').count() > item.matches('[').count())
        .unwrap_or(item)
}

/// This host's first address within one of these networks, such as `192.0.2.0/24`.
pub(super) fn within(networks: &[String]) -> Result<IpAddr, String> {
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
                monitors(list)
                    .unwrap()
                    .iter()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
                expected
            );
        }
        assert!(monitors("localhost").unwrap().iter().all(|it| it.socket().ip().is_loopback()));
        assert!(monitors("v1:192.0.2.1:6789").unwrap_err().contains("no msgr2 monitor"));
    }

    #[test]
    fn a_network_picks_this_host_s_address_in_it() {
        assert_eq!(
            within(&["203.0.113.0/30".into(), "127.0.0.0/8".into()]).unwrap().to_string(),
            "127.0.0.1"
        );
        assert!(within(&["127.0.0.1".into()]).is_err());
    }
}
