//! A FIFO of tasks that wait for a resource which other threads release.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

/// Only the first waiter retries, so a large request is not starved by small ones.
#[derive(Default)]
pub(crate) struct WaitQueue {
    waiters: AtomicUsize,
    /// The first waiter holds this lock, and is the only one to wait for `changed`.
    first: Mutex<()>,
    changed: Notify,
}

impl WaitQueue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.load(SeqCst) == 0
    }

    /// Waits until the caller is first in the queue, and then until `attempt` succeeds.
    pub(super) async fn wait<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let (_counted, _first) = (Waiter::new(self), self.first.lock().await);
        loop {
            match attempt() {
                Some(found) => return found,
                None => self.changed.notified().await,
            }
        }
    }

    /// Wakes the first waiter. Call this after any change that may let its attempt succeed.
    #[inline]
    pub(super) fn wake(&self) {
        if !self.is_empty() {
            self.changed.notify_one();
        }
    }
}

/// This guard counts a waiter, even one whose future is dropped.
struct Waiter<'a>(&'a WaitQueue);

impl<'a> Waiter<'a> {
    fn new(queue: &'a WaitQueue) -> Self {
        queue.waiters.fetch_add(1, SeqCst);
        Self(queue)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, SeqCst);
    }
}
