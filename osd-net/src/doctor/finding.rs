//! The result of one check.

use std::fmt;

use crate::process::config::Config;

/// The fix for a GID index that does not fit the address.
pub(super) const UNSET_GID_INDEX: &str = "ibv_devinfo -v | grep GID    # on both hosts; without ms_async_rdma_gid_idx, the address selects the GID";

/// The result of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The name of the check, such as `memlock`.
    pub check: &'static str,
    /// Whether the check passed.
    pub verdict: Verdict,
    /// What the check found. The text may quote a peer, so escape it before it goes to a terminal.
    pub detail: String,
    /// A shell command that corrects the problem, or that shows where to look.
    pub fix: Option<String>,
}

/// Says whether a check passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The check found no problem.
    Ok,
    /// What the options ask for works, but could work better.
    Warning,
    /// What the options ask for does not work.
    Failure,
}

impl Verdict {
    /// Returns the verdict for a problem that rules RDMA out.
    pub(super) fn without_rdma(config: &Config) -> Self {
        if config.wants_rdma() { Self::Failure } else { Self::Warning }
    }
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
    pub(super) fn ok(check: &'static str, detail: impl ToString) -> Self {
        Self { check, verdict: Verdict::Ok, detail: detail.to_string(), fix: None }
    }

    pub(super) fn problem(
        check: &'static str,
        verdict: Verdict,
        detail: impl ToString,
        fix: impl ToString,
    ) -> Self {
        Self { check, verdict, detail: detail.to_string(), fix: Some(fix.to_string()) }
    }

    pub(super) fn failure(check: &'static str, detail: impl ToString, fix: impl ToString) -> Self {
        Self::problem(check, Verdict::Failure, detail, fix)
    }
}
