//! The `rdma-polling` thread: it polls in batches, spins briefly, then sleeps.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use osd_net_msgr::perf::activity::{self, Doing};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};

use super::Setup;
use crate::device::{Device, Stat};
use crate::verbs::Completion;

/// A poller that never sleeps looks for asynchronous events once in so many rounds.
const ROUNDS_BETWEEN_EVENTS: u32 = 1024;

/// The devices of one polling thread, and the way to get its attention.
pub(super) struct Roster {
    devices: Mutex<Vec<Arc<Device>>>,
    changed: AtomicBool,
    stopped: AtomicBool,
    bell: OwnedFd,
}

impl Roster {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            devices: Mutex::default(),
            changed: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        }))
    }

    pub fn devices(&self) -> Vec<Arc<Device>> {
        self.devices.lock().clone()
    }

    pub fn add(&self, device: Arc<Device>) {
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
        // It fails only if the bell is ringing already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

pub(super) struct Poller {
    roster: Arc<Roster>,
    setup: Setup,
    spin: Duration,
    devices: Vec<Polled>,
    scratch: Vec<Completion>,
    to_wake: Vec<Waker>,
}

struct Polled {
    device: Arc<Device>,
    /// Whether a notice is asked for and has not come. Arming can be a system call.
    armed: bool,
}

impl Poller {
    pub fn new(roster: Arc<Roster>, setup: Setup, spin: Duration) -> Self {
        Self { roster, setup, spin, devices: Vec::new(), scratch: Vec::new(), to_wake: Vec::new() }
    }

    pub fn run(mut self) {
        let mut idle_since = None;
        for round in (0..ROUNDS_BETWEEN_EVENTS).cycle() {
            if self.roster.changed.swap(false, Ordering::SeqCst) {
                if self.roster.stopped.load(Ordering::SeqCst) {
                    return;
                }
                let devices = self.roster.devices().into_iter();
                self.devices = devices.map(|device| Polled { device, armed: false }).collect();
            }
            if round == 0 {
                activity::begin(Doing::Polling, Instant::now());
                self.devices.iter().for_each(|polled| self.take_events(&polled.device));
            }
            if self.poll_all() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < self.spin {
                // The task that we have just woken may need this very CPU.
                std::thread::yield_now();
            } else {
                self.arm();
                // A completion that came just before the arming gives no notice.
                if !self.poll_all() {
                    self.sleep();
                }
                idle_since = None;
            }
        }
    }

    /// One batch from each device in turn, so that a flood on one can't starve another.
    fn poll_all(&mut self) -> bool {
        self.devices.retain(|polled| !polled.device.is_lost());
        let poll = |busy, it: &Polled| it.device.poll(&mut self.scratch, &mut self.to_wake) || busy;
        self.devices.iter().fold(false, poll)
    }

    fn arm(&mut self) {
        for polled in self.devices.iter_mut().filter(|polled| !polled.armed) {
            polled.armed = true;
            if let Err(error) = polled.device.nic.arm() {
                polled.device.lose(&format!("its completion queue cannot be armed: {error}"));
            }
        }
    }

    fn sleep(&mut self) {
        let of_devices = self.devices.iter().flat_map(|polled| polled.device.nic.descriptors());
        let descriptors = std::iter::once(self.roster.bell.as_fd()).chain(of_devices);
        let mut watched: smallvec::SmallVec<[_; 9]> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        activity::begin(Doing::Idle, Instant::now());
        // After a signal or any other failure, the next round does no harm.
        let _ = rustix::event::poll(&mut watched, None);
        activity::begin(Doing::Polling, Instant::now());
        let ready: smallvec::SmallVec<[_; 9]> =
            watched.into_iter().map(|it| it.revents()).collect();
        if !ready[0].is_empty() {
            let _ = rustix::io::read(&self.roster.bell, &mut [0; 8]);
        }
        for (at, ready) in ready[1..].chunks_exact(2).enumerate() {
            let device = &self.devices[at].device;
            if ready.iter().any(|it| it.intersects(PollFlags::HUP | PollFlags::ERR)) {
                device.lose("it was removed");
            }
            if !ready[1].is_empty() {
                self.take_events(device);
            }
            if !ready[0].is_empty() {
                device.nic.take_notice();
                device.stats.add(Stat::PollerWakeups, 1);
                self.devices[at].armed = false;
            }
        }
    }

    fn take_events(&self, device: &Device) {
        if device.take_events() {
            self.setup.review();
        }
    }
}
