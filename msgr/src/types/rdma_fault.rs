//! [`RdmaFault`]: why RDMA cannot be used, as a kind for programs and as text for people.

use super::Error;

/// The reason why RDMA could not be set up, or why a queue pair or a device has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct RdmaFault {
    kind: RdmaFaultKind,
    text: String,
}

/// The causes of an [`RdmaFault`] that have a remedy of their own. `as u8` gives the code on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RdmaFaultKind {
    /// Only the text says what is wrong.
    Other = 0,
    /// A GID is missing, or does not fit the peer's. The option `ms_async_rdma_gid_idx` bears on that.
    Gid = 1,
    /// Both sides have a queue pair, but no packet gets through.
    Blocked = 2,
}

impl RdmaFaultKind {
    /// Makes a fault of this kind.
    pub fn because(self, text: impl ToString) -> RdmaFault {
        RdmaFault { kind: self, text: text.to_string() }
    }

    pub(crate) fn from_code(code: u8) -> Self {
        [Self::Gid, Self::Blocked].into_iter().find(|it| *it as u8 == code).unwrap_or(Self::Other)
    }
}

impl RdmaFault {
    /// Returns the cause.
    pub fn kind(&self) -> RdmaFaultKind {
        self.kind
    }

    /// Returns the same fault, with `context` before its text.
    #[must_use]
    pub fn after(self, context: &str) -> Self {
        self.kind.because(format!("{context}{self}"))
    }
}

impl From<Error> for RdmaFault {
    fn from(error: Error) -> Self {
        match error {
            Error::Rdma(fault) => fault,
            other => RdmaFaultKind::Other.because(other),
        }
    }
}

impl From<RdmaFault> for Error {
    fn from(fault: RdmaFault) -> Self {
        Self::Rdma(fault)
    }
}
