//! What a connection's handles share with its task: a queue one way, and a status the other.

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
    /// What the task has charged for bytes that it has read.
    pub(super) intake: AtomicUsize,
    max_message: usize,
    queue: Mutex<Queue>,
    /// Set while deliveries must pause, so that the task needs no lock between messages.
    halted: AtomicBool,
    /// Set while a `send` waits.
    senders_wait: AtomicBool,
    room: Notify,
    status: Mutex<Status>,
    status_changed: Notify,
}

struct Queue {
    mail: Mail,
    backlog: Backlog,
    /// Why no more messages are taken.
    refusal: Option<Error>,
    aborted: bool,
    lossy: bool,
    /// Set from a drop for the budget's sake until the task has let go of the link.
    is_dropping_link: bool,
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
    /// Why the link is to be dropped.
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
        self.queue.lock().backlog.bytes()
    }

    /// What dropping its link would free, and whether that is under way.
    pub(super) fn droppable(&self) -> (usize, bool) {
        let queue = self.queue.lock();
        let bytes = queue.backlog.droppable() + self.intake.load(Ordering::Relaxed);
        (bytes, queue.aborted || queue.is_dropping_link)
    }

    /// That ends a lossy session, and costs a lossless one nothing but time.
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

/// The task's side.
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

    /// Takes messages off the backlog. Says whether deliveries can go on as a result.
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

    /// A link has come into service.
    pub(super) fn link(&self, dialled: bool, lossy: bool) {
        let mut queue = self.queue.lock();
        queue.lossy = lossy;
        queue.backlog.link(dialled, lossy, &self.limits);
        self.update_halted(&queue);
        drop(queue);
        self.limits.budget.enforce();
    }

    /// The task has obeyed [`drop_link`](Self::drop_link), and given the link's memory back.
    pub(super) fn link_dropped(&self) {
        self.queue.lock().is_dropping_link = false;
    }

    /// Frees the room that a burst has left.
    pub(super) fn shrink(&self) {
        self.queue.lock().mail.messages.shrink_to_fit();
    }

    pub(super) fn replies(&self) -> Replies {
        self.queue.lock().backlog.replies()
    }

    /// Whether senders or deliveries wait for the peer to take what is queued.
    pub(super) fn is_full(&self) -> bool {
        self.is_halted() || self.senders_wait.load(Ordering::Relaxed)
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
        let all = queue.backlog.bytes();
        queue.backlog.release(all);
        std::mem::take(&mut queue.mail)
    }
}
