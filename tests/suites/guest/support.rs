//! The guest's addresses, and the helpers that several test modules share.

use osd_net_rdma::Settings;
use osd_net_rdma::verbs::Libibverbs;
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::shell;
use osd_net_tests::rig::Rig;
use serde_json::Value;

/// The address of `rxe0`, which is on a dummy interface and so reaches only itself.
pub(crate) const RXE0: &str = "192.0.2.1";
/// The address of `rxe1`, which is on the veth interface `va`.
pub(crate) const RXE1: &str = "198.51.100.1";
/// The address of `rxe2`, which is at the other end of that link.
pub(crate) const RXE2: &str = "198.51.100.2";
/// The addresses of `rxe3` and `rxe4`, which are on the veth interfaces `vc` and `vd`.
pub(crate) const RXE3: &str = "198.18.0.1";
pub(crate) const RXE4: &str = "198.18.0.2";

/// The flag that puts a program on the RDMA stack.
pub(crate) const RDMA: &str = "--ms-type async+rdma";

/// Returns a test process that uses the real device with the address `ip`.
pub(crate) fn rig(ip: &str) -> Rig {
    Rig::rdma(ip, Libibverbs, Settings::default())
}

/// Returns a test process at each end of the first link. TCP between them uses loopback.
pub(crate) fn rigs_across_the_link(settings: &Settings) -> [Rig; 2] {
    [(RXE1, "rxe1"), (RXE2, "rxe2")].map(|(ip, device)| {
        Rig::rdma(ip, Libibverbs, Settings { device: Some(device.into()), ..settings.clone() })
    })
}

/// Returns the flags of a daemon that listens on `ip`, with RDMA and without cephx.
pub(crate) fn daemon_flags(ip: &str) -> String {
    format!("{RDMA} --public-addr {ip} --auth-service-required none")
}

/// Returns the first device of the daemon's `rdma status`.
pub(crate) fn device_status(daemon: &Daemon) -> Value {
    daemon.admin("rdma status")["devices"][0].clone()
}

/// Returns the daemon's pinned memory as the kernel counts it, in `VmPin`.
pub(crate) fn pinned_kib(daemon: &Daemon) -> u64 {
    daemon.proc().status().unwrap().vmpin.unwrap()
}

/// While this exists, RoCE packets from `rxe1` to `rxe2` go to a MAC address that nobody has.
///
/// The ports stay up. TCP still works, because it uses loopback between two local addresses.
pub(crate) struct BlockedRdma;

impl BlockedRdma {
    pub(crate) fn new() -> Self {
        shell(&format!("ip neigh replace {RXE2} lladdr 02:00:00:00:00:01 dev va"));
        Self
    }
}

impl Drop for BlockedRdma {
    fn drop(&mut self) {
        shell(&format!("ip neigh del {RXE2} dev va"));
    }
}
