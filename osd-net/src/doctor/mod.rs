//! The checks of `osd-netctl doctor`: [`examine_host`] for this host's RDMA set-up, and
//! [`examine_path`] for the path to an OSD. Each [`Finding`] that is not good comes with a remedy.

mod finding;
#[cfg(feature = "rdma")]
mod host;
mod path;

pub use self::finding::{Finding, Verdict};
pub use self::path::examine_path;
use crate::config::Config;

/// Checks what RDMA needs of this host and this user: devices, their permissions, ports, MTUs, a
/// GID for each configured address, and `RLIMIT_MEMLOCK`.
///
/// A problem that rules RDMA out is a failure if the options ask for RDMA, and a warning
/// otherwise. The call blocks for a few milliseconds.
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
