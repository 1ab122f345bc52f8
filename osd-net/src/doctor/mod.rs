//! The checks of `osd-netctl doctor`: [`examine_host`] for this host's RDMA set-up, and
//! [`examine_path`] for the path to an OSD. [`qualify`] tries a card. Each [`Finding`] that is not
//! good comes with a remedy. [`PacketCounts`] shows whether a connection loses packets.

mod finding;
#[cfg(feature = "rdma")]
mod host;
mod packets;
mod path;
#[cfg(feature = "rdma")]
mod qualification;
mod test_client;

pub use self::finding::{Finding, Verdict};
pub use self::packets::PacketCounts;
pub use self::path::examine_path;
use crate::EntityAddr;
use crate::process::config::Config;

/// Checks what RDMA needs of this host and this user: devices, their permissions, ports, MTUs, a
/// GID and a card that opens for each configured address, and `RLIMIT_MEMLOCK`.
///
/// A problem that rules RDMA out is a failure if the options ask for RDMA, and a warning
/// otherwise. The call blocks while it pins and frees the memory of each card.
pub fn examine_host(config: &Config) -> Vec<Finding> {
    #[cfg(feature = "rdma")]
    return host::examine(config);
    #[cfg(not(feature = "rdma"))]
    vec![Finding::problem(
        "device",
        Verdict::without_rdma(config),
        "this build has no RDMA",
        "cargo build --features rdma",
    )]
}

/// Tries each verb that the stack uses, then transfers and faults, between this host's card and the
/// osd-net daemon at `addr`. It reads and writes no object, and moves about 150 MB each way.
///
/// Each step opens the card anew, which blocks for a moment. Only a failure of the first ends the others.
pub async fn qualify(config: &Config, addr: EntityAddr) -> Vec<Finding> {
    #[cfg(feature = "rdma")]
    return qualification::run(config, addr).await;
    #[cfg(not(feature = "rdma"))]
    {
        let _ = addr;
        examine_host(config)
    }
}
