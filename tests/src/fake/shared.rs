//! The lock around the fabric's state, and the loop of the thread that executes WRs.

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::state::State;

pub(super) struct SharedState {
    state: Mutex<State>,
    changed: Condvar,
}

impl SharedState {
    pub(super) fn new(seed: u64) -> Self {
        Self { state: Mutex::new(State::new(seed)), changed: Condvar::new() }
    }

    /// Locks the state. A change that can let a WR proceed must use [`update`](Self::update).
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state, and wakes the fabric's thread.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_one();
        result
    }

    /// Takes steps until the fabric is stopped. The lock is released between them, so that the
    /// stack's calls interleave with the steps.
    pub(super) fn run(&self) {
        loop {
            let mut state = self.lock();
            if state.is_stopped {
                return;
            }
            if !state.step() {
                self.changed.wait(&mut state);
            }
        }
    }
}
