//! Bounds the received messages that an embedder holds.

use std::fmt;
use std::sync::Arc;

use tokio::sync::Semaphore;

/// A budget of bytes and messages. Waiters are served in turn, so a large message isn't starved.
pub(crate) struct Throttle {
    bytes: Semaphore,
    messages: Semaphore,
    byte_limit: usize,
}

impl Throttle {
    pub fn new(bytes: usize, messages: usize) -> Arc<Self> {
        let byte_limit = bytes.clamp(1, Semaphore::MAX_PERMITS);
        Arc::new(Self {
            bytes: Semaphore::new(byte_limit),
            messages: Semaphore::new(messages.clamp(1, Semaphore::MAX_PERMITS)),
            byte_limit,
        })
    }

    pub fn try_admit(self: &Arc<Self>, size: usize) -> Option<Permit> {
        let charge = self.charge(size);
        let slot = self.messages.try_acquire().ok()?;
        self.bytes.try_acquire_many(charge).ok()?.forget();
        slot.forget();
        Some(Permit(Some((self.clone(), charge))))
    }

    pub async fn admit(self: Arc<Self>, size: usize) -> Permit {
        let charge = self.charge(size);
        // Neither semaphore is ever closed.
        let slot = self.messages.acquire().await;
        let bytes = self.bytes.acquire_many(charge).await;
        slot.into_iter().chain(bytes).for_each(|permit| permit.forget());
        Permit(Some((self, charge)))
    }

    /// A message over the whole budget takes all of it, and so passes alone.
    fn charge(&self, size: usize) -> u32 {
        u32::try_from(size.min(self.byte_limit)).unwrap_or(u32::MAX)
    }
}

/// One message's share of a throttle, given back on drop. The default holds nothing.
#[derive(Default)]
pub struct Permit(Option<(Arc<Throttle>, u32)>);

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some((throttle, bytes)) = &self.0 {
            throttle.bytes.add_permits(*bytes as usize);
            throttle.messages.add_permits(1);
        }
    }
}

// A permit is no part of a message's value: a copy holds none, and any two are equal.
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
