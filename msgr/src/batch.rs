//! Puts off waking other threads until the messages of one read have all been handed over.

use std::cell::RefCell;
use std::task::Waker;

thread_local! {
    /// Whether a batch is open, and whom to wake at its end.
    static DUE: RefCell<(bool, Vec<Waker>)> = const { RefCell::new((false, Vec::new())) };
}

/// Open until it is dropped.
pub struct Batch(());

impl Batch {
    pub fn open() -> Self {
        DUE.with_borrow_mut(|(is_open, _)| *is_open = true);
        Self(())
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        DUE.with_borrow_mut(|(is_open, _)| *is_open = false);
        while let Some(waker) = DUE.with_borrow_mut(|(_, due)| due.pop()) {
            waker.wake();
        }
    }
}

/// Wakes at the end of this thread's batch, or at once if it has none.
pub fn wake(waker: Waker) {
    let mut waker = Some(waker);
    let _ = DUE.try_with(|due| {
        if let (true, due) = &mut *due.borrow_mut() {
            due.extend(waker.take());
        }
    });
    waker.into_iter().for_each(Waker::wake);
}
