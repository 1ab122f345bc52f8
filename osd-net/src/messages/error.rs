//! The error of the monitor client and the peer table. It is defined in this layer because parsing
//! a UUID returns it too.

/// Something went wrong with the monitors or the peers. The text says what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClusterError(pub(crate) String);
