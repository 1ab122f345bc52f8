//! Finds the monitors: in `mon_host`, or else in DNS SRV records.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::LookupIpStrategy;

use crate::EntityAddr;

const MSGR2_PORT: u16 = 3300;
const MSGR1_PORT: u16 = 6789;

/// Returns the msgr2 addresses in a `mon_host` list. Host names are looked up in DNS.
pub(crate) fn resolve_mon_host(list: &str) -> Result<Vec<EntityAddr>, String> {
    let items = list.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty());
    let mut addrs = Vec::new();
    for item in items.map(without_list_brackets).filter(|item| !item.starts_with("v1:")) {
        let host = item.trim_start_matches("v2:").trim_start_matches("any:");
        let host = host.split_once('/').map_or(host, |(host, _nonce)| host);
        let found = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Ok(vec![SocketAddr::new(ip, MSGR2_PORT)].into_iter()),
            // Ceph allows brackets around an IPv4 address too.
            Err(_) if host.matches(':').count() == 1 => {
                host.replace(['[', ']'], "").to_socket_addrs()
            }
            Err(_) if host.contains(':') => host.to_socket_addrs(),
            Err(_) => (host, MSGR2_PORT).to_socket_addrs(),
        };
        for socket in found.map_err(|error| format!("mon_host has {item:?}: {error}"))? {
            let port =
                if item.starts_with("v2:") { socket.port() } else { msgr2_port(socket.port()) };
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

/// An old ceph.conf or SRV record names the msgr1 port, but the monitor has the msgr2 port too.
fn msgr2_port(given: u16) -> u16 {
    if given == MSGR1_PORT { MSGR2_PORT } else { given }
}

/// Returns the addresses in the SRV records of `mon_dns_srv_name`, which is `SERVICE` or
/// `SERVICE_DOMAIN`. Without a domain, those of this host's search list are tried.
pub(crate) async fn look_up_srv_records(name: &str) -> Result<Vec<EntityAddr>, String> {
    let failed = |why: &dyn std::fmt::Display| {
        format!(
            "mon_host names no msgr2 monitor, and DNS gives none ({why}): pass -c with the cluster's ceph.conf"
        )
    };
    let (system, _) =
        hickory_resolver::system_conf::read_system_conf().map_err(|error| failed(&error))?;
    let query = match name.split_once('_') {
        Some((service, domain)) => format!("_{service}._tcp.{}.", domain.trim_end_matches('.')),
        None if system.search().is_empty() && system.domain().is_none() => {
            return Err(failed(&"this host has no search domain"));
        }
        None => format!("_{name}._tcp"),
    };
    let mut builder = TokioResolver::builder_tokio().map_err(|error| failed(&error))?;
    builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    let resolver = builder.build();
    let mut addrs = Vec::new();
    for record in resolver.srv_lookup(query).await.map_err(|error| failed(&error))?.iter() {
        // One stale record must not hide the other monitors.
        let ips = resolver.lookup_ip(record.target().clone()).await.into_iter().flatten();
        addrs
            .extend(ips.map(|ip| EntityAddr::from(SocketAddr::new(ip, msgr2_port(record.port())))));
    }
    if addrs.is_empty() { Err(failed(&"no SRV record's target has an address")) } else { Ok(addrs) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_mon_host_gives_its_msgr2_addresses() {
        for (list, expected) in [
            ("[192.0.2.1]:7", "v2:192.0.2.1:7"),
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
}
