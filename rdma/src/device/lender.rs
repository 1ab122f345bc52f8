//! Shares out a device's receive buffers as credits. It never promises more than there are, so
//! no SEND finds the queue empty.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Every peer has one buffer for data and three for control messages.
pub(crate) const BASE_SLOTS: usize = 4;

/// A window of 1 MiB, beyond which more credits gain nothing.
const MOST_BORROWED: usize = 63;

/// No peer that keeps to its credits has more SENDs waiting.
pub(crate) const LARGEST_LEASE: usize = BASE_SLOTS + MOST_BORROWED;

/// A quarter is lent. The rest is kept for new peers, who can't wait for a recall.
const LENDABLE_PART: usize = 4;

const RECALL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Lender {
    slots: usize,
    /// The most that each borrower may keep. It is read for every buffer, so it needs no lock.
    share: AtomicUsize,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    leases: usize,
    borrowers: usize,
    lent: usize,
    missing: usize,
    recalled_at: Option<Instant>,
}

/// The buffers that are promised to one peer. They go back on drop.
pub(crate) struct Lease {
    lender: Arc<Lender>,
    borrowed: usize,
}

impl Books {
    fn promised(&self) -> usize {
        self.leases * BASE_SLOTS + self.lent
    }
}

impl Lender {
    pub fn new(slots: usize) -> Arc<Self> {
        Arc::new(Self { slots, share: MOST_BORROWED.into(), books: Mutex::default() })
    }

    /// How many peers so many slots serve, however much is lent.
    pub fn sure_peers(slots: usize) -> usize {
        (slots - slots / LENDABLE_PART) / BASE_SLOTS
    }

    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut books = self.books.lock();
        (self.spare(&books) >= BASE_SLOTS).then(|| {
            books.leases += 1;
            Lease { lender: self.clone(), borrowed: 0 }
        })
    }

    pub fn promised(&self) -> usize {
        self.books.lock().promised()
    }

    pub fn is_recall_due(&self) -> bool {
        let mut books = self.books.lock();
        let due =
            books.lent > 0 && books.recalled_at.is_none_or(|at| at.elapsed() >= RECALL_INTERVAL);
        if due {
            books.recalled_at = Some(Instant::now());
        }
        due
    }

    pub fn set_missing(&self, slots: usize) {
        self.books.lock().missing = slots;
    }

    fn spare(&self, books: &Books) -> usize {
        self.slots.saturating_sub(books.promised() + books.missing)
    }

    fn lendable(&self) -> usize {
        self.slots / LENDABLE_PART
    }

    fn record(&self, books: &mut Books, before: usize, after: usize) {
        books.lent = books.lent + after - before;
        books.borrowers = books.borrowers + usize::from(after > 0) - usize::from(before > 0);
        let share = self.lendable() / books.borrowers.max(1);
        self.share.store(share.clamp(1, MOST_BORROWED), Ordering::Relaxed);
    }
}

impl Lease {
    /// How many data credits the peer has in all, used or not.
    pub fn window(&self) -> usize {
        1 + self.borrowed
    }

    /// Tries to double the window. Gives the gain, and whether other peers stood in the way.
    pub fn grow(&mut self) -> (usize, bool) {
        let wanted = self.window().min(MOST_BORROWED - self.borrowed);
        let lender = &self.lender;
        let mut books = lender.books.lock();
        let gain = wanted
            .min(lender.share.load(Ordering::Relaxed).saturating_sub(self.borrowed))
            .min(lender.lendable().saturating_sub(books.lent))
            .min(lender.spare(&books));
        let others_borrowed = books.lent > self.borrowed;
        lender.record(&mut books, self.borrowed, self.borrowed + gain);
        self.borrowed += gain;
        (gain, gain < wanted && others_borrowed)
    }

    pub fn is_over_share(&self) -> bool {
        self.borrowed > self.lender.share.load(Ordering::Relaxed)
    }

    pub fn shrink(&mut self, count: usize) {
        let after = self.borrowed.saturating_sub(count);
        self.lender.record(&mut self.lender.books.lock(), self.borrowed, after);
        self.borrowed = after;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(self.borrowed);
        self.lender.books.lock().leases -= 1;
    }
}
