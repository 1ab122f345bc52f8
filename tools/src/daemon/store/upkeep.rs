//! Gives the memory that the store has freed back to the kernel.
//!
//! glibc keeps freed memory for the thread that allocated it, unless it lies at the end of a heap. So each worker would
//! keep as much as the store has ever held. And a few small objects can pin every page that their removed neighbours
//! had, which only moving them mends.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use osd_net::Thread;

use super::memory::{Catalog, MemStore};

/// Clients cannot waste much more than a gigabyte in this time.
const INTERVAL: Duration = Duration::from_millis(250);

/// Memory is trimmed at once if this much more is wasted than after the latest trim.
const SUDDEN_WASTE: u64 = 256 << 20;
/// Less than that is trimmed at one check in this many, because a busy daemon would soon fault it in again.
const TRIM_EVERY: u64 = 8;
/// This much waste is left alone.
const TOLERATED_WASTE: u64 = 64 << 20;

/// The objects are moved only if a trim leaves this much waste besides half of what the store holds. Live buffers look
/// like waste too. So this much must also have been removed since the latest move, and as much as would be moved.
const WORTH_MOVING: u64 = 128 << 20;

/// The thread `osd-memory`, which ends when this is dropped.
pub(in crate::daemon) struct Upkeep {
    _stop: mpsc::Sender<()>,
    _thread: Thread,
}

impl Upkeep {
    pub(super) fn start(store: Arc<MemStore>) -> io::Result<Self> {
        let (_stop, stopped) = mpsc::channel();
        let _thread = osd_net::spawn_thread("osd-memory", move || run(&store, &stopped))?;
        Ok(Self { _stop, _thread })
    }
}

fn run(store: &MemStore, stopped: &mpsc::Receiver<()>) {
    let waste = || resident_bytes().unwrap_or(0).saturating_sub(store.used_bytes());
    let (mut least_waste, mut freed_at_move) = (0, 0);
    for check in 0u64.. {
        if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
            return;
        }
        let found = waste();
        least_waste = least_waste.min(found);
        let is_due = check.is_multiple_of(TRIM_EVERY) && found > TOLERATED_WASTE;
        if is_due || found > least_waste + SUDDEN_WASTE {
            trim();
            let freed = store.freed_bytes();
            if freed - freed_at_move > WORTH_MOVING.max(store.used_bytes())
                && waste() > WORTH_MOVING + store.used_bytes() / 2
            {
                store.reallocate();
                trim();
                freed_at_move = freed;
            }
            least_waste = waste();
        }
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

/// Releases every whole page that is free. Without this, 146 MiB of objects have kept 3,760 MiB resident.
fn trim() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code, reason = "only the C library has this call")]
    // SAFETY: `malloc_trim` has no preconditions, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0)
    };
}
