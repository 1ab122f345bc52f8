//! The state that a connection's handles share with its session task. Messages and commands go to
//! the task as [`Mail`], and the task publishes a [`Status`] in return.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::Pool;
use super::accept::Offer;
use super::backlog::{Backlog, Replies};
use super::budget::Limits;
use super::inspection::Gauges;
use crate::engine::{Account, Ends, Peer, Permit, Settings};
use crate::{EntityAddr, EntityType, Error, Message, SendError, Transport};

pub(crate) struct Mailbox {
    pub id: u64,
    pub peer_type: EntityType,
    pub peer_addr: EntityAddr,
    pub(super) gauges: Gauges,
    pub(super) limits: Arc<Limits>,
    /// The bytes that the task has charged to the budget for what it has read.
    pub(super) intake: AtomicUsize,
    max_message: usize,
    queue: Mutex<Queue>,
    /// This is set while delivery must pause, so that the task needs no lock between messages.
    halted: AtomicBool,
    /// This is set while a `send` waits for room.
    senders_wait: AtomicBool,
    room: Notify,
    status: Mutex<Status>,
    status_changed: Notify,
}

struct Queue {
    mail: Mail,
    backlog: Backlog,
    /// The reason why no more messages are taken.
    refusal: Option<Error>,
    aborted: bool,
    lossy: bool,
    /// This is set from [`Mailbox::drop_link`] until the task has freed the link's memory.
    is_dropping_link: bool,
    refuses_offers: bool,
    /// This is set only while the task sleeps, so that a batch of messages wakes it once.
    waker: Option<Waker>,
}

/// Everything that has been left for the task since it last collected its mail.
#[derive(Default)]
pub(super) struct Mail {
    pub messages: Vec<(Message, Account)>,
    /// The time at which the first message woke the task.
    pub woken_at: Option<Instant>,
    /// The links that the peer has opened for this session.
    pub offers: Vec<Offer>,
    pub close: bool,
    /// The session must end at once, for this reason.
    pub abort: Option<Error>,
    /// The link must be dropped, for this reason.
    pub link_fault: Option<Error>,
}

impl Mail {
    fn is_empty(&self) -> bool {
        let has_orders = self.close || self.abort.is_some() || self.link_fault.is_some();
        self.messages.is_empty() && self.offers.is_empty() && !has_orders
    }
}

#[derive(Default)]
pub(crate) struct Status {
    pub phase: Phase,
    /// The number of failed attempts to connect, and the latest fault.
    pub failures: (u64, Option<Error>),
    pub peer: Option<Peer>,
    pub ends: Option<Ends>,
    pub transport: Transport,
    pub fallback: Option<String>,
    /// The reference is weak, so that a handle which outlives its link pins no memory.
    pub pool: Option<Weak<dyn Pool>>,
}

#[derive(Default)]
pub(crate) enum Phase {
    #[default]
    Linking,
    Ready,
    Ended(Error),
}

/// Any thread may call these methods.
impl Mailbox {
    /// Queues a message for the task.
    pub fn post(&self, mut message: Message, account: Account) -> Result<(), SendError> {
        if message.size() > self.max_message {
            return Err(SendError::TooLarge(Box::new(message)));
        }
        // A received message that is sent on is bounded by this queue instead of its throttle.
        message.permit = Permit::default();
        message.data.unshare_if_tiny();
        let mut queue = self.queue.lock();
        if let Some(reason) = &queue.refusal {
            return Err(SendError::Closed(Box::new(message), reason.clone()));
        }
        if matches!(account, Account::Sent) && queue.backlog.is_full(account) {
            if !self.senders_wait.swap(true, Ordering::Relaxed) {
                self.wake_task(queue);
            }
            return Err(SendError::Full(Box::new(message)));
        }
        if let Err(reason) = queue.backlog.check_replies() {
            drop(queue);
            self.abort(reason.clone());
            return Err(SendError::Closed(Box::new(message), reason));
        }
        let has_grown = queue.backlog.add(account, message.cost());
        queue.mail.messages.push((message, account));
        if queue.waker.is_some() {
            queue.mail.woken_at = Some(Instant::now());
        }
        self.wake_task(queue);
        if has_grown {
            self.limits.budget.enforce();
        }
        Ok(())
    }

