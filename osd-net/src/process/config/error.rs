//! The error for a bad option, ceph.conf or keyring.

/// An option or a file is wrong. The text says where, and how to correct it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);
