//! Bounds the received messages that an embedder holds.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tokio::sync::{Mutex, Notify};

/// Messages and bytes share a word, so that one instruction takes or returns both.
const BYTE_BITS: u32 = 40;
const MOST_BYTES: u64 = (1 << BYTE_BITS) - 1;
const MOST_MESSAGES: u64 = u64::MAX >> BYTE_BITS;

/// A budget of bytes and messages. Waiters are served in turn, so a large message isn't starved.
pub(crate) struct Throttle {
    byte_limit: u64,
    message_limit: u64,
    held: AtomicU64,
    waiters: AtomicUsize,
    /// Held by the first waiter, which `returned` wakes.
    line: Mutex<()>,
    returned: Notify,
}

impl Throttle {
    pub fn new(bytes: usize, messages: usize) -> Arc<Self> {
        let (held, waiters, line, returned) = Default::default();
        let (byte_limit, message_limit) =
            ((bytes as u64).clamp(1, MOST_BYTES), (messages as u64).clamp(1, MOST_MESSAGES));
        Arc::new(Self { byte_limit, message_limit, held, waiters, line, returned })
    }

    pub fn try_admit(self: &Arc<Self>, size: usize) -> Option<Permit> {
        if self.waiters.load(SeqCst) == 0 { self.take(size) } else { None }
    }

    pub async fn admit(self: Arc<Self>, size: usize) -> Permit {
        let (_waiting, _first) = (Waiter::new(&self), self.line.lock().await);
        loop {
            match self.take(size) {
                Some(permit) => return permit,
                None => self.returned.notified().await,
            }
        }
    }

    /// A message over the whole budget takes all of it, and so passes alone.
    fn take(self: &Arc<Self>, size: usize) -> Option<Permit> {
        let bytes = (size as u64).min(self.byte_limit);
        let share = 1 << BYTE_BITS | bytes;
        let fits = |held| {
            held >> BYTE_BITS < self.message_limit && (held & MOST_BYTES) + bytes <= self.byte_limit
        };
        self.held.fetch_update(SeqCst, SeqCst, |held| fits(held).then(|| held + share)).ok()?;
        Some(Permit(Some((self.clone(), share))))
    }
}

struct Waiter<'a>(&'a Throttle);

impl<'a> Waiter<'a> {
    fn new(throttle: &'a Throttle) -> Self {
        throttle.waiters.fetch_add(1, SeqCst);
        Self(throttle)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, SeqCst);
    }
}

/// One message's share of a throttle, given back on drop. The default holds nothing.
#[derive(Default)]
pub struct Permit(Option<(Arc<Throttle>, u64)>);

impl Permit {
    /// For a decoded form of a message, which holds its bytes in its place.
    pub fn take_from(message: &mut crate::Message) -> Self {
        std::mem::take(&mut message.permit)
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some((throttle, share)) = &self.0 {
            throttle.held.fetch_sub(*share, SeqCst);
            if throttle.waiters.load(SeqCst) > 0 {
                throttle.returned.notify_one();
            }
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