    /// Returns a future that completes when a `send` should try again.
    pub fn room(&self) -> Notified<'_> {
        self.room.notified()
    }

    /// Refuses new messages, and asks the task to end the session once its queue is empty.
    pub fn close(&self) {
        let mut queue = self.queue.lock();
        queue.refusal.get_or_insert(Error::Shutdown);
        queue.mail.close = true;
        self.wake_task(queue);
        self.room.notify_waiters();
    }

    /// Asks the task to end the session at once. The first reason is the one that is reported.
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
        self.queue.lock().backlog.bytes()
    }

    /// Returns the bytes that dropping the link would free, and whether it is being dropped
    /// already.
    pub(super) fn droppable(&self) -> (usize, bool) {
        let queue = self.queue.lock();
        let bytes = queue.backlog.droppable() + self.intake.load(Ordering::Relaxed);
        (bytes, queue.aborted || queue.is_dropping_link)
    }

    /// Drops the link to free its memory. That ends a lossy session, and only delays a lossless
    /// one.
    pub(super) fn drop_link(&self, reason: Error) {
        let mut queue = self.queue.lock();
        if queue.lossy {
            drop(queue);
            return self.abort(reason);
        }
        (queue.mail.link_fault, queue.is_dropping_link) = (Some(reason), true);
        self.wake_task(queue);
    }

    pub fn status<T>(&self, read: impl FnOnce(&Status) -> T) -> T {
        read(&self.status.lock())
    }

    /// Waits until `read` finds what it wants in the status.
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
        let is_halted = queue.aborted || queue.backlog.is_full(Account::Replied);
        self.halted.store(is_halted, Ordering::Relaxed);
    }
}

/// Only the session's task calls these methods.
impl Mailbox {
    pub(super) fn new(
        (peer_type, peer_addr): (EntityType, EntityAddr),
        settings: &Settings,
        limits: Arc<Limits>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let queue = Queue {
            mail: Mail::default(),
            backlog: Backlog::new(settings, &limits),
            refusal: None,
            aborted: false,
            lossy: false,
            is_dropping_link: false,
            refuses_offers: false,
            waker: None,
        };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            peer_type,
            peer_addr,
            gauges: Gauges::default(),
            limits,
            intake: AtomicUsize::new(0),
            max_message: settings.max_message_bytes as usize,
            queue: Mutex::new(queue),
            halted: AtomicBool::new(false),
            senders_wait: AtomicBool::new(false),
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

    /// Takes messages off the backlog. Returns whether that has let delivery resume.
    pub(super) fn release(&self, costs: [usize; 2]) -> bool {
        let mut queue = self.queue.lock();
        let was_halted = self.is_halted();
        queue.backlog.release(costs);
        self.update_halted(&queue);
        if self.senders_wait.load(Ordering::Relaxed) && !queue.backlog.is_full(Account::Sent) {
            self.senders_wait.store(false, Ordering::Relaxed);
            self.room.notify_waiters();
        }
        was_halted && !self.is_halted()
    }

    /// Takes note of a link that has become ready.
    pub(super) fn link(&self, dialled: bool, lossy: bool) {
        let mut queue = self.queue.lock();
        queue.lossy = lossy;
        queue.backlog.link(dialled, lossy, &self.limits);
        self.update_halted(&queue);
        drop(queue);
        self.limits.budget.enforce();
    }

    /// Reports that the task has carried out [`drop_link`](Self::drop_link).
    pub(super) fn link_dropped(&self) {
        self.queue.lock().is_dropping_link = false;
    }

    /// Frees the spare capacity that a burst has left.
    pub(super) fn shrink(&self) {
        self.queue.lock().mail.messages.shrink_to_fit();
    }

    pub(super) fn replies(&self) -> Replies {
        self.queue.lock().backlog.replies()
    }

    /// Returns whether senders or deliveries wait for the peer to read what is queued.
    pub(super) fn is_full(&self) -> bool {
        self.is_halted() || self.senders_wait.load(Ordering::Relaxed)
    }

    /// Registers the task to be woken by the next mail. Returns `false` if there is mail already.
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

    /// Releases the backlog, and returns the last mail. The session must have been aborted and
    /// taken out of the registry, so that no more can come.
    pub(super) fn seal(&self) -> Mail {
        let mut queue = self.queue.lock();
        queue.refuses_offers = true;
        let all = queue.backlog.bytes();
        queue.backlog.release(all);
        std::mem::take(&mut queue.mail)
    }
}
