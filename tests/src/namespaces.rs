//! Simulates three hosts on a public and a cluster network, with network namespaces.
//!
//! A fourth namespace is the switch, and has a bridge for each network.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::lab::{can_run, shell, succeed};

pub const HOSTS: usize = 3;

/// Each network's name, and the prefix of its /24. Host `n` has the address `prefix.{n + 1}`.
const NETWORKS: [(&str, &str); 2] = [("public", "192.0.2"), ("cluster", "198.51.100")];

/// The namespaces, which are deleted on drop. The field is the name of the switch's namespace.
pub struct Hosts(String);

impl Hosts {
    /// Creates the namespaces, and moves the calling thread into the switch's. Returns `None`,
    /// through [`can_run`], if namespaces cannot be created.
    pub fn new() -> Option<Self> {
        let hosts = Self(format!("osd-net-{:08x}", fastrand::u32(..)));
        let made = Command::new("ip").args(["netns", "add", &hosts.0]).output();
        if !can_run(
            made.is_ok_and(|it| it.status.success()),
            "this needs root and iproute2, for namespaces",
        ) {
            return None;
        }
        let switch = File::open(format!("/run/netns/{}", hosts.0)).unwrap();
        move_into_link_name_space(switch.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        (0..HOSTS).for_each(|host| {
            _ = shell(&format!("ip netns add {0}{host} && ip -n {0}{host} link set lo up", hosts.0))
        });
        shell("ip link set lo up");
        for (network, prefix) in NETWORKS {
            shell(&format!(
                "ip link add {network} up type bridge && ip addr add {prefix}.99/24 dev {network}"
            ));
            for host in 0..HOSTS {
                let (name, port) = (format!("{}{host}", hosts.0), format!("{network}{host}"));
                shell(&format!(
                    "ip link add {port} up master {network} type veth peer name {network} netns {name} && \
                     ip -n {name} addr add {prefix}.{}/24 dev {network} && ip -n {name} link set {network} up",
                    host + 1
                ));
            }
        }
        Some(hosts)
    }

    /// Returns shell text that runs its arguments on one host.
    pub fn exec(&self, host: usize) -> String {
        format!("exec ip netns exec {}{host}", self.0)
    }

    /// Runs a line of shell on one host.
    pub fn shell(&self, host: usize, line: &str) -> String {
        succeed(Command::new("ip").args([
            "netns",
            "exec",
            &format!("{}{host}", self.0),
            "sh",
            "-ec",
            line,
        ]))
    }

    /// Connects a host to a network, or cuts it off. The cut is inside the switch, so the host's
    /// own link stays up.
    pub fn plug(&self, host: usize, network: &str, plugged: bool) {
        let master = if plugged { format!("master {network}") } else { "nomaster".into() };
        shell(&format!("ip link set {network}{host} {master}"));
    }

    /// Makes the switch silently drop a host's Ethernet frames that are larger than `bytes`.
    pub fn limit_frames(&self, host: usize, network: &str, bytes: usize) {
        // GSO must be off, or the kernel would pass a whole burst as one frame, whatever its size.
        // The bridge's MTU is set so that it does not follow the MTU of its ports.
        (0..HOSTS).for_each(|it| {
            _ = shell(&format!("ip -n {}{it} link set {network} gso_max_segs 1", self.0))
        });
        shell(&format!(
            "ip link set {network} gso_max_segs 1 mtu 1499 && ip link set {network}{host} mtu {bytes}"
        ));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in (0..HOSTS).map(|host| format!("{}{host}", self.0)).chain([self.0.clone()]) {
            let _ = Command::new("ip").args(["netns", "delete", &name]).output();
        }
    }
}
