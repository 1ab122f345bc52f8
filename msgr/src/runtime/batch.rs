//! Defers the wake-ups of other threads until all messages of one read have been dispatched.

use std::cell::RefCell;
use std::task::Waker;

thread_local! {
    /// This holds whether a batch is open, and the wakers to call when it ends.
    static DUE: RefCell<(bool, Vec<Waker>)> = const { RefCell::new((false, Vec::new())) };
}

/// While this guard lives, [`wake`] only records its waker.
pub(crate) struct Batch(());

impl Batch {
    pub(crate) fn open() -> Self {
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

/// Wakes `waker` when this thread's batch ends, or at once if none is open.
pub(crate) fn wake(waker: Waker) {
    let mut waker = Some(waker);
    let _ = DUE.try_with(|due| {
        if let (true, due) = &mut *due.borrow_mut() {
            due.extend(waker.take());
        }
    });
    waker.into_iter().for_each(Waker::wake);
}
