//! Finds the device, port and GID for a local address.

use std::net::IpAddr;

use osd_net_msgr::Error;

use crate::Settings;
use crate::verbs::{Gid, PairAddr, Port, PortKind, Route};

/// Where a queue pair sits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Site {
    pub device: String,
    pub port: u8,
    pub kind: PortKind,
    pub gid: Gid,
    pub lid: u16,
    pub mtu: u16,
}

impl Site {
    /// The best site for links on `local`, or what to do about there being none.
    pub fn choose(ports: &[Port], local: IpAddr, settings: &Settings) -> Result<Self, String> {
        let named: Vec<_> = ports
            .iter()
            .filter(|port| settings.device.as_ref().is_none_or(|name| *name == port.device))
            .filter(|port| settings.port.is_none_or(|number| number == port.number))
            .collect();
        if named.is_empty() {
            return Err(no_such_port(ports));
        }
        if named.iter().all(|port| port.kind == PortKind::Iwarp) {
            return Err("iWARP is not supported: use a RoCE or InfiniBand device".into());
        }
        // Loopback names no card, and a setting overrules the address.
        let any_will_do = local.is_loopback()
            || local.is_unspecified()
            || settings.device.is_some()
            || settings.gid_index.is_some();
        let candidates =
            named.iter().filter(|port| port.kind != PortKind::Iwarp).flat_map(|port| {
                let wanted = |gid: &&Gid| settings.gid_index.is_none_or(|index| index == gid.index);
                port.gids.iter().filter(wanted).map(move |gid| (*port, *gid))
            });
        let best = candidates
            .map(|(port, gid)| (port, gid, serves(port, gid, local)))
            .filter(|(_, _, serves)| *serves || any_will_do)
            .min_by_key(|(port, gid, serves)| {
                (!serves, !port.active, !gid.roce_v2, gid.value.to_ipv4_mapped().is_none())
            });
        match best {
            Some((port, gid, _)) if port.active => Ok(Self::new(port, gid)),
            Some((port, ..)) => Err(port_is_down(port)),
            None => Err(match named.iter().find(|port| !port.active) {
                // A RoCE port that is down has lost its addresses.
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

    /// Whether its port is still up, with the same addresses.
    pub fn is_among(&self, ports: &[Port]) -> bool {
        ports.iter().any(|port| {
            (&port.device, port.number, port.lid) == (&self.device, self.port, self.lid)
                && port.active
                && port.gids.contains(&self.gid)
        })
    }

    /// Checks what a peer says of its own site.
    pub fn check_peer(&self, roce_version: u8, mtu: u16) -> Result<(), Error> {
        if roce_version != self.roce_version() {
            let advice = "use InfiniBand on both, or the same version of RoCE";
            Err(Error::Rdma(format!(
                "the two sides are on different kinds of RDMA network: {advice}"
            )))
        } else if mtu < 256 || !mtu.is_power_of_two() {
            Err(Error::Protocol("an RDMA endpoint has an impossible MTU".into()))
        } else {
            Ok(())
        }
    }

    /// The route to `peer` for plain SENDs, at this port's own MTU.
    pub fn route_to(&self, peer: PairAddr, settings: &Settings) -> Route {
        Route {
            port: self.port,
            gid_index: self.gid.index,
            service_level: settings.service_level,
            traffic_class: settings.traffic_class,
            mtu: self.mtu,
            first_psn: 0,
            reads: 0,
            waits_for_buffers: false,
            peer,
        }
    }

    pub(crate) fn no_path(&self, route: &Route, cause: &std::io::Error) -> Error {
        let (name, gid) = (&self.device, route.peer.gid.to_canonical());
        Error::Rdma(format!("{name} finds no path to {gid} ({cause}): check the routes"))
    }

    /// 0 on InfiniBand.
    pub fn roce_version(&self) -> u8 {
        if self.kind == PortKind::Roce { 1 + u8::from(self.gid.roce_v2) } else { 0 }
    }
}

/// A RoCE GID is an IP address. An InfiniBand GID ends the hardware address of its IPoIB interface.
fn serves(port: &Port, gid: Gid, local: IpAddr) -> bool {
    match port.kind {
        PortKind::InfiniBand => {
            ipoib_guid(local).is_none_or(|guid| guid == gid.value.octets()[8..])
        }
        _ => gid.value.to_canonical() == local,
    }
}

/// The port GUID of the IPoIB interface that has this address. An InfiniBand fabric is also used
/// without IPoIB, beside Ethernet, and then any port will do.
fn ipoib_guid(local: IpAddr) -> Option<[u8; 8]> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let name = &interfaces.iter().find(|interface| interface.ip() == local)?.name;
    parse_ipoib_guid(&std::fs::read_to_string(format!("/sys/class/net/{name}/address")).ok()?)
}

fn parse_ipoib_guid(hardware_address: &str) -> Option<[u8; 8]> {
    let bytes = hardware_address.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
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
        Site::choose(ports, local.parse().unwrap(), settings)
            .map(|site| (site.device, site.gid.index))
    }

    #[test]
    fn the_address_picks_the_card_and_its_roce_v2_gid() {
        for (local, device) in [("192.0.2.1", "a"), ("2001:db8::1", "b"), ("127.0.0.1", "a")] {
            assert_eq!(choose(&two_cards(), local, &Settings::default()), Ok((device.into(), 3)));
        }
    }

    #[test]
    fn settings_overrule_the_address() {
        let settings =
            Settings { device: Some("b".into()), gid_index: Some(2), ..Settings::default() };
        assert_eq!(choose(&two_cards(), "192.0.2.1", &settings), Ok(("b".into(), 2)));
    }

    #[test]
    fn infiniband_serves_an_ethernet_address_and_ipoib_names_its_port() {
        let ports = [port("ib", PortKind::InfiniBand, &[("fe80::2:c903:1:2345", false)])];
        assert_eq!(choose(&ports, "192.0.2.9", &Settings::default()), Ok(("ib".into(), 0)));
        let hardware = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:23:45\n";
        assert_eq!(parse_ipoib_guid(hardware).unwrap(), ports[0].gids[0].value.octets()[8..]);
        assert_eq!(parse_ipoib_guid("52:54:00:12:34:56\n"), None);
    }

    #[test]
    fn each_lack_is_named() {
        let any = Settings::default();
        let down = vec![Port { active: false, ..two_cards().remove(0) }];
        let misnamed = Settings { device: Some("c".into()), ..Settings::default() };
        for (ports, local, settings, hint) in [
            (vec![], "192.0.2.1", &any, "no RDMA device"),
            (two_cards(), "192.0.2.7", &any, "no RDMA port has the address 192.0.2.7"),
            (two_cards(), "192.0.2.1", &misnamed, "a port 1, b port 1"),
            (down, "192.0.2.1", &any, "port 1 of a is down"),
            (vec![port("w", PortKind::Iwarp, &[])], "192.0.2.1", &any, "iWARP is not supported"),
        ] {
            let advice = choose(&ports, local, settings).unwrap_err();
            assert!(advice.contains(hint), "{advice}");
        }
    }
}
