//! The list that `--hosts` gives, and how a host takes its place in that.

use std::hash::Hasher;
use std::io;
use std::net::{IpAddr, SocketAddr};

use anyhow::bail;
use osd_net::{Config, Error, Messenger};

use crate::cli::Usage;
use crate::output::print_note;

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

/// Returns the configuration with which the hosts talk to each other, over TCP.
pub(super) fn config_between_hosts(config: &Config) -> anyhow::Result<Config> {
    let lists = |option, method| config.get(option).is_some_and(|it| it.contains(method));
    let keyring = config
        .get("keyring")
        .filter(|_| lists("auth_service_required", "cephx"))
        .unwrap_or_default();
    if !keyring.is_empty()
        && !lists("auth_client_required", "cephx")
        && !lists("auth_service_required", "none")
    {
        bail!(Usage("the hosts could not connect to each other: auth_client_required must list cephx, as auth_service_required does".into()));
    }
    let options = [
        // A host that accepts no keys must not connect with one, since the others are like it.
        ("keyring", &*keyring),
        ("ms_public_type", "async+posix"),
        ("ms_cluster_type", "async+posix"),
        ("ms_async_rdma_required", "false"),
        ("ms_async_rdma_ceph_peers", "false"),
    ];
    Ok(options
        .into_iter()
        .try_fold(config.clone(), |config, (name, value)| config.with(name, value))?)
}

/// Returns a hash of the list and of the other `flags` that all hosts must share.
pub(super) fn flags_hash(hosts: &[Host], flags: impl AsRef<[u8]>) -> u64 {
    let mut hasher = twox_hash::XxHash64::with_seed(0);
    hosts.iter().for_each(|host| hasher.write(format!("{},", host.name).as_bytes()));
    hasher.write(flags.as_ref());
    hasher.finish()
}

/// Listens on the first free address of the list that is this machine's, and returns its place.
/// So several copies on one machine each find their own. `public_addr` narrows the choice.
pub(super) async fn bind(
    listener: &dyn Messenger,
    hosts: &[Host],
    config: &Config,
) -> anyhow::Result<usize> {
    let mut local = Vec::new();
    for (place, host) in hosts.iter().enumerate() {
        local.extend(host.is_local()?.then_some(place));
    }
    if config.get("public_addr").is_some_and(|it| !it.is_empty()) {
        let wanted = config.public_addr()?.socket();
        let is_wanted = |place: &usize| {
            let addr = hosts[*place].addr;
            addr.ip() == wanted.ip() && [0, addr.port()].contains(&wanted.port())
        };
        // A ceph.conf may give the address of a daemon, which is not on the list.
        if local.iter().any(is_wanted) {
            local.retain(is_wanted);
        } else {
            print_note(format_args!(
                "bench-osd: public_addr, {}, is not this host's entry in --hosts, and is ignored",
                wanted.ip()
            ));
        }
    }
    let mut taken = None;
    for place in local {
        match listener.bind(hosts[place].addr.into()).await {
            Ok(_) => {
                let (Host { name, addr }, count) = (&hosts[place], hosts.len());
                print_note(format_args!(
                    "bench-osd: this is {name}, host {} of {count}, on {addr}",
                    place + 1
                ));
                return Ok(place);
            }
            Err(Error::Bind { cause, .. }) if cause.kind() == std::io::ErrorKind::AddrInUse => {
                taken = Some(place)
            }
            Err(error @ Error::Exposed(_)) => bail!(Usage(error.to_string())),
            Err(error) => return Err(error.into()),
        }
    }
    match taken {
        Some(place) => bail!(
            "{} is in use: give this host another port in --hosts, as in NAME:7301",
            hosts[place].addr
        ),
        None => bail!(Usage(
            "no address in --hosts is this host's: add the one that `ip address` shows".into()
        )),
    }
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
