//! Runs a [`Pool`] for connections on any thread.
//!
//! A lock for each message would be too slow. So a connection counts its own bytes, and takes a few without asking
//! while the pool has plenty. It brings the pool's books up to date at the end of its turn, by which time a handler
//! that answers inline has usually given them back.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use crate::fairness::{Holding, Pool, Progress};
use crate::runtime::clock;

/// Each connection has this much for its frames, and again for its replies, that no other can take.
pub(crate) const ALLOWANCE: usize = 16 << 10;

/// A connection takes at most this fraction of a pool without asking. Only one connection on each worker can have
/// done so, and there are at most half as many workers.
const UNASKED_FRACTION: usize = 512;

/// The books are brought up to date at once if they are off by this much.
const BOOKING_STEP: usize = 256 << 10;

pub(crate) struct SharedPool {
    pub limit: usize,
    allowance: usize,
    books: Mutex<Books>,
    /// These two repeat [`Pool::plenty`] and [`Pool::held`], for readers that take no lock.
    plenty: AtomicUsize,
    held: AtomicUsize,
}

struct Books {
    pool: Pool,
    wakers: HashMap<u64, Waker>,
    due: Vec<Waker>,
}

impl SharedPool {
    /// Each connection's first `allowance` bytes are not counted.
    pub(crate) fn new(limit: usize, holding: Holding, allowance: usize) -> Arc<Self> {
        let books =
            Books { pool: Pool::new(limit, holding), wakers: HashMap::new(), due: Vec::new() };
        Arc::new(Self {
            limit,
            allowance,
            books: books.into(),
            plenty: limit.into(),
            held: 0.into(),
        })
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Returns whether memory is so scarce that saving it is worth copies and short reads.
    pub(crate) fn is_scarce(&self) -> bool {
        self.plenty.load(Relaxed) == 0
    }

    /// Returns when a waiter was last granted.
    pub(crate) fn served_at(&self) -> Option<Instant> {
        self.books.lock().pool.served_at()
    }

    /// Changes the books, and then wakes the connections that may go on.
    fn update<T>(&self, change: impl FnOnce(&mut Books, Instant) -> T) -> T {
        let mut books = self.books.lock();
        let result = change(&mut books, clock::now());
        let Books { pool, wakers, due } = &mut *books;
        self.plenty.store(pool.plenty(), Relaxed);
        self.held.store(pool.held(), Relaxed);
        due.extend(pool.take_granted().filter_map(|id| wakers.remove(&id)));
        let due = std::mem::take(due);
        drop(books);
        due.into_iter().for_each(Waker::wake);
        result
    }
}

/// One connection's part of a pool. Only its task takes, and any thread gives back.
pub(crate) struct Claim {
    pub pool: Arc<SharedPool>,
    id: u64,
    /// The bytes that were taken and not cancelled, and those of them that are finished with. Both may wrap.
    taken: AtomicUsize,
    finished: AtomicUsize,
    /// The bytes that the books show for this connection.
    booked: AtomicUsize,
    is_waiting: AtomicBool,
}

impl Claim {
    pub(crate) fn new(pool: &Arc<SharedPool>, id: u64) -> Self {
        let (taken, finished, booked, is_waiting) = Default::default();
        Self { pool: pool.clone(), id, taken, finished, booked, is_waiting }
    }

    #[inline]
    pub(crate) fn used(&self) -> usize {
        self.progress_with(0).held
    }

    pub(crate) fn is_booked(&self) -> bool {
        self.booked.load(Relaxed) > 0
    }

    #[inline]
    fn progress_with(&self, allowance: usize) -> Progress {
        // This is read first, so that it is never ahead of `taken`.
        let finished = self.finished.load(SeqCst);
        let used = self.taken.load(SeqCst).wrapping_sub(finished);
        debug_assert!(used <= usize::MAX / 2, "a connection gives back only what it has taken");
        Progress { held: used.saturating_sub(allowance), finished }
    }

    #[inline]
    fn progress(&self) -> Progress {
        self.progress_with(self.pool.allowance)
    }

