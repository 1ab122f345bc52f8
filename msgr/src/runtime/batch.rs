//! Defers the wake-ups of other threads until all messages of one read have been dispatched.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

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

/// Runs a future on the calling thread, which sleeps while that waits. Use it for a thread that takes
/// requests from an async channel.
///
/// A worker wakes the thread only once it has dispatched all messages of one read. With a blocking channel,
/// the thread would wake for each message, and that takes longer than most requests.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let unpark = Waker::from(Arc::new(Unpark(thread::current())));
    let (waker, mut future) = (Waker::from(Arc::new(AfterBatch(unpark))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct AfterBatch(Waker);

impl Wake for AfterBatch {
    fn wake(self: Arc<Self>) {
        wake(self.0.clone());
    }
}
