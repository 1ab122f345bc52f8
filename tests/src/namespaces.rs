//! Simulates hosts on a public and a cluster network, with network namespaces.
//!
//! One more namespace is the switch, and has a bridge for each network.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::lab::{shell, succeed};

/// The usual number of hosts.
pub const HOSTS: usize = 3;

/// Each network's name, and the prefix of its /24. Host `n` has the address `prefix.{n + 1}`.
const NETWORKS: [(&str, &str); 2] = [("public", "192.0.2"), ("cluster", "198.51.100")];

/// The namespaces, which are deleted on drop.
pub struct Hosts {
    /// The name of the switch's namespace. Each host's adds its number.
    name: String,
    count: usize,
}

fn enter(namespace: &str) {
    let file = File::open(namespace).unwrap();
    move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

impl Hosts {
    /// Creates the namespaces of [`HOSTS`] hosts, and moves the calling thread into the switch's.
    #[allow(clippy::new_without_default, reason = "this changes the machine")]
    pub fn new() -> Self {
        Self::with_count(HOSTS)
    }

    /// Creates the namespaces of up to 98 hosts, and moves the calling thread into the switch's.
    pub fn with_count(count: usize) -> Self {
        let hosts = Self { name: format!("osd-net-{:08x}", fastrand::u32(..)), count };
        succeed(Command::new("ip").args(["netns", "add", &hosts.name]));
        enter(&hosts.switch_path());
        (0..count).for_each(|host| {
            _ = shell(&format!(
                "ip netns add {0}{host} && ip -n {0}{host} link set lo up",
                hosts.name
            ))
        });
        shell("ip link set lo up");
        for (network, prefix) in NETWORKS {
            shell(&format!(
                "ip link add {network} up type bridge && ip addr add {prefix}.99/24 dev {network}"
            ));
            for host in 0..count {
                let (name, port) = (format!("{}{host}", hosts.name), format!("{network}{host}"));
                shell(&format!(
                    "ip link add {port} up master {network} type veth peer name {network} netns {name} && \
                     ip -n {name} addr add {prefix}.{}/24 dev {network} && ip -n {name} link set {network} up",
                    host + 1
                ));
            }
        }
        hosts
    }

    fn switch_path(&self) -> String {
        format!("/run/netns/{}", self.name)
    }

    /// Returns the file of one host's namespace.
    pub fn path(&self, host: usize) -> String {
        format!("{}{host}", self.switch_path())
    }

    /// Calls `work` with this thread on one host.
    pub fn within<T>(&self, host: usize, work: impl FnOnce() -> T) -> T {
        enter(&self.path(host));
        let result = work();
        enter(&self.switch_path());
        result
    }

    /// Returns shell text that runs its arguments on one host.
    pub fn exec(&self, host: usize) -> String {
        format!("exec ip netns exec {}{host}", self.name)
    }

    /// Runs a line of shell on one host.
    pub fn shell(&self, host: usize, line: &str) -> String {
        succeed(Command::new("ip").args([
            "netns",
            "exec",
            &format!("{}{host}", self.name),
            "sh",
            "-ec",
            line,
        ]))
    }

    /// Applies an nftables rule to the packets that arrive at one host.
    pub fn filter(&self, host: usize, rule: &str) {
        self.shell(host, &input_rule(rule));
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
        (0..self.count).for_each(|it| {
            _ = shell(&format!("ip -n {}{it} link set {network} gso_max_segs 1", self.name))
        });
        shell(&format!(
            "ip link set {network} gso_max_segs 1 mtu 1499 && ip link set {network}{host} mtu {bytes}"
        ));
    }
}

/// Returns the start of an nftables rule that matches the TCP packets on one of a bond's `members`.
pub fn on_one_member_of(members: u32) -> String {
    format!("jhash ip saddr . tcp sport . tcp dport mod {members} seed 7 == 0")
}

/// Returns shell text that applies an nftables rule to arriving packets, in the table `ip wall`.
pub fn input_rule(rule: &str) -> String {
    let chain = "nft add chain ip wall in '{ type filter hook input priority 0; }'";
    format!("nft add table ip wall && {chain} && nft add rule ip wall in '{rule}'")
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in
            (0..self.count).map(|host| format!("{}{host}", self.name)).chain([self.name.clone()])
        {
            let _ = Command::new("ip").args(["netns", "delete", &name]).output();
        }
    }
}
