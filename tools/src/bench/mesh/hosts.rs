//! The list that `--hosts` gives.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::cli::Usage;

/// This port is in the range of every Ceph release, so firewalls are open for it. It is far from
/// the start of that range, where OSDs take theirs.
const DEFAULT_PORT: u16 = 7300;

/// The report grows with the square of the number of hosts.
const MAX_HOSTS: usize = 256;

#[derive(Clone)]
pub(super) struct Host {
    /// The entry as it was written.
    pub(super) name: String,
    pub(super) addr: SocketAddr,
}

impl Host {
    /// Returns whether the address is one of this machine's. A bind would not tell, because hosts
    /// with a virtual address often have `ip_nonlocal_bind` set.
    pub(super) fn is_local(&self) -> io::Result<bool> {
        let ip = self.addr.ip();
        Ok(ip.is_loopback() || if_addrs::get_if_addrs()?.iter().any(|it| it.ip() == ip))
    }
}

/// Splits the list at commas and white space, so that `"$(cat hosts)"` works too.
pub(super) fn split(list: &str) -> Result<Vec<&str>, Usage> {
    let is_separator = |c: char| c == ',' || c == '\u{feff}' || c.is_whitespace();
    let names: Vec<_> = list.split(is_separator).filter(|name| !name.is_empty()).collect();
    match names.len() {
        2..=MAX_HOSTS => Ok(names),
        count => Err(Usage(format!(
            "--hosts needs 2 to {MAX_HOSTS} hosts, with commas, and has {count}"
        ))),
    }
}

/// Separates an entry's host from its port.
pub(super) fn parse_entry(entry: &str) -> Result<(&str, u16), Usage> {
    let text = entry.strip_prefix("v2:").unwrap_or(entry);
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if text.parse::<IpAddr>().is_err() && !text.ends_with(']') => {
            (host, port.parse().ok().filter(|port| *port != 0))
        }
        _ => (text, Some(DEFAULT_PORT)),
    };
    let port =
        port.ok_or_else(|| Usage(format!("{entry:?} in --hosts needs a port from 1 to 65535")))?;
    Ok((host.trim_start_matches('[').trim_end_matches(']'), port))
}

pub(super) async fn resolve(list: &str) -> Result<Vec<Host>, Usage> {
    let mut hosts = Vec::new();
    for name in split(list)? {
        let unknown = |why: &dyn std::fmt::Display| {
            Usage(format!("{name:?} in --hosts has no address: {why}"))
        };
        let found = tokio::net::lookup_host(parse_entry(name)?).await.map_err(|it| unknown(&it))?;
        // Every host must choose the same one of a name's addresses, whatever their order in DNS.
        let addr = found.min().ok_or_else(|| unknown(&"check its spelling"))?;
        hosts.push(Host { name: name.into(), addr });
    }
    check(&hosts).map(|()| hosts).map_err(Usage)
}

/// Refuses a list whose hosts could not all reach each other on a perfect network.
fn check(hosts: &[Host]) -> Result<(), String> {
    for (index, Host { name, addr }) in hosts.iter().enumerate() {
        let ip = addr.ip();
        if ip.is_unspecified() || ip.is_multicast() {
            return Err(format!("{name} in --hosts is not the address of one host"));
        }
        for Host { name: other, addr: other_addr } in &hosts[..index] {
            let problem = if addr == other_addr {
                "are the same: list each host once"
            } else if addr.is_ipv4() != other_addr.is_ipv4() {
                "mix IPv4 and IPv6: measure each family in a run of its own"
            } else if ip.is_loopback() != other_addr.ip().is_loopback() {
                "mix loopback with a network: give IP addresses, or correct /etc/hosts"
            } else {
                continue;
            };
            return Err(format!("{other} ({other_addr}) and {name} ({addr}) in --hosts {problem}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_be_typed_in_any_usual_way() {
        let names = split("\u{feff}a, b:1,\r\n::1 [::1] [::1]:2,v2:192.0.2.1:3,").unwrap();
        let entries: Vec<_> = names.into_iter().map(|it| parse_entry(it).unwrap()).collect();
        let expected =
            [("a", 7300), ("b", 1), ("::1", 7300), ("::1", 7300), ("::1", 2), ("192.0.2.1", 3)];
        assert_eq!(entries, expected);
    }

    #[tokio::test]
    async fn a_list_that_cannot_work_names_the_cause() {
        for (list, cause) in [
            ("192.0.2.1", "needs 2 to 256"),
            (&"a,".repeat(257), "has 257"),
            ("192.0.2.1,192.0.2.1:7300", "are the same"),
            ("192.0.2.1,2001:db8::1", "mix IPv4 and IPv6"),
            ("192.0.2.1,127.0.1.1", "/etc/hosts"),
            ("192.0.2.1,0.0.0.0", "not the address of one host"),
            ("192.0.2.1,192.0.2.2:0", "needs a port"),
        ] {
            let error = resolve(list).await.err().unwrap().0;
            assert!(error.contains(cause), "{error}");
        }
    }
}
