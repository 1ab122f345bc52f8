//! Chooses the device, port and GID for a local IP address.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use osd_net_msgr::Error;

use super::settings::Settings;
use crate::verbs::{AhAttr, Gid, Port, PortKind};

const MIN_MTU: u16 = 256;

/// One port of a device together with one of its GIDs: the local end of a QP's path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortGid {
    /// The device's name.
    pub device: String,
    /// The port number.
    pub port: u8,
    /// The source GID.
    pub gid: Gid,
    kind: PortKind,
    pub(crate) lid: u16,
    /// The port's active MTU in bytes.
    pub(crate) mtu: u16,
}

impl PortGid {
    /// Chooses the port and GID for links whose local address is `local`.
    ///
    /// Only ports and GIDs that `settings` allow are considered. Among those, the order of
    /// preference is: a match with `local`, an active port, RoCE v2, an IPv4 GID, and then the
    /// order of `ports`.
    ///
    /// # Errors
    /// Fails if nothing matches or the best port is down. The text tells an operator what to do.
    pub fn choose(ports: &[Port], local: IpAddr, settings: &Settings) -> Result<Self, String> {
        let allowed: Vec<_> = ports
            .iter()
            .filter(|port| settings.device.as_ref().is_none_or(|name| *name == port.device))
            .filter(|port| settings.port.is_none_or(|number| number == port.number))
            .collect();
        if allowed.is_empty() {
            return Err(no_such_port(ports));
        }
        if allowed.iter().all(|port| port.kind == PortKind::Iwarp) {
            return Err("iWARP is not supported: use a RoCE or InfiniBand device".into());
        }
        // A loopback or wildcard address belongs to no card, and a setting overrides the address.
        let match_is_optional = local.is_loopback()
            || local.is_unspecified()
            || settings.device.is_some()
            || settings.gid_index.is_some();
        let is_allowed_gid = |gid: &&Gid| settings.gid_index.is_none_or(|index| index == gid.index);
        let best = allowed
            .iter()
            .filter(|port| port.kind != PortKind::Iwarp)
            .flat_map(|port| port.gids.iter().filter(is_allowed_gid).map(move |gid| (*port, *gid)))
            .map(|(port, gid)| (port, gid, gid_matches(port, gid, local)))
            .filter(|(_, _, matches)| *matches || match_is_optional)
            .min_by_key(|(port, gid, matches)| {
                (!matches, !port.active, !gid.roce_v2, gid.value.to_ipv4_mapped().is_none())
            });
        match best {
            Some((port, gid, _)) if port.active => Ok(Self::new(port, gid)),
            Some((port, ..)) => Err(port_is_down(port)),
            None => Err(match allowed.iter().find(|port| !port.active) {
                // A RoCE port loses its GIDs when it goes down, so this may be the port meant.
                Some(port) => {
                    format!("no RDMA port has the address {local}, and {}", port_is_down(port))
                }
                None => format!(
                    "no RDMA port has the address {local}: use an address that `ibv_devinfo -v` \
                     lists as a GID, or set ms_async_rdma_device_name"
                ),
            }),
        }
    }

    fn new(port: &Port, gid: Gid) -> Self {
        let Port { number, kind, lid, mtu, .. } = *port;
        Self { device: port.device.clone(), port: number, kind, gid, lid, mtu }
    }

    /// Returns whether `ports` shows this port as active, with the same LID and GID entry.
    pub(super) fn is_active_in(&self, ports: &[Port]) -> bool {
        ports.iter().any(|port| {
            (&port.device, port.number, port.lid) == (&self.device, self.port, self.lid)
                && port.active
                && port.gids.contains(&self.gid)
        })
    }

    /// Returns the wire code of this GID's network: 0 for InfiniBand, or else the RoCE version.
    pub(crate) fn network_type(&self) -> u8 {
        if self.kind == PortKind::Roce { 1 + u8::from(self.gid.roce_v2) } else { 0 }
    }

    /// Checks that a peer is on the same type of network, and that its MTU is a valid one.
    pub(crate) fn check_peer(&self, network_type: u8, mtu: u16) -> Result<(), Error> {
        if network_type != self.network_type() {
            let advice = "use InfiniBand on both, or the same version of RoCE";
            Err(Error::Rdma(format!(
                "the two sides are on different kinds of RDMA network: {advice}"
            )))
        } else if mtu < MIN_MTU || !mtu.is_power_of_two() {
            Err(Error::Protocol("an RDMA endpoint has an impossible MTU".into()))
        } else {
            Ok(())
        }
    }

    /// Returns the address vector from this port and GID to a peer's.
    pub(crate) fn ah_attr(&self, dgid: Ipv6Addr, dlid: u16, settings: &Settings) -> AhAttr {
        AhAttr {
            port_num: self.port,
            sgid_index: self.gid.index,
            sl: settings.service_level,
            traffic_class: settings.traffic_class,
            dgid,
            dlid,
        }
    }

    /// Returns the error for an address vector that the device could not resolve.
    pub(crate) fn no_path_error(&self, ah_attr: &AhAttr, cause: &io::Error) -> Error {
        let (name, gid) = (&self.device, ah_attr.dgid.to_canonical());
        Error::Rdma(format!("{name} finds no path to {gid} ({cause}): check the routes"))
    }
}

