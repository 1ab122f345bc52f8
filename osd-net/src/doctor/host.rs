//! Checks this host's RDMA set-up.
//!
//! Each check takes a `severity`, which is its verdict for a problem that rules RDMA out.

use std::io;
use std::path::{Path, PathBuf};

use osd_net_rdma::PortGid;
use osd_net_rdma::verbs::{Libibverbs, Port, PortKind, Verbs};
use rustix::fs::Access;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::finding::{Finding, Verdict};
use crate::EntityAddr;
use crate::config::{Config, ConfigError};

const SYSFS_DEVICES: &str = "/sys/class/infiniband";
const DEVICE_NODES: &str = "/dev/infiniband";

/// The largest MTU that InfiniBand and RoCE define.
const MAX_MTU: u16 = 4096;

/// The lowest `RLIMIT_MEMLOCK` that allows RDMA. A device needs 1 MiB, and pins at most three
/// quarters of the limit.
const MIN_MEMLOCK: u64 = 1400 << 10;

pub(super) fn examine(config: &Config) -> Vec<Finding> {
    let severity = Verdict::without_rdma(config);
    let mut findings = Vec::from_iter(check_permissions(severity));
    let ports = match Libibverbs.ports() {
        Ok(ports) if !ports.is_empty() => ports,
        listed => {
            findings.push(explain_missing_device(listed.err(), severity));
            return findings;
        }
    };
    // One active port is enough, so the others then only get a warning.
    let port_severity =
        if ports.iter().any(|port| port.active) { Verdict::Warning } else { severity };
    findings.extend(ports.iter().flat_map(|port| check_port(port, port_severity)));
    for (network, addr) in [("public", config.public_addr()), ("cluster", config.cluster_addr())] {
        findings.push(check_gid(config, &ports, network, addr, severity));
    }
    findings.push(check_memlock(config.options.ms_async_rdma_pinned_bytes.0, severity));
    findings
}

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Checks that this user can open every uverbs device. Returns `None` if there are none.
fn check_permissions(severity: Verdict) -> Option<Finding> {
    let nodes: Vec<_> =
        files_in(DEVICE_NODES).filter(|node| node.to_string_lossy().contains("uverbs")).collect();
    let is_denied =
        |node: &&PathBuf| rustix::fs::access(*node, Access::READ_OK | Access::WRITE_OK).is_err();
    match nodes.iter().find(is_denied) {
        Some(node) => {
            let detail = format!("this user cannot open {}", node.display());
            let fix = "sudo chmod 0666 /dev/infiniband/uverbs*";
            Some(Finding::problem("permissions", severity, detail, fix))
        }
        None if nodes.is_empty() => None,
        None => Some(Finding::ok("permissions", "this user can open every device")),
    }
}

/// Works out which part is missing: the kernel's driver, `ib_uverbs`, or the provider library.
fn explain_missing_device(error: Option<io::Error>, severity: Verdict) -> Finding {
    let (detail, fix) = match (files_in(SYSFS_DEVICES).count(), files_in(DEVICE_NODES).count()) {
        (0, _) => (
            "there is no RDMA device: load the card's driver, or use Soft-RoCE".into(),
            "sudo modprobe mlx5_ib    # or: sudo rdma link add rxe0 type rxe netdev eth0",
        ),
        (_, 0) => (
            "the kernel has an RDMA device, but offers it to no program".into(),
            "sudo modprobe ib_uverbs",
        ),
        _ => {
            let why = error.map_or("no library serves it".into(), |error| error.to_string());
            let fix = "sudo apt install ibverbs-providers    # if the permissions are right";
            (format!("no RDMA device can be opened: {why}"), fix)
        }
    };
    Finding::problem("device", severity, detail, fix)
}

