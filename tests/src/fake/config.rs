//! What a test can choose about the fake fabric.

use std::net::Ipv4Addr;

/// A fake RoCE v2 card with one port and one GID.
#[derive(Clone, Copy)]
pub struct Card {
    /// The device's name. Cards of the same name go down, and are removed, together.
    pub name: &'static str,
    /// The address from which the GID is made.
    pub ip: Ipv4Addr,
    /// The port's active MTU in bytes.
    pub mtu: u16,
    /// Whether the card has type 2 memory windows.
    pub windows: bool,
    /// Registering more bytes than this fails, as it does under `RLIMIT_MEMLOCK`.
    pub memlock: usize,
}

impl Default for Card {
    fn default() -> Self {
        Self {
            name: "fake0",
            ip: Ipv4Addr::LOCALHOST,
            mtu: 4096,
            windows: true,
            memlock: usize::MAX,
        }
    }
}

/// The ways in which the fabric can misbehave. Each applies to all cards while it is set.
#[derive(Default)]
pub struct Faults {
    /// `ibv_create_qp` fails.
    pub fail_create_qp: bool,
    /// No packet arrives and the sender's retries never run out, so SENDs and READs stay queued.
    pub stall_packets: bool,
    /// Connecting a QP to this host blocks, as resolving the MAC address of a dead host does.
    pub dead_host: Option<Ipv4Addr>,
    /// RDMA READs stay queued.
    pub stall_reads: bool,
    /// A QP in the error state flushes no WR, and raises no `IBV_EVENT_QP_LAST_WQE_REACHED`.
    pub suppress_flushes: bool,
    /// A send queue's completion reaches the CQ only when no WR of any QP can be executed.
    pub delay_send_completions: bool,
}
