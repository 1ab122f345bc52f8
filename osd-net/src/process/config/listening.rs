//! Chooses the addresses on which a daemon listens, as Ceph's `pick_addresses` does.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use osd_net_msgr::runtime::ListenPlan;

use super::configuration::Config;
use super::error::ConfigError;
use super::interfaces;
use super::options::Options;
use super::source::Source;
use crate::EntityAddr;

/// The reason why a daemon has no address to listen on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NoAddress {
    #[error(transparent)]
    Misconfigured(#[from] ConfigError),
    /// The network may yet come up, as it does after a power cut.
    #[error("{0}")]
    NotYet(String),
}

impl From<NoAddress> for ConfigError {
    fn from(error: NoAddress) -> Self {
        Self(error.to_string())
    }
}

impl Config {
    /// Returns the address on which a daemon listens for clients: `public_addr`, or else this
    /// host's address in `public_network`, or else loopback. If that gives an address of each
    /// family, this is the preferred one.
    ///
    /// # Errors
    /// Fails if `public_network` is needed and is malformed, or has no address of this host.
    pub fn public_addr(&self) -> Result<EntityAddr, ConfigError> {
        Ok(self.public_addrs()?.first().copied().unwrap_or(any_port(Ipv4Addr::LOCALHOST.into())))
    }

    /// Returns the address on which a daemon listens for other OSDs: `cluster_addr`, or else this
    /// host's address in `cluster_network`, or else the public IP address with any free port.
    ///
    /// # Errors
    /// Fails as [`public_addr`](Self::public_addr) does, for the network that it uses.
    pub fn cluster_addr(&self) -> Result<EntityAddr, ConfigError> {
        match (self.cluster_addrs()?.first(), self.options.public_bind_addr) {
            (Some(addr), _) => Ok(*addr),
            (None, Some(bound)) => Ok(any_port(bound.socket().ip())),
            (None, None) => Ok(any_port(self.public_addr()?.socket().ip())),
        }
    }

    /// Returns where an OSD's messengers listen: the public and the cluster one, and the front and
    /// the back heartbeat messenger. `monitors` is empty for a standalone OSD.
    ///
    /// A random nonce tells peers that this is a new process, even if it has the old ports. A
    /// standalone OSD's public and cluster addresses get none, because people type those.
    pub(crate) fn listen_plans(
        &self,
        monitors: &[EntityAddr],
    ) -> Result<[ListenPlan; 4], NoAddress> {
        let in_cluster = !monitors.is_empty();
        let mut public = self.public_addrs()?;
        if public.is_empty() {
            public.push(if in_cluster { addr_towards(monitors)? } else { self.public_addr()? });
        }
        let mut announced = None;
        if let Some(bound) = self.options.public_bind_addr {
            let (mut bound, known_as) = (bound.socket(), public[0].socket());
            bound.set_port(if bound.port() == 0 { known_as.port() } else { bound.port() });
            (public, announced) = (vec![bound.into()], Some(known_as));
        }
        let with_any_port = |addrs: &[EntityAddr]| {
            addrs.iter().map(|addr| any_port(addr.socket().ip())).collect::<Vec<_>>()
        };
        let cluster = Some(self.cluster_addrs()?).filter(|addrs| !addrs.is_empty());
        let cluster = cluster.unwrap_or_else(|| with_any_port(&public));
        for addr in public.iter().chain(&cluster) {
            check_reachable(addr.socket().ip(), monitors)?;
        }

        let (nonce, ports) = (fastrand::u32(1..), self.port_range(in_cluster)?);
        let plan = |addrs: &[EntityAddr], has_nonce: bool| {
            let with_nonce = |addr: &EntityAddr| {
                if has_nonce { EntityAddr::new(addr.socket(), nonce) } else { *addr }
            };
            ListenPlan {
                addrs: addrs.iter().map(with_nonce).collect(),
                announced: None,
                ports: ports.clone(),
                has_msgr1: false,
            }
        };
        let has_msgr1 = in_cluster && self.options.ms_bind_msgr1;
        Ok([
            ListenPlan { announced, has_msgr1, ..plan(&public, in_cluster) },
            plan(&cluster, in_cluster),
            plan(&with_any_port(&public), true),
            plan(&with_any_port(&cluster), true),
        ])
    }

    /// A standalone OSD keeps out of Ceph's range unless it is asked to use it, since the ports there
    /// are those that people give to other daemons by hand.
    fn port_range(&self, in_cluster: bool) -> Result<Option<RangeInclusive<u16>>, ConfigError> {
        let (min, max) =
            (self.options.ms_bind_port_min.0 as u16, self.options.ms_bind_port_max.0 as u16);
        if min > max {
            return Err(ConfigError(format!(
                "ms_bind_port_min, {min}, must not be above ms_bind_port_max, {max}"
            )));
        }
        Ok((in_cluster || self.is_any_set(["ms_bind_port_min", "ms_bind_port_max"]))
            .then_some(min..=max))
    }

    fn is_any_set(&self, options: [&str; 2]) -> bool {
        options.iter().any(|option| self.source(option) != Source::Default)
    }

    fn public_addrs(&self) -> Result<Vec<EntityAddr>, NoAddress> {
        let Options { public_addr, public_network, public_network_interface, .. } = &self.options;
        self.addrs_on(*public_addr, ("public_network", public_network), public_network_interface)
    }

