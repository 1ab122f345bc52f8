//! Three hosts on two networks, in namespaces of our own. The calling thread moves to the switch.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::lab::{can_run, shell};

pub const HOSTS: usize = 3;

/// Each network's name, and the start of its addresses.
const NETWORKS: [(&str, &str); 2] = [("public", "192.0.2"), ("cluster", "198.51.100")];

pub struct Hosts(String);

impl Hosts {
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
        (0..HOSTS).for_each(|host| _ = shell(&format!("ip netns add {}{host}", hosts.0)));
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

    /// Shell text that runs its arguments on one host.
    pub fn exec(&self, host: usize) -> String {
        format!("exec ip netns exec {}{host}", self.0)
    }

    /// Unplugs a host at the switch's far side, so that its own link stays up, or plugs it in.
    pub fn plug(&self, host: usize, network: &str, plugged: bool) {
        let master = if plugged { format!("master {network}") } else { "nomaster".into() };
        shell(&format!("ip link set {network}{host} {master}"));
    }

    /// Has the switch drop a host's frames above this size, without a word to anyone.
    pub fn limit_frames(&self, host: usize, network: &str, bytes: usize) {
        // Or the kernel would pass a whole burst as one frame, whatever its size.
        // A bridge whose MTU was set keeps it, instead of following its ports.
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
