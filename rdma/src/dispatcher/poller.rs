//! The `rdma-polling` thread: it polls in batches, spins briefly, then sleeps.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use osd_net_msgr::perf::activity::{self, Doing};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};

use super::Setup;
use crate::device::{Device, ring};

/// A poller that never sleeps looks for asynchronous events once in so many rounds.
const ROUNDS_BETWEEN_EVENTS: u32 = 1024;

/// A worker that looks at a device may get other work, so the sleep then has an end.
const BACKSTOP: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// The devices of one polling thread, and the way to get its attention.
pub(super) struct Roster {
    devices: Mutex<Vec<Arc<Device>>>,
    changed: AtomicBool,
    stopped: AtomicBool,
    bell: Arc<OwnedFd>,
}

impl Roster {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            devices: Mutex::default(),
            changed: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into(),
        }))
    }

    pub fn devices(&self) -> Vec<Arc<Device>> {
        self.devices.lock().clone()
    }

    pub fn add(&self, device: Arc<Device>) {
        device.set_bell(self.bell.clone());
        self.devices.lock().push(device);
        self.ring();
    }

    pub fn drop_lost(&self) {
        let lost: Vec<_> = self.devices.lock().extract_if(.., |device| device.is_lost()).collect();
        if !lost.is_empty() {
            self.ring();
        }
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.ring();
    }

    fn ring(&self) {
        self.changed.store(true, Ordering::SeqCst);
        ring(&self.bell);
    }
}

pub(super) struct Poller {
    roster: Arc<Roster>,
    setup: Setup,
    spin: Duration,
    devices: Vec<Arc<Device>>,
}

impl Poller {
    pub fn new(roster: Arc<Roster>, setup: Setup, spin: Duration) -> Self {
        Self { roster, setup, spin, devices: Vec::new() }
    }

    pub fn run(mut self) {
        let mut idle_since = None;
        for round in (0..ROUNDS_BETWEEN_EVENTS).cycle() {
            if self.roster.changed.swap(false, Ordering::SeqCst) {
                if self.roster.stopped.load(Ordering::SeqCst) {
                    return;
                }
                self.devices = self.roster.devices();
            }
            if round == 0 {
                activity::begin(Doing::Polling, Instant::now());
                self.devices.iter().for_each(|device| self.take_events(device));
            }
            if self.poll_all() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < self.spin {
                // The task that we have just woken may need this very CPU.
                std::thread::yield_now();
            } else {
                let all_armed =
                    self.devices.iter().filter(|device| device.arm()).count() == self.devices.len();
                // A completion that came just before the arming gives no notice.
                if !self.poll_all() {
                    self.sleep((!all_armed).then_some(&BACKSTOP));
                }
                idle_since = None;
            }
        }
    }

    /// One batch from each device in turn, so that a flood on one can't starve another.
    fn poll_all(&mut self) -> bool {
        self.devices.retain(|device| !device.is_lost());
        self.devices.iter().filter(|device| device.poll()).count() > 0
    }

    fn sleep(&self, timeout: Option<&Timespec>) {
        let of_devices = self.devices.iter().flat_map(|device| device.nic.descriptors());
        let descriptors = std::iter::once(self.roster.bell.as_fd()).chain(of_devices);
        let mut watched: smallvec::SmallVec<[_; 9]> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        activity::begin(Doing::Idle, Instant::now());
        // After a signal or any other failure, the next round does no harm.
        let _ = rustix::event::poll(&mut watched, timeout);
        activity::begin(Doing::Polling, Instant::now());
        let ready: smallvec::SmallVec<[_; 9]> =
            watched.into_iter().map(|it| it.revents()).collect();
        if !ready[0].is_empty() {
            let _ = rustix::io::read(&self.roster.bell, &mut [0; 8]);
        }
        for (device, ready) in self.devices.iter().zip(ready[1..].chunks_exact(2)) {
            if ready.iter().any(|it| it.intersects(PollFlags::HUP | PollFlags::ERR)) {
                device.lose("it was removed");
            }
            if !ready[1].is_empty() {
                self.take_events(device);
            }
            if !ready[0].is_empty() {
                device.take_notice();
            }
        }
    }

    fn take_events(&self, device: &Device) {
        if device.take_events() {
            self.setup.review();
        }
    }
}
