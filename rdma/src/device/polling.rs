//! Polls a device's CQ, and dispatches each completion to the event queue of its QP.
//!
//! Two kinds of thread poll:
//!
//! - The `rdma-polling` thread calls [`Device::poll_cq`] until the CQ has been empty for a while.
//!   It then calls [`Device::arm_cq`], polls once more, and sleeps on the completion channel. When
//!   a CQ event wakes it, it calls [`Device::take_cq_event`].
//! - A worker that spins for a reply polls the CQ itself, through `BusyPoll`: `begin`, any number
//!   of `poll`s, and `end`. This saves each message two thread wake-ups.
//!
//! The CQ is not armed while a worker busy-polls, because a CQ event would wake the polling thread
//! for nothing. The last worker to stop arms it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use osd_net_msgr::transport::BusyPoll;

use super::open_device::Device;
use super::qp_events::{QpEventQueue, QpType};
use super::stats::Stat;
use crate::verbs::{Completion, Cq, WcError};

/// How many completions are polled from one device before the next device has its turn.
const POLL_BATCH: usize = 32;

const MAX_BATCHES_TO_EMPTY: usize = 64;

/// Makes a non-blocking eventfd readable.
pub(crate) fn signal_eventfd(eventfd: &OwnedFd) {
    // The write fails only if the counter is full, and then the eventfd is readable already.
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}

impl Device {
    /// Tells the device how to wake its polling thread. Only the first call has an effect.
    pub(crate) fn set_poller_eventfd(&self, eventfd: Arc<OwnedFd>) {
        let _ = self.polling.poller_eventfd.set(eventfd);
    }

    /// Polls and dispatches one batch of completions. Returns whether there were any.
    pub(crate) fn poll_cq(&self) -> bool {
        let (cq, wakers) = &mut *self.polling.cq.lock();
        self.dispatch_batch(cq, wakers)
    }

    /// Polls until the CQ is empty, or for long enough to pass what a busy one has held.
    pub(crate) fn empty_cq(&self) {
        let _ = (0..MAX_BATCHES_TO_EMPTY).any(|_| !self.poll_cq());
    }

    /// Arms the CQ unless a worker is busy-polling. Returns whether the caller can rely on a CQ
    /// event for the next completion.
    pub(crate) fn arm_cq(&self) -> bool {
        let no_busy_pollers = self.polling.busy_pollers.load(SeqCst) == 0;
        if no_busy_pollers
            && !self.polling.is_armed.swap(true, SeqCst)
            && let Err(error) = self.raw.req_notify_cq()
        {
            self.mark_lost(&format!("its completion queue cannot be armed: {error}"));
        }
        no_busy_pollers
    }

    /// Consumes the CQ event that woke the polling thread, after which the CQ is no longer armed.
    pub(crate) fn take_cq_event(&self) {
        self.raw.get_cq_event();
        self.stats.add(Stat::PollerWakeups, 1);
        self.polling.is_armed.store(false, SeqCst);
    }

    /// Regains the SRQ buffers that the driver has lost with a QP. The credit pool does not promise those
    /// that a QP may still hold. Call this on the thread that destroys QPs.
    pub(crate) fn account_for_missing_srq_buffers(&self) {
        if self.srq.missing() > 0 {
            let on_srq = self.qps.iter().filter(|queue| queue.qp_type == QpType::RcOnSrq);
            let oldest = on_srq.map(|queue| queue.latest_srq_seq()).min();
            // A destroyed QP can have left completions in the CQ. A busy one is tried again later.
            let (cq, wakers) = &mut *self.polling.cq.lock();
            if (0..MAX_BATCHES_TO_EMPTY).any(|_| !self.dispatch_batch(cq, wakers))
                && !self.is_lost()
            {
                let regained = cq.regain_srq_buffers(oldest.unwrap_or(u64::MAX));
                self.stats.add(Stat::ReceiveBuffersRegained, regained);
            }
        }
        self.credit_pool.set_missing(self.srq.missing());
    }

    fn dispatch_batch(&self, cq: &mut Cq, wakers: &mut Vec<Waker>) -> bool {
        let batch = match cq.poll(POLL_BATCH) {
            Ok(batch) if batch.len() == 0 => return false,
            Ok(batch) => batch,
            Err(error) => {
                self.mark_lost(&error.to_string());
                return false;
            }
        };
        // Consecutive completions often belong to one QP, so the latest look-up is kept.
        let mut latest: Option<(u32, Arc<QpEventQueue>)> = None;
        for (qpn, completion) in batch {
            self.count_completion(&completion);
            if latest.as_ref().is_none_or(|(latest_qpn, _)| *latest_qpn != qpn) {
                latest = self.event_queue(qpn).map(|queue| (qpn, queue));
            }
            // If the QP is gone the completion is dropped, which reposts its SRQ buffer.
            wakers.extend(latest.as_ref().and_then(|(_, queue)| queue.push(completion)));
        }
        self.stats.add(Stat::PollBatches, 1);
        self.stats.add(Stat::TaskWakeups, wakers.len());
        // The tasks are woken last, so that each runs once for the whole batch.
        wakers.drain(..).for_each(Waker::wake);
        true
    }

    fn count_completion(&self, completion: &Completion) {
        let stat = match completion {
            Completion::SrqRecv(_) => Stat::ReceiveCompletions,
            Completion::Success(wr) if wr.is_recv() => Stat::ReceiveCompletions,
            Completion::Success(_) => Stat::SendCompletions,
            Completion::Error { error: WcError::RnrRetryExceeded, .. } => Stat::RnrFailures,
            Completion::Error { wr: Some(wr), .. } if wr.is_unsignaled() => {
                Stat::FlushedUnsignalled
            }
            Completion::Error { .. } => return,
        };
        self.stats.add(stat, 1);
    }
}

impl BusyPoll for Device {
    fn begin(&self) {
        self.polling.busy_pollers.fetch_add(1, SeqCst);
    }

    fn poll(&self) -> bool {
        // If another thread holds the lock, that thread dispatches the completions.
        !self.is_lost()
            && self.polling.cq.try_lock().is_some_and(|mut guard| {
                let (cq, wakers) = &mut *guard;
                self.dispatch_batch(cq, wakers)
            })
    }

    fn end(&self) {
        self.polling.busy_pollers.fetch_sub(1, SeqCst);
        // A completion that arrived before the CQ was armed raises no event, so the CQ is polled
        // once more. There may be more than one batch, and the polling thread takes the rest.
        if !self.is_lost()
            && self.arm_cq()
            && self.poll_cq()
            && let Some(eventfd) = self.polling.poller_eventfd.get()
        {
            signal_eventfd(eventfd);
        }
    }
}
