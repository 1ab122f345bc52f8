//! What a connection's handles share with its task: a queue one way, and a status the other.

use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::Pool;
use super::accept::Offer;
use super::inspection::Gauges;
use crate::engine::{Account, Ends, Peer, Permit, Settings};
use crate::{EntityAddr, EntityType, Error, Message, SendError, Transport};

/// If both sides paused for their replies, neither would read the other's. So the side that
/// dialled the link pauses only at this many budgets.
const DIALER_BUDGETS: usize = 16;

/// Requests that were delivered before a pause are still answered. A peer that lets those
/// answers pile up to this many budgets is dropped.
const MOST_BUDGETS: usize = 32;

pub(crate) struct Mailbox {
    pub id: u64,
    pub peer_type: EntityType,
    pub peer_addr: EntityAddr,
    pub(super) gauges: Gauges,
    budget: usize,
    max_message: usize,
    queue: Mutex<Queue>,
    /// Set while deliveries must pause, so that the task needs no lock between messages.
    halted: AtomicBool,
    room: Notify,
    status: Mutex<Status>,
    status_changed: Notify,
}

#[derive(Default)]
struct Queue {
    mail: Mail,
    /// The cost of the messages that were taken and not yet released, by account.
    backlog: [usize; 2],
    /// Why no more messages are taken.
    refusal: Option<Error>,
    aborted: bool,
    dialled: bool,
    refuses_offers: bool,
    /// Set only while the task sleeps, so that a batch wakes it once.
    waker: Option<Waker>,
}

/// What has been left for the task since it last looked.
#[derive(Default)]
pub(super) struct Mail {
    pub messages: Vec<(Message, Account)>,
    /// When the first of them woke the task.
    pub woken_at: Option<Instant>,
    pub offers: Vec<Offer>,
    pub close: bool,
    pub abort: Option<Error>,
}

impl Mail {
    fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.offers.is_empty() && !self.close && self.abort.is_none()
    }
}

#[derive(Default)]
pub(crate) struct Status {
    pub phase: Phase,
    /// How many attempts at a link have failed, and why the latest did.
    pub failures: (u64, Option<Error>),
    pub peer: Option<Peer>,
    pub ends: Option<Ends>,
    pub transport: Transport,
    pub fallback: Option<String>,
    /// Weak, so that a handle which outlives its link pins no memory.
    pub pool: Option<Weak<dyn Pool>>,
}

#[derive(Default)]
pub(crate) enum Phase {
    #[default]
    Linking,
    Ready,
    Ended(Error),
}

/// The handles' side.
impl Mailbox {
    pub fn post(&self, mut message: Message, account: Account) -> Result<(), SendError> {
        if message.size() > self.max_message {
            return Err(SendError::TooLarge(Box::new(message)));
        }
        // A received message that is sent on is bounded by this queue instead of its throttle.
        message.permit = Permit::default();
        let mut queue = self.queue.lock();
        if let Some(reason) = &queue.refusal {
            return Err(SendError::Closed(Box::new(message), reason.clone()));
        }
        if matches!(account, Account::Sent) && queue.backlog[account as usize] >= self.budget {
            return Err(SendError::Full(Box::new(message)));
        }
        let (found, limit) =
            (queue.backlog[account as usize], MOST_BUDGETS * self.budget + self.max_message);
        if let Err(reason) = Error::check_limit(
            "a backlog of replies",
            found as u64,
            limit as u64,
            "ms_send_queue_bytes",
        ) {
            drop(queue);
            self.abort(reason.clone());
            return Err(SendError::Closed(Box::new(message), reason));
        }
        queue.backlog[account as usize] += message.cost();
        queue.mail.messages.push((message, account));
        if queue.waker.is_some() {
            queue.mail.woken_at = Some(Instant::now());
        }
        self.wake_task(queue);
        Ok(())
    }

