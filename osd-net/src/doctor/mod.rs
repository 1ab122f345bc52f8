//! Checks of this host, and of the path to a peer. Each finding that is not good has its fix.

#[cfg(feature = "rdma")]
mod host;
mod path;

use std::fmt;

pub use self::path::examine_path;
use crate::Config;

/// The result of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, such as `memlock`.
    pub check: &'static str,
    /// How it went.
    pub verdict: Verdict,
    /// What was found. It may quote a peer.
    pub detail: String,
    /// A command that mends it, or that shows where to look.
    pub fix: Option<String>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// All is well.
    Ok,
    /// It works, but not as well as it could.
    Warning,
    /// What the options ask for does not work.
    Failure,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failure => "failure",
        })
    }
}

impl Finding {
    fn ok(check: &'static str, detail: impl ToString) -> Self {
        Self { check, verdict: Verdict::Ok, detail: detail.to_string(), fix: None }
    }

    fn bad(
        check: &'static str,
        verdict: Verdict,
        detail: impl ToString,
        fix: impl ToString,
    ) -> Self {
        Self { check, verdict, detail: detail.to_string(), fix: Some(fix.to_string()) }
    }
}

/// What a lack of RDMA comes to under these options.
fn without_rdma(config: &Config) -> Verdict {
    if config.wants_rdma() { Verdict::Failure } else { Verdict::Warning }
}

/// Checks what RDMA needs of this host and this user: devices, permissions, ports, MTUs, a GID for
/// each configured address, and memlock. It blocks for a few milliseconds.
pub fn examine_host(config: &Config) -> Vec<Finding> {
    #[cfg(feature = "rdma")]
    return host::examine(config);
    #[cfg(not(feature = "rdma"))]
    vec![Finding::bad(
        "device",
        without_rdma(config),
        "this build has no RDMA",
        "cargo build --features rdma",
    )]
}
