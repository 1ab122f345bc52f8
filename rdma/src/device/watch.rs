//! Who looks at a device's completion queue. It is the polling thread's job, but a worker that
//! spins does it too, which spares each message two wake-ups. The queue is armed only while no
//! worker does.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use osd_net_msgr::driver::Watchpost;
use parking_lot::Mutex;

use super::{Device, Stat};
use crate::verbs::Completion;

#[derive(Default)]
pub(super) struct Watch {
    /// Held from a poll until its completions are handed over, so that they stay in order.
    scratch: Mutex<Scratch>,
    workers: AtomicUsize,
    /// Whether a notice is asked for and has not been taken. Arming can be a system call.
    armed: AtomicBool,
    /// Wakes the polling thread.
    bell: OnceLock<Arc<OwnedFd>>,
}

#[derive(Default)]
pub(super) struct Scratch {
    pub completions: Vec<Completion>,
    pub to_wake: Vec<Waker>,
}

pub(crate) fn ring(bell: &OwnedFd) {
    // It fails only if the bell is ringing already.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

impl Device {
    pub fn set_bell(&self, bell: Arc<OwnedFd>) {
        let _ = self.watch.bell.set(bell);
    }

    /// Hands a batch of completions to their queue pairs. Says whether there were any.
    pub fn poll(&self) -> bool {
        self.hand_over(&mut self.watch.scratch.lock())
    }

    /// Asks for a notice unless a worker is looking. Says whether one will come.
    pub fn arm(&self) -> bool {
        let is_unmanned = self.watch.workers.load(SeqCst) == 0;
        if is_unmanned
            && !self.watch.armed.swap(true, SeqCst)
            && let Err(error) = self.nic.arm()
        {
            self.lose(&format!("its completion queue cannot be armed: {error}"));
        }
        is_unmanned
    }

    pub fn take_notice(&self) {
        self.nic.take_notice();
        self.stats.add(Stat::PollerWakeups, 1);
        self.watch.armed.store(false, SeqCst);
    }
}

impl Watchpost for Device {
    fn arrive(&self) {
        self.watch.workers.fetch_add(1, SeqCst);
    }

    fn look(&self) -> bool {
        !self.is_lost()
            && self.watch.scratch.try_lock().is_some_and(|mut it| self.hand_over(&mut it))
    }

    fn leave(&self) {
        self.watch.workers.fetch_sub(1, SeqCst);
        // What came before the arming gives no notice, and may be more than one batch.
        if !self.is_lost() && self.arm() && self.poll() {
            self.watch.bell.get().into_iter().for_each(|bell| ring(bell));
        }
    }
}