    pub fn room(&self) -> Notified<'_> {
        self.room.notified()
    }

    pub fn close(&self) {
        let mut queue = self.queue.lock();
        queue.refusal.get_or_insert(Error::Shutdown);
        queue.mail.close = true;
        self.wake_task(queue);
        self.room.notify_waiters();
    }

    pub fn abort(&self, reason: Error) {
        let mut queue = self.queue.lock();
        if !std::mem::replace(&mut queue.aborted, true) {
            queue.refusal = Some(reason.clone());
            queue.mail.abort = Some(reason);
        }
        self.wake_task(queue);
        self.room.notify_waiters();
    }

    pub fn is_closed(&self) -> bool {
        self.queue.lock().refusal.is_some()
    }

    pub fn backlog(&self) -> [usize; 2] {
        self.queue.lock().backlog
    }

    pub fn status<T>(&self, read: impl FnOnce(&Status) -> T) -> T {
        read(&self.status.lock())
    }

    pub async fn wait_for<T>(&self, read: impl Fn(&Status) -> Option<T>) -> T {
        loop {
            let changed = self.status_changed.notified();
            if let Some(found) = self.status(&read) {
                return found;
            }
            changed.await;
        }
    }

    /// Hands a peer's link to the session, or back if that has gone.
    pub(super) fn offer(&self, offer: Offer) -> Option<Offer> {
        let mut queue = self.queue.lock();
        if queue.refuses_offers {
            return Some(offer);
        }
        queue.mail.offers.push(offer);
        self.wake_task(queue);
        None
    }

    fn wake_task(&self, mut queue: MutexGuard<'_, Queue>) {
        self.update_halted(&queue);
        let waker = queue.waker.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }

    fn update_halted(&self, queue: &Queue) {
        let budgets = if queue.dialled { DIALER_BUDGETS } else { 1 };
        let overdrawn = queue.backlog[Account::Replied as usize] >= budgets * self.budget;
        self.halted.store(queue.aborted || overdrawn, Ordering::Relaxed);
    }
}

/// The task's side.
impl Mailbox {
    pub(super) fn new(
        (peer_type, peer_addr): (EntityType, EntityAddr),
        settings: &Settings,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            peer_type,
            peer_addr,
            gauges: Gauges::default(),
            budget: settings.send_queue_bytes as usize,
            max_message: settings.max_message_bytes as usize,
            queue: Mutex::default(),
            halted: AtomicBool::new(false),
            room: Notify::new(),
            status: Mutex::default(),
            status_changed: Notify::new(),
        }
    }

    /// Swaps the mail for `empty`, whose buffers are used again.
    pub(super) fn collect(&self, empty: &mut Mail) {
        let mut queue = self.queue.lock();
        queue.waker = None;
        std::mem::swap(&mut queue.mail, empty);
    }

    /// Takes messages off the budgets. Says whether deliveries can go on as a result.
    pub(super) fn release(&self, costs: [usize; 2]) -> bool {
        let mut queue = self.queue.lock();
        let is_full = |queue: &Queue| queue.backlog[Account::Sent as usize] >= self.budget;
        let (was_full, was_halted) = (is_full(&queue), self.is_halted());
        queue.backlog = [0, 1].map(|account| queue.backlog[account] - costs[account]);
        self.update_halted(&queue);
        if was_full && !is_full(&queue) {
            self.room.notify_waiters();
        }
        was_halted && !self.is_halted()
    }

    /// Says which side dialled the link that has just come into service.
    pub(super) fn set_dialled(&self, dialled: bool) {
        let mut queue = self.queue.lock();
        queue.dialled = dialled;
        self.update_halted(&queue);
    }

    /// Asks to be woken by the next mail, unless some is there already.
    pub(super) fn sleep(&self, waker: &Waker) -> bool {
        let mut queue = self.queue.lock();
        let idle = queue.mail.is_empty();
        queue.waker = idle.then(|| waker.clone());
        idle
    }

    pub(super) fn is_halted(&self) -> bool {
        self.halted.load(Ordering::Relaxed)
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.is_halted() && self.queue.lock().aborted
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status.lock());
        self.status_changed.notify_waiters();
    }

    /// Takes the last mail. No more comes, since the connection was aborted before.
    pub(super) fn seal(&self) -> Mail {
        let mut queue = self.queue.lock();
        queue.refuses_offers = true;
        std::mem::take(&mut queue.mail)
    }
}
