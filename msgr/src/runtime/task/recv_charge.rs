//! Charges the memory budget for what a session has read, and pauses its reads while there is no
//! room.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use super::link_io::LinkIo;
use crate::Counter;
use crate::proto::{Backpressure, RecvUsage, Session};
use crate::runtime::budget::{CHARGE_UNIT, Charge, OverQuotaPermit, PolicyLimits};
use crate::runtime::mailbox::Mailbox;
use crate::runtime::messenger_state::MessengerState;
use crate::types::BoxFuture;

pub(super) struct RecvCharge {
    charge: Charge,
    /// The usage at the end of the latest turn.
    usage: RecvUsage,
    /// The permit to exceed the quota, and the number of the frame that it is for.
    over_quota: Option<(OverQuotaPermit, u64)>,
    /// The wait for room in the quota, and when it began.
    waiting: Option<(Instant, BoxFuture<Option<OverQuotaPermit>>)>,
}

impl RecvCharge {
    pub(super) fn new(limits: &PolicyLimits) -> Self {
        let charge = Charge::new(&limits.budget, Some(&limits.recv));
        Self { charge, usage: RecvUsage::default(), over_quota: None, waiting: None }
    }

    pub(super) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Returns the charged bytes, and the rest of the frame if this connection has the permit to
    /// exceed the quota. Only one connection has that, so it must finish its frame quickly.
    pub(super) fn stall_check_bytes(&self) -> usize {
        self.bytes() + self.over_quota.as_ref().map_or(0, |_| self.usage.missing)
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Returns the most bytes that this turn may read, or `None` if it must wait for room.
    pub(super) fn poll_room(
        &mut self,
        cx: &mut Context<'_>,
        session: &mut Session,
        messenger: &MessengerState,
        mailbox: &Mailbox,
        now: Instant,
    ) -> Option<usize> {
        let (quota, usage) = (&mailbox.limits.recv, self.usage);
        let needs_room = self.bytes() > 0 && self.over_quota.is_none() && session.wants_input();
        if !needs_room || quota.fits(usage) {
            self.waiting = None;
        } else {
            let (_, waiting) = self.waiting.get_or_insert_with(|| {
                messenger.counters.add(Counter::MemoryWaits);
                (now, Box::pin(quota.clone().wait_for_frame(usage)))
            });
            if let Poll::Ready(permit) = waiting.as_mut().poll(cx) {
                self.over_quota = permit.map(|permit| (permit, usage.frames));
                self.waiting = None;
            }
        }
        let no_progress_since =
            self.waiting.as_ref().map(|(since, _)| quota.served_at().max(*since));
        session.set_backpressure(Backpressure {
            no_progress_since,
            is_blocked_on_peer: mailbox.is_blocked_on_peer(),
        });
        // Only the current frame has been checked against the quota, so little more is read.
        let max = if quota.is_half_full() { usage.missing + CHARGE_UNIT } else { usize::MAX };
        self.waiting.is_none().then_some(max)
    }

    /// Measures and charges what is held now. Call this at the end of each turn.
    pub(super) fn update(&mut self, session: &mut Session, io: &mut LinkIo, mailbox: &Mailbox) {
        let measure = |session: &Session, io: &mut LinkIo| {
            let usage = session.recv_usage();
            RecvUsage { held: usage.held + io.footprint(), ..usage }
        };
        self.usage = measure(session, io);
        if self.usage.held >= CHARGE_UNIT && mailbox.limits.recv.is_half_full() {
            session.unshare_input();
            io.unshare();
            self.usage = measure(session, io);
        }
        let has_grown = self.charge.set(self.usage.held);
        let bytes = self.bytes();
        mailbox.recv_bytes.store(bytes, Relaxed);
        // The permit covers its message until that is dispatched.
        self.over_quota.take_if(|(_, frame)| {
            bytes == 0 || *frame != self.usage.frames && !session.is_throttled()
        });
        self.over_quota.iter().for_each(|(permit, _)| permit.set(bytes));
        if has_grown {
            mailbox.limits.budget.enforce();
        }
    }

    /// Gives back the charge, the permit and the place in the quota's queue.
    pub(super) fn release(&mut self, mailbox: &Mailbox) {
        mailbox.recv_bytes.store(0, Relaxed);
        *self = Self::new(&mailbox.limits);
    }
}
