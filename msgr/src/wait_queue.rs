//! Tasks that wait in turn for something that other threads give back.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

/// Only the first waiter tries again, so a large request isn't starved by small ones.
#[derive(Default)]
pub(crate) struct WaitQueue {
    waiters: AtomicUsize,
    /// Held by the first waiter, which `changed` wakes.
    first: Mutex<()>,
    changed: Notify,
}

impl WaitQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiters.load(SeqCst) == 0
    }

    /// Waits for its turn, and then until `attempt` succeeds.
    pub async fn wait<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let (_counted, _first) = (Waiter::new(self), self.first.lock().await);
        loop {
            match attempt() {
                Some(found) => return found,
                None => self.changed.notified().await,
            }
        }
    }

    /// Call it after a change that may let an attempt succeed.
    #[inline]
    pub fn wake(&self) {
        if !self.is_empty() {
            self.changed.notify_one();
        }
    }
}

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
