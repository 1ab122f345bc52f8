//! The loop of an `rdma-polling` thread.
//!
//! | State | The thread | Until |
//! | --- | --- | --- |
//! | Polling | Takes one batch from each device's CQ in turn | Every CQ is empty |
//! | Spinning | Yields the CPU, and polls again | A completion, or `ms_async_rdma_polling_us` |
//! | Arming | Arms every CQ, and polls once more | |
//! | Sleeping | Waits in `poll(2)` | A CQ event, an asynchronous event or the eventfd |

use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net_msgr::perf::activity::{self, ThreadState};
use rustix::event::{PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use super::poll_set::PollSet;
use crate::device::Device;
use crate::transport::{SetupJob, SetupQueue};

/// A thread that is too busy to sleep checks for asynchronous events once in this many rounds.
const ASYNC_EVENT_INTERVAL_ROUNDS: u32 = 1024;

/// The longest sleep while a CQ is not armed because a worker busy-polls it. That worker may be
/// held up by other work, and would then delay every connection of the device.
const UNARMED_SLEEP_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// The eventfd and two descriptors for each of four devices fit without an allocation.
const INLINE_FDS: usize = 9;

pub(super) struct Poller {
    poll_set: Arc<PollSet>,
    setup: SetupQueue,
    spin: Duration,
    /// This thread's copy of the poll set's devices.
    devices: Vec<Arc<Device>>,
}

impl Poller {
    pub(super) fn new(poll_set: Arc<PollSet>, setup: SetupQueue, spin: Duration) -> Self {
        Self { poll_set, setup, spin, devices: Vec::new() }
    }

    /// Runs until the poll set is stopped.
    pub(super) fn run(mut self) {
        let mut idle_since = None;
        for round in (0..ASYNC_EVENT_INTERVAL_ROUNDS).cycle() {
            if self.poll_set.take_changed() {
                if self.poll_set.is_stopped() {
                    return;
                }
                self.devices = self.poll_set.devices();
            }
            if round == 0 {
                activity::begin(ThreadState::Polling, Instant::now());
                self.devices.iter().for_each(|device| self.handle_async_events(device));
            }
            if self.poll_cqs() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < self.spin {
                // A task that this thread has just woken may be waiting for the same CPU.
                std::thread::yield_now();
            } else {
                let armed = self.devices.iter().filter(|device| device.arm_cq()).count();
                let timeout = (armed < self.devices.len()).then_some(&UNARMED_SLEEP_TIMEOUT);
                // A completion that arrived just before its CQ was armed raises no event.
                if !self.poll_cqs() {
                    self.sleep(timeout);
                }
                idle_since = None;
            }
        }
    }

    /// Polls one batch from each device, so that a flood on one cannot starve another. Returns
    /// whether any device had completions.
    fn poll_cqs(&mut self) -> bool {
        self.devices.retain(|device| !device.is_lost());
        self.devices.iter().filter(|device| device.poll_cq()).count() > 0
    }

    /// Waits until a descriptor is readable, and consumes the events that ended the wait.
    fn sleep(&self, timeout: Option<&Timespec>) {
        let device_fds = self
            .devices
            .iter()
            .flat_map(|device| [device.raw.comp_channel_fd(), device.raw.async_fd()]);
        let mut fds: SmallVec<[_; INLINE_FDS]> = std::iter::once(self.poll_set.eventfd())
            .chain(device_fds)
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        activity::begin(ThreadState::Idle, Instant::now());
        // A signal or any other failure only causes one more round of polling.
        let _ = rustix::event::poll(&mut fds, timeout);
        activity::begin(ThreadState::Polling, Instant::now());
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(self.poll_set.eventfd(), &mut [0; 8]);
        }
        for (device, fds) in self.devices.iter().zip(fds[1..].chunks_exact(2)) {
            let (comp_channel, async_fd) = (fds[0].revents(), fds[1].revents());
            if (comp_channel | async_fd).intersects(PollFlags::HUP | PollFlags::ERR) {
                device.mark_lost("it was removed");
            }
            if !async_fd.is_empty() {
                self.handle_async_events(device);
            }
            if !comp_channel.is_empty() {
                device.take_cq_event();
            }
        }
    }

    fn handle_async_events(&self, device: &Device) {
        if device.handle_async_events() {
            self.setup.submit(SetupJob::RecheckPorts);
        }
    }
}