    /// Takes `size` bytes, once there is room. Until then the size must stay the same, or the wish be withdrawn.
    /// A size of 0 waits until the connection could take a byte.
    #[inline]
    pub(crate) fn poll_take(&self, cx: &mut Context<'_>, size: usize) -> Poll<()> {
        let (pool, is_waiting) = (&self.pool, self.is_waiting.load(Relaxed));
        let wanted = (self.used() + size).saturating_sub(pool.allowance);
        let unasked = self.booked.load(Relaxed) + pool.limit / UNASKED_FRACTION;
        if wanted > 0 && (is_waiting || wanted > unasked.min(pool.plenty.load(Relaxed))) {
            return self.ask(cx, size);
        }
        if is_waiting {
            self.withdraw();
        }
        if size > 0 {
            self.taken.fetch_add(size, SeqCst);
        }
        Poll::Ready(())
    }

    fn ask(&self, cx: &mut Context<'_>, size: usize) -> Poll<()> {
        self.pool.update(|books, now| {
            // This is set first, so that whoever gives bytes back from now on wakes the task.
            self.is_waiting.store(true, SeqCst);
            self.book(books, now);
            if !books.pool.ask(self.id, size.max(1), now) {
                books.wakers.insert(self.id, cx.waker().clone());
                return Poll::Pending;
            }
            books.wakers.remove(&self.id);
            self.is_waiting.store(false, SeqCst);
            self.taken.fetch_add(size, SeqCst);
            self.book(books, now);
            Poll::Ready(())
        })
    }

    /// Stops waiting for room.
    #[inline]
    pub(crate) fn withdraw(&self) {
        if self.is_waiting.load(Relaxed) {
            self.is_waiting.store(false, SeqCst);
            self.pool.update(|books, now| {
                books.wakers.remove(&self.id);
                books.pool.withdraw(self.id, now);
            });
        }
    }

    /// Counts bytes that are in use already, whether or not there is room.
    #[inline]
    pub(crate) fn add(&self, bytes: usize) {
        self.taken.fetch_add(bytes, SeqCst);
        if self.progress().held >= self.booked.load(SeqCst) + BOOKING_STEP {
            self.settle();
        }
    }

    /// Gives back bytes that have served their purpose.
    #[inline]
    pub(crate) fn finish(&self, bytes: usize) {
        self.finished.fetch_add(bytes, SeqCst);
        self.settle_if_much_is_back();
    }

    /// Gives back bytes that were only reserved.
    #[inline]
    pub(crate) fn cancel(&self, bytes: usize) {
        if bytes > 0 {
            self.taken.fetch_sub(bytes, SeqCst);
            self.settle_if_much_is_back();
        }
    }

    #[inline]
    fn settle_if_much_is_back(&self) {
        let (booked, is_waiting) = (self.booked.load(SeqCst), self.is_waiting.load(SeqCst));
        if booked == 0 && !is_waiting {
            return;
        }
        let held = self.progress().held;
        if is_waiting
            || held <= booked / 4
            || held + BOOKING_STEP <= booked
            || self.pool.is_scarce()
        {
            self.pool.update(|books, now| {
                self.book(books, now);
                books.due.extend(books.wakers.remove(&self.id));
            });
        }
    }

    /// Books what the connection has taken without asking. Call this at the end of each turn.
    #[inline]
    pub(crate) fn settle_if_more_is_held(&self) {
        if self.progress().held > self.booked.load(SeqCst) {
            self.settle();
        }
    }

    /// Brings the books up to date.
    pub(crate) fn settle(&self) {
        self.pool.update(|books, now| self.book(books, now));
    }

    /// A thread that gives bytes back meanwhile compares them with the old `booked`, and may see no need to settle.
    /// So the bytes are read again after it has changed.
    fn book(&self, books: &mut Books, now: Instant) {
        let mut progress = self.progress();
        loop {
            self.booked.store(progress.held, SeqCst);
            let latest = self.progress();
            if latest.held >= progress.held {
                return books.pool.report(self.id, progress, now);
            }
            progress = latest;
        }
    }

    /// Returns whether other connections wait for what this one has.
    pub(crate) fn holds_up_others(&self) -> bool {
        self.pool.books.lock().pool.holds_up_others(self.id)
    }

    /// Returns whether this connection holds at least as much as the pool's average holder.
    pub(crate) fn holds_much(&self) -> bool {
        self.pool.books.lock().pool.holds_much(self.id)
    }

    /// Records that the connection has ended, though the embedder may still hold its messages.
    pub(crate) fn abandon(&self) {
        self.withdraw();
        self.pool.update(|books, now| {
            self.book(books, now);
            books.pool.abandon(self.id, now);
        });
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.pool.update(|books, now| {
            books.wakers.remove(&self.id);
            books.pool.remove(self.id, now);
        });
    }
}
