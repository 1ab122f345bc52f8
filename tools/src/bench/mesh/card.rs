//! Finds the speed of the card that has one of this host's addresses.

use std::net::IpAddr;
use std::path::Path;

/// One connection may not reach more than this many Mbit/s on a faster card, since it has one core.
const MAX_EXPECTED_MBITS: f64 = 8000.0;

/// A bridge on a VLAN on a bond is three deep.
const MAX_DEPTH: usize = 6;

/// Returns the bytes per second that one connection from this address should reach, if it is on a real card.
pub(super) fn promised_rate(ip: IpAddr) -> Option<f64> {
    let interface = if_addrs::get_if_addrs().ok()?.into_iter().find(|it| it.ip() == ip)?;
    // An address may have a label, as in `eth0:1`.
    let folder = Path::new("/sys/class/net").join(interface.name.split(':').next()?);
    // A process that has only entered a network namespace still has the sysfs of its old one.
    let is_ours = read_number(&folder, "ifindex") == interface.index.map(f64::from);
    Some(megabits(&folder, MAX_DEPTH).filter(|_| is_ours)?.min(MAX_EXPECTED_MBITS) * 1e6 / 8.0)
}

/// Returns a card's speed. Under a bond, a VLAN or a bridge it is that of the slowest card, since a flow takes only
/// one. A virtual interface with no card under it has none, whatever it claims.
fn megabits(interface: &Path, depth: usize) -> Option<f64> {
    if interface.join("device").exists() {
        return read_number(interface, "speed").filter(|speed| *speed > 0.0);
    }
    let entries = std::fs::read_dir(interface).ok()?.flatten();
    let lower = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"lower_"));
    lower.filter_map(|it| megabits(&it.path(), depth.checked_sub(1)?)).reduce(f64::min)
}

fn read_number(folder: &Path, file: &str) -> Option<f64> {
    std::fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bond_has_its_slowest_working_card_and_a_virtual_interface_has_no_speed() {
        let sysfs = tempfile::tempdir().unwrap();
        for (interface, speed, is_card) in [
            ("vlan", "35000", false),
            ("vlan/lower_bond", "35000", false),
            ("vlan/lower_bond/lower_a", "25000", true),
            ("vlan/lower_bond/lower_b", "10000", true),
            ("vlan/lower_bond/lower_c", "-1", true),
            ("veth", "10000", false),
        ] {
            let folder = sysfs.path().join(interface);
            std::fs::create_dir_all(folder.join(if is_card { "device" } else { "" })).unwrap();
            std::fs::write(folder.join("speed"), format!("{speed}\n")).unwrap();
        }
        let speeds = ["vlan", "veth"].map(|name| megabits(&sysfs.path().join(name), MAX_DEPTH));
        assert_eq!(speeds, [Some(10000.0), None]);
    }
}
