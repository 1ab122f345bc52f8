//! Each worker's timer for `--store-delay`. tokio's own would add a millisecond or two, which is many times the
//! latency of a fast disk.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

thread_local! {
    static TIMER: RefCell<Weak<Timer>> = RefCell::default();
}

struct Timer {
    fd: AsyncFd<OwnedFd>,
    /// The waiters by their deadlines. Each is woken by the drop of its sender.
    waiters: RefCell<VecDeque<(Instant, oneshot::Sender<()>)>>,
}

/// Starts the calling worker's timer.
#[allow(deprecated, reason = "the descriptor is owned, and older tokio has no other call")]
pub(super) fn start() -> io::Result<()> {
    let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    let timer = Rc::new(Timer { fd: AsyncFd::new(fd)?, waiters: RefCell::default() });
    TIMER.set(Rc::downgrade(&timer));
    osd_net::spawn_local(async move {
        while let Ok(mut ready) = timer.fd.readable().await {
            ready.clear_ready();
            let (now, waiters) = (Instant::now(), &mut *timer.waiters.borrow_mut());
            waiters.drain(..waiters.partition_point(|(deadline, _)| *deadline <= now));
            waiters.front().into_iter().for_each(|(deadline, _)| timer.set(*deadline));
        }
    });
    Ok(())
}

/// Waits on a worker whose timer has been started.
pub(super) async fn sleep_until(deadline: Instant) {
    let (sender, receiver) = oneshot::channel();
    if let Some(timer) = TIMER.with_borrow(Weak::upgrade).filter(|_| deadline > Instant::now()) {
        let waiters = &mut *timer.waiters.borrow_mut();
        let place = waiters.partition_point(|(other, _)| *other <= deadline);
        waiters.insert(place, (deadline, sender));
        if place == 0 {
            timer.set(deadline);
        }
    } else {
        return;
    }
    let _ = receiver.await;
}

impl Timer {
    fn set(&self, deadline: Instant) {
        // A time of zero would stop the timer.
        let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let once = Itimerspec {
            it_value: left.try_into().expect("the delay has a limit"),
            it_interval: Default::default(),
        };
        timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &once).expect("the time is valid");
    }
}