/// Checks a port's link layer and state and, if the port is usable, its MTU.
fn check_port(port: &Port, severity: Verdict) -> Vec<Finding> {
    let name = format!("{} port {}", port.device, port.number);
    let (problem, fix) = match (&port.kind, port.active) {
        (PortKind::Iwarp, _) => ("is iWARP, which is not supported", "rdma link".into()),
        (PortKind::Roce, false) => {
            ("is down", format!("sudo ip link set {} up    # and check the cable", netdev(port)))
        }
        (PortKind::InfiniBand, false) => {
            let advice = "if the fabric has no subnet manager; and check the cable";
            ("is down", format!("sudo systemctl start opensm    # {advice}"))
        }
        (kind, true) => {
            let link_layer = if matches!(kind, PortKind::Roce) { "RoCE" } else { "InfiniBand" };
            let is_up = Finding::ok("port", format!("{name} is up, on {link_layer}"));
            return vec![is_up, check_mtu(port, &name)];
        }
    };
    vec![Finding::problem("port", severity, format!("{name} {problem}"), fix)]
}

/// A RoCE port's MTU follows from its Ethernet interface's, so jumbo frames can raise it.
fn check_mtu(port: &Port, name: &str) -> Finding {
    let detail = format!("{name} has an MTU of {}", port.mtu);
    if !matches!(port.kind, PortKind::Roce) || port.mtu >= MAX_MTU {
        return Finding::ok("mtu", detail);
    }
    let fix = format!("sudo ip link set {} mtu 9000    # on every host and switch", netdev(port));
    Finding::problem("mtu", Verdict::Warning, format!("{detail}; {MAX_MTU} is faster"), fix)
}

/// Returns the name of a RoCE port's network interface, or a placeholder if sysfs lacks it.
fn netdev(port: &Port) -> String {
    let device = Path::new(SYSFS_DEVICES).join(&port.device);
    [device.join(format!("ports/{}/gid_attrs/ndevs/0", port.number)), device.join("parent")]
        .iter()
        .find_map(|file| Some(std::fs::read_to_string(file).ok()?.trim().to_owned()))
        .unwrap_or("INTERFACE".into())
}

/// Checks that a port and a GID can be chosen for a network's address, as a connection would.
fn check_gid(
    config: &Config,
    ports: &[Port],
    network: &str,
    addr: Result<EntityAddr, ConfigError>,
    severity: Verdict,
) -> Finding {
    let choose =
        |addr: EntityAddr| PortGid::choose(ports, addr.socket().ip(), &config.rdma_settings());
    match addr.map_err(|error| error.to_string()).and_then(choose) {
        Ok(PortGid { device, port, gid, .. }) => {
            let gid = format!("GID {} ({})", gid.index, gid.value.to_canonical());
            Finding::ok("gid", format!("the {network} network uses {device} port {port}, {gid}"))
        }
        Err(why) => {
            let detail = format!("the {network} network: {why}");
            Finding::problem("gid", severity, detail, "ibv_devinfo -v | grep GID")
        }
    }
}

/// Checks that `RLIMIT_MEMLOCK` lets a device pin `pinned_bytes`. `CAP_IPC_LOCK` lifts the limit.
fn check_memlock(pinned_bytes: u64, severity: Verdict) -> Finding {
    let is_exempt = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let is_too_low = |limit: &u64| !is_exempt && limit / 4 * 3 < pinned_bytes;
    let pinned_mib = pinned_bytes >> 20;
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(is_too_low) else {
        return Finding::ok("memlock", format!("this user may pin {pinned_mib} MiB for a device"));
    };
    let (verdict, effect) = if limit < MIN_MEMLOCK {
        (severity, "too low for RDMA")
    } else {
        (Verdict::Warning, "too low for the full budget")
    };
    let detail =
        format!("memlock is {} KiB, {effect}: a device should pin {pinned_mib} MiB", limit >> 10);
    let fix = "ulimit -l unlimited    # under systemd: LimitMEMLOCK=infinity";
    Finding::problem("memlock", verdict, detail, fix)
}
