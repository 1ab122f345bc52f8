//! `bench-osd mesh`: in network namespaces with planted faults, and on loopback.

mod fabric;
mod usage;

use parking_lot::{Mutex, MutexGuard};

/// A mesh takes every core, so these tests run one at a time.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock()
}