    fn cluster_addrs(&self) -> Result<Vec<EntityAddr>, NoAddress> {
        let Options { cluster_addr, cluster_network, cluster_network_interface, .. } =
            &self.options;
        self.addrs_on(
            *cluster_addr,
            ("cluster_network", cluster_network),
            cluster_network_interface,
        )
    }

    /// Returns `given`, or else an address of each family that is turned on and has a network.
    fn addrs_on(
        &self,
        given: Option<EntityAddr>,
        (option, networks): (&str, &[String]),
        names: &[String],
    ) -> Result<Vec<EntityAddr>, NoAddress> {
        if given.is_some() || networks.is_empty() {
            return Ok(given.into_iter().collect());
        }
        let wrong = |why: &str| ConfigError(format!("{option}: {why}"));
        let not_yet = |why| NoAddress::NotYet(format!("{option}: {why}"));
        let parse = |text: &String| {
            text.parse().map_err(|_| wrong(&format!("{text:?} is no network such as 192.0.2.0/24")))
        };
        let networks = networks.iter().map(parse).collect::<Result<Vec<IpNet>, _>>()?;
        let interfaces = interfaces::list(names).map_err(not_yet)?;
        let choose = |networks: &Vec<IpNet>| {
            interfaces::choose(&interfaces, networks).map(any_port).map_err(not_yet)
        };

        let (ipv4, ipv6) =
            networks.iter().partition::<Vec<IpNet>, _>(|network| network.addr().is_ipv4());
        let mut families =
            vec![(self.options.ms_bind_ipv6, ipv6), (self.options.ms_bind_ipv4, ipv4)];
        if self.options.ms_bind_prefer_ipv4 {
            families.reverse();
        }
        families.retain(|(is_on, networks)| *is_on && !networks.is_empty());
        let chosen = match &families[..] {
            [] => {
                Err(wrong("each is of a family that ms_bind_ipv4 or ms_bind_ipv6 turns off").into())
            }
            _ => families.iter().map(|(_, networks)| choose(networks)).collect(),
        };
        // With neither option set, a host that has only IPv6 needs no more than its network.
        match chosen {
            Err(_) if !self.is_any_set(["ms_bind_ipv4", "ms_bind_ipv6"]) => {
                Ok(vec![choose(&networks)?])
            }
            chosen => chosen,
        }
    }
}

fn any_port(ip: IpAddr) -> EntityAddr {
    SocketAddr::new(ip, 0).into()
}

/// Returns the address at which the monitors see this host.
fn addr_towards(monitors: &[EntityAddr]) -> Result<EntityAddr, NoAddress> {
    let found =
        monitors.iter().find_map(|monitor| interfaces::source_towards(monitor.socket()).ok());
    found.map(any_port).ok_or_else(|| {
        NoAddress::NotYet("this host has no route to any monitor: check mon_host".into())
    })
}

/// Refuses an address that would put an OSD into the map which the cluster cannot reach.
fn check_reachable(ip: IpAddr, monitors: &[EntityAddr]) -> Result<(), ConfigError> {
    let is_remote = |monitor: &EntityAddr| {
        let monitor = monitor.socket();
        !monitor.ip().is_loopback()
            && interfaces::source_towards(monitor).is_ok_and(|source| source != monitor.ip())
    };
    let why = match ip {
        _ if ip.is_unspecified() && !monitors.is_empty() => {
            "a cluster needs one address to reach this OSD at"
        }
        _ if ip.is_loopback() && monitors.iter().any(is_remote) => {
            "the cluster's other hosts cannot reach this OSD on loopback"
        }
        _ => return Ok(()),
    };
    Err(ConfigError(format!("{why}: set public_addr or public_network")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plans(options: &[(&str, &str)]) -> Result<[ListenPlan; 4], ConfigError> {
        let mut config = Config::new().with("auth_service_required", "none")?;
        options.iter().try_for_each(|(name, value)| config.set(name, value))?;
        Ok(config.listen_plans(&["127.0.0.1:3300".parse().unwrap()])?)
    }

    #[test]
    fn behind_nat_only_the_public_messenger_has_another_address() {
        let plans =
            plans(&[("public_addr", "192.0.2.1:6800"), ("public_bind_addr", "127.0.0.2")]).unwrap();
        let shown = plans.map(|plan| {
            (plan.addrs[0].socket().to_string(), plan.announced.map(|it| it.to_string()))
        });
        assert_eq!(shown[0], ("127.0.0.2:6800".into(), Some("192.0.2.1:6800".into())));
        assert_eq!(shown[1..], vec![("127.0.0.2:0".into(), None); 3]);
    }

    #[test]
    fn options_that_leave_no_address_are_named() {
        for (options, expected) in [
            (&[("public_network", "127.0.0.1")][..], "is no network such as"),
            (&[("public_network", "127.0.0.0/8"), ("ms_bind_ipv4", "false")], "ms_bind_ipv4"),
            (
                &[("public_network", "127.0.0.0/8"), ("public_network_interface", "none")],
                "no address in",
            ),
            (&[("public_addr", "0.0.0.0")], "needs one address"),
            (&[("ms_bind_port_min", "8000")], "must not be above"),
        ] {
            let error = plans(options).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
