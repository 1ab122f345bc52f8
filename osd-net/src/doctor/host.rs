use std::io;
use std::path::Path;

use osd_net_rdma::Site;
use osd_net_rdma::verbs::{Libibverbs, Port, PortKind, Verbs};
use rustix::fs::Access;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::{Finding, Verdict, without_rdma};
use crate::Config;

const DEVICES: &str = "/sys/class/infiniband";
const LARGEST_MTU: u16 = 4096;

/// A device needs 1 MiB, and pins three quarters of the limit.
const LEAST_MEMLOCK: u64 = 1400 << 10;

pub(super) fn examine(config: &Config) -> Vec<Finding> {
    let lack = without_rdma(config);
    let mut findings = Vec::from_iter(permissions(lack));
    let ports = match Libibverbs.ports() {
        Ok(ports) if !ports.is_empty() => ports,
        listed => {
            findings.push(no_device(listed.err(), lack));
            return findings;
        }
    };
    let others_serve = ports.iter().any(|port| port.active);
    findings.extend(
        ports.iter().flat_map(|it| port(it, if others_serve { Verdict::Warning } else { lack })),
    );

    let addrs = [("public", config.public_addr()), ("cluster", config.cluster_addr())];
    for (network, addr) in addrs {
        let choose = |addr: crate::EntityAddr| {
            Site::choose(&ports, addr.socket().ip(), &config.rdma_settings())
        };
        findings.push(match addr.map_err(|error| error.to_string()).and_then(choose) {
            Ok(Site { device, port, gid, .. }) => {
                let (index, value) = (gid.index, gid.value.to_canonical());
                Finding::ok(
                    "gid",
                    format!(
                        "the {network} network uses {device} port {port}, GID {index} ({value})"
                    ),
                )
            }
            Err(why) => Finding::bad(
                "gid",
                lack,
                format!("the {network} network: {why}"),
                "ibv_devinfo -v | grep GID",
            ),
        });
    }
    findings.push(memlock(config.options.ms_async_rdma_pinned_bytes.0, lack));
    findings
}

fn files_in(folder: &str) -> impl Iterator<Item = std::path::PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn permissions(lack: Verdict) -> Option<Finding> {
    let files: Vec<_> =
        files_in("/dev/infiniband").filter(|it| it.to_string_lossy().contains("uverbs")).collect();
    match files
        .iter()
        .find(|it| rustix::fs::access(*it, Access::READ_OK | Access::WRITE_OK).is_err())
    {
        Some(file) => {
            let detail = format!("this user cannot open {}", file.display());
            Some(Finding::bad(
                "permissions",
                lack,
                detail,
                "sudo chmod 0666 /dev/infiniband/uverbs*",
            ))
        }
        None => {
            files.first().map(|_| Finding::ok("permissions", "this user can open every device"))
        }
    }
}

fn no_device(error: Option<io::Error>, lack: Verdict) -> Finding {
    let (detail, fix) = match (files_in(DEVICES).count(), files_in("/dev/infiniband").count()) {
        (0, _) => (
            "there is no RDMA device: load the card's driver, or use Soft-RoCE".into(),
            "sudo modprobe mlx5_ib    # or: sudo rdma link add rxe0 type rxe netdev eth0",
        ),
        (_, 0) => (
            "the kernel has an RDMA device, but offers it to no program".into(),
            "sudo modprobe ib_uverbs",
        ),
        _ => (
            format!(
                "no RDMA device can be opened: {}",
                error.map_or("no library serves it".into(), |it| it.to_string())
            ),
            "sudo apt install ibverbs-providers    # if the permissions are right",
        ),
    };
    Finding::bad("device", lack, detail, fix)
}

fn port(port: &Port, when_down: Verdict) -> Vec<Finding> {
    let Port { device, number, kind, mtu, .. } = port;
    let (name, folder) = (format!("{device} port {number}"), Path::new(DEVICES).join(device));
    let interface =
        [folder.join(format!("ports/{number}/gid_attrs/ndevs/0")), folder.join("parent")]
            .iter()
            .find_map(|file| Some(std::fs::read_to_string(file).ok()?.trim().to_owned()))
            .unwrap_or("INTERFACE".into());
    match (kind, port.active) {
        (PortKind::Iwarp, _) => {
            vec![Finding::bad(
                "port",
                when_down,
                format!("{name} is iWARP, which is not supported"),
                "rdma link",
            )]
        }
        (PortKind::Roce, false) => {
            let fix = format!("sudo ip link set {interface} up    # and check the cable");
            vec![Finding::bad("port", when_down, format!("{name} is down"), fix)]
        }
        (PortKind::InfiniBand, false) => {
            let fix = "sudo systemctl start opensm    # if the fabric has no subnet manager; and check the cable";
            vec![Finding::bad("port", when_down, format!("{name} is down"), fix)]
        }
        (_, true) => {
            let mtu = match (kind, format!("{name} has an MTU of {mtu}")) {
                (PortKind::Roce, detail) if *mtu < LARGEST_MTU => {
                    let fix = format!(
                        "sudo ip link set {interface} mtu 9000    # on every host and switch"
                    );
                    Finding::bad(
                        "mtu",
                        Verdict::Warning,
                        format!("{detail}; {LARGEST_MTU} is faster"),
                        fix,
                    )
                }
                (_, detail) => Finding::ok("mtu", detail),
            };
            vec![
                Finding::ok("port", format!("{name} is up, on {kind:?}").replace("Roce", "RoCE")),
                mtu,
            ]
        }
    }
}

fn memlock(wanted: u64, lack: Verdict) -> Finding {
    let is_exempt = rustix::thread::capabilities(None)
        .is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let Some(limit) =
        getrlimit(Resource::Memlock).current.filter(|it| !is_exempt && *it / 4 * 3 < wanted)
    else {
        return Finding::ok(
            "memlock",
            format!("this user may pin {} MiB for a device", wanted >> 20),
        );
    };
    let (verdict, result) = if limit < LEAST_MEMLOCK {
        (lack, "too low for RDMA")
    } else {
        (Verdict::Warning, "too low for the full budget")
    };
    let detail = format!(
        "memlock is {} KiB, {result}: a device should pin {} MiB",
        limit >> 10,
        wanted >> 20
    );
    Finding::bad(
        "memlock",
        verdict,
        detail,
        "ulimit -l unlimited    # under systemd: LimitMEMLOCK=infinity",
    )
}
