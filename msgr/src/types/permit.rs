//! A received message's share of its policy's throttle.

use std::fmt;
use std::sync::Arc;

/// A throttle, as far as a [`Permit`] needs to know it.
pub(crate) trait Release: Send + Sync {
    /// Takes back the share that a permit held.
    fn release(&self, share: u64);
}

/// One message's share of a throttle, which is released on drop. The default holds nothing.
///
/// A permit is no part of a message's value. So a clone holds nothing, and any two are equal.
#[derive(Default)]
pub struct Permit(Option<(Arc<dyn Release>, u64)>);

impl Permit {
    pub(crate) fn new(throttle: Arc<dyn Release>, share: u64) -> Self {
        Self(Some((throttle, share)))
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some((throttle, share)) = &self.0 {
            throttle.release(*share);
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
