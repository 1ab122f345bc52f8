//! The error of everything that concerns a cluster. It is defined in this layer because placing a PG can
//! fail too.

use super::osd_op::Errno;

/// Something went wrong in a cluster. The text says what to do about it, and the [`kind`](Self::kind) is
/// for programs.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct ClusterError {
    kind: ClusterErrorKind,
    text: String,
}

/// What a [`ClusterError`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterErrorKind {
    /// An option or an argument is wrong, or names no monitor or another cluster.
    Config,
    /// Every monitor has refused the key.
    Auth,
    /// The monitors have not answered in time, or have not done what was asked.
    TimedOut,
    /// A monitor has answered a command with this error.
    Command(Errno),
    /// The OSD map has no such PG, or places it in a way that this release does not know.
    Placement,
    /// The cluster has no place for this process: its OSD is missing, stopped, destroyed or another's.
    Dismissed,
    /// One of the embedder's functions has panicked, so the OSD has stopped serving.
    Panicked,
    /// The system has refused a resource, such as a thread.
    System,
}

impl ClusterErrorKind {
    /// Makes an error of this kind.
    pub(crate) fn because(self, why: impl ToString) -> ClusterError {
        ClusterError { kind: self, text: why.to_string() }
    }
}

impl ClusterError {
    /// Returns what the error is about.
    pub fn kind(&self) -> ClusterErrorKind {
        self.kind
    }
}
