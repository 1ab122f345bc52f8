//! A received message's share of its policy's throttle, and the room for its reply.

use std::fmt;
use std::sync::Arc;

/// The bytes that one message holds.
#[derive(Clone, Copy)]
pub(crate) struct Shares {
    pub throttle: usize,
    pub reply: usize,
}

/// A connection's claims, as far as a [`Permit`] needs to know them.
pub(crate) trait Release: Send + Sync {
    /// Takes back what a permit held.
    fn release(&self, shares: Shares);
}

/// One message's share of a throttle, and the room for its reply. Both are released on drop. The default holds
/// nothing.
///
/// A permit is no part of a message's value. So a clone holds nothing, and any two are equal.
#[derive(Default)]
pub struct Permit(Option<(Arc<dyn Release>, Shares)>);

impl Permit {
    pub(crate) fn new(claims: Arc<dyn Release>, shares: Shares) -> Self {
        Self(Some((claims, shares)))
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some((claims, shares)) = &self.0 {
            claims.release(*shares);
        }
    }
}

impl Clone for Permit {
    fn clone(&self) -> Self {
        Self(None)
    }
}

impl PartialEq for Permit {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Permit {}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Permit")
    }
}