/// Returns whether `gid` is the right source GID for the IP address `local`.
///
/// A RoCE GID is itself an IP address. An InfiniBand GID ends with the port GUID, and so does the
/// link-layer address of the port's IPoIB interface. InfiniBand is also used without IPoIB, beside
/// Ethernet, so an address that is not on an IPoIB interface matches any InfiniBand port.
fn gid_matches(port: &Port, gid: Gid, local: IpAddr) -> bool {
    match port.kind {
        PortKind::InfiniBand => {
            ipoib_guid(local).is_none_or(|guid| guid == gid.value.octets()[8..])
        }
        _ => gid.value.to_canonical() == local,
    }
}

/// Returns the port GUID of the interface that has the address `local`, if it is an IPoIB one.
fn ipoib_guid(local: IpAddr) -> Option<[u8; 8]> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let name = &interfaces.iter().find(|interface| interface.ip() == local)?.name;
    parse_ipoib_guid(&std::fs::read_to_string(format!("/sys/class/net/{name}/address")).ok()?)
}

/// Returns the last 8 bytes of a link-layer address that has IPoIB's length of 20 bytes.
fn parse_ipoib_guid(link_address: &str) -> Option<[u8; 8]> {
    let bytes = link_address.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
    let bytes: [u8; 20] = bytes.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    bytes.last_chunk().copied()
}

fn port_is_down(port: &Port) -> String {
    format!("port {} of {} is down: check the cable and `rdma link`", port.number, port.device)
}

fn no_such_port(ports: &[Port]) -> String {
    if ports.is_empty() {
        return "there is no RDMA device: load the card's driver and install ibverbs-providers, \
                or set ms_type to async+posix"
            .into();
    }
    let known: Vec<_> =
        ports.iter().map(|port| format!("{} port {}", port.device, port.number)).collect();
    format!(
        "ms_async_rdma_device_name and ms_async_rdma_port_num fit no port: this host has {}",
        known.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, kind: PortKind, gids: &[(&str, bool)]) -> Port {
        let gids = gids.iter().zip(0..).map(|((text, roce_v2), index)| Gid {
            index,
            value: text.parse().unwrap(),
            roce_v2: *roce_v2,
        });
        Port {
            device: device.into(),
            number: 1,
            kind,
            active: true,
            mtu: 1024,
            lid: 0,
            gids: gids.collect(),
        }
    }

    fn two_cards() -> Vec<Port> {
        let gids = |ip| [("fe80::1", false), ("fe80::1", true), (ip, false), (ip, true)];
        vec![
            port("a", PortKind::Roce, &gids("::ffff:192.0.2.1")),
            port("b", PortKind::Roce, &gids("2001:db8::1")),
        ]
    }

    fn choose(ports: &[Port], local: &str, settings: &Settings) -> Result<(String, u8), String> {
        PortGid::choose(ports, local.parse().unwrap(), settings)
            .map(|chosen| (chosen.device, chosen.gid.index))
    }

    #[test]
    fn the_address_picks_the_card_and_its_roce_v2_gid() {
        for (local, device) in [("192.0.2.1", "a"), ("2001:db8::1", "b"), ("127.0.0.1", "a")] {
            assert_eq!(choose(&two_cards(), local, &Settings::default()), Ok((device.into(), 3)));
        }
    }

    #[test]
    fn settings_override_the_address() {
        let settings =
            Settings { device: Some("b".into()), gid_index: Some(2), ..Settings::default() };
        assert_eq!(choose(&two_cards(), "192.0.2.1", &settings), Ok(("b".into(), 2)));
    }

    #[test]
    fn infiniband_serves_an_ethernet_address_and_ipoib_names_its_port() {
        let ports = [port("ib", PortKind::InfiniBand, &[("fe80::2:c903:1:2345", false)])];
        assert_eq!(choose(&ports, "192.0.2.9", &Settings::default()), Ok(("ib".into(), 0)));
        let link_address = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:23:45\n";
        assert_eq!(parse_ipoib_guid(link_address).unwrap(), ports[0].gids[0].value.octets()[8..]);
        assert_eq!(parse_ipoib_guid("52:54:00:12:34:56\n"), None);
    }

    #[test]
    fn each_error_names_what_is_missing() {
        let defaults = Settings::default();
        let down = vec![Port { active: false, ..two_cards().remove(0) }];
        let misnamed = Settings { device: Some("c".into()), ..Settings::default() };
        for (ports, local, settings, hint) in [
            (vec![], "192.0.2.1", &defaults, "no RDMA device"),
            (two_cards(), "192.0.2.7", &defaults, "no RDMA port has the address 192.0.2.7"),
            (two_cards(), "192.0.2.1", &misnamed, "a port 1, b port 1"),
            (down, "192.0.2.1", &defaults, "port 1 of a is down"),
            (
                vec![port("w", PortKind::Iwarp, &[])],
                "192.0.2.1",
                &defaults,
                "iWARP is not supported",
            ),
        ] {
            let advice = choose(&ports, local, settings).unwrap_err();
            assert!(advice.contains(hint), "{advice}");
        }
    }
}
