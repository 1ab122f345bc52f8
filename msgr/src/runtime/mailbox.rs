//! The state that a connection's handles share with its session task. Messages and commands go to
//! the task as [`Mail`], and the task publishes a [`Status`] in return.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::budget::PolicyLimits;
use super::pending_link::PendingLink;
use super::queue_charges::{QueueCharges, ReplySize};
use super::status::{Gauges, Phase, Status};
use crate::proto::{PeerKey, QueueLimit, QueuedBytes, SessionId, Settings, Side};
use crate::runtime::clock;
use crate::{EntityAddr, EntityType, Error, Message, Permit, SendError};

pub(crate) struct Mailbox {
    pub id: SessionId,
    pub peer_type: EntityType,
    pub peer_addr: EntityAddr,
    pub gauges: Gauges,
    pub(super) limits: Arc<PolicyLimits>,
    /// The bytes that the task has charged to the budget for what it has read.
    pub(super) recv_bytes: AtomicUsize,
    max_message: usize,
    queue: Mutex<Queue>,
    /// This is set while dispatch must pause, so that the task needs no lock between messages.
    dispatch_paused: AtomicBool,
    /// This is set while a `send` waits for room.
    senders_wait: AtomicBool,
    send_room: Notify,
    status: Mutex<Status>,
    status_changed: Notify,
}

struct Queue {
    mail: Mail,
    charges: QueueCharges,
    /// The reason why no more messages are taken.
    refusal: Option<Error>,
    aborted: bool,
    lossy: bool,
    /// This is set from [`Mailbox::drop_link`] until the task has freed the link's memory.
    is_dropping_link: bool,
    /// This is set only while the task sleeps, so that a batch of messages wakes it once.
    waker: Option<Waker>,
}

/// Everything that has been left for the task since it last took its mail.
#[derive(Default)]
pub(super) struct Mail {
    pub messages: Vec<(Message, QueueLimit)>,
    /// The time at which the first message woke the task.
    pub woken_at: Option<Instant>,
    /// The links that the peer has opened for this session.
    pub links: Vec<PendingLink>,
    pub close: bool,
    /// The session must end at once, for this reason.
    pub abort: Option<Error>,
    /// The link must be dropped, for this reason.
    pub link_fault: Option<Error>,
}

impl Mail {
    fn is_empty(&self) -> bool {
        let has_commands = self.close || self.abort.is_some() || self.link_fault.is_some();
        self.messages.is_empty() && self.links.is_empty() && !has_commands
    }
}

/// Any thread may call these methods.
impl Mailbox {
    pub(super) fn new(
        (peer_type, peer_addr): PeerKey,
        settings: &Settings,
        limits: Arc<PolicyLimits>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let queue = Queue {
            mail: Mail::default(),
            charges: QueueCharges::new(settings, &limits),
            refusal: None,
            aborted: false,
            lossy: false,
            is_dropping_link: false,
            waker: None,
        };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            peer_type,
            peer_addr,
            gauges: Gauges::default(),
            limits,
            recv_bytes: AtomicUsize::new(0),
            max_message: settings.max_message_bytes as usize,
            queue: Mutex::new(queue),
            dispatch_paused: AtomicBool::new(false),
            senders_wait: AtomicBool::new(false),
            send_room: Notify::new(),
            status: Mutex::default(),
            status_changed: Notify::new(),
        }
    }

    /// Queues a message for the task.
    pub(crate) fn post(&self, mut message: Message, limit: QueueLimit) -> Result<(), SendError> {
        if message.size() > self.max_message {
            return Err(SendError::TooLarge(Box::new(message)));
        }
        // A received message that is sent on is bounded by this queue instead of its throttle.
        message.permit = Permit::default();
        message.data.copy_if_tiny();
        let mut queue = self.queue.lock();
        if let Some(reason) = &queue.refusal {
            return Err(SendError::Closed(Box::new(message), reason.clone()));
        }
        if matches!(limit, QueueLimit::Send) && queue.charges.is_send_full() {
            if !self.senders_wait.swap(true, Ordering::Relaxed) {
                self.wake_task(queue);
            }
            return Err(SendError::Full(Box::new(message)));
        }
        if let Err(reason) = queue.charges.check_replies() {
            drop(queue);
            self.abort(reason.clone());
            return Err(SendError::Closed(Box::new(message), reason));
        }
        let has_grown = queue.charges.add(limit, message.cost());
        queue.mail.messages.push((message, limit));
        if queue.waker.is_some() {
            queue.mail.woken_at = Some(clock::now());
        }
        self.wake_task(queue);
        if has_grown {
            self.limits.budget.enforce();
        }
        Ok(())
    }

    /// Returns a future that completes when a `send` should try again.
    pub(crate) fn send_room_notified(&self) -> Notified<'_> {
        self.send_room.notified()
    }

    /// Refuses new messages, and asks the task to end the session once its queue is empty.
    pub(crate) fn close(&self) {
        let mut queue = self.queue.lock();
        queue.refusal.get_or_insert(Error::Shutdown);
        queue.mail.close = true;
        self.wake_task(queue);
        self.send_room.notify_waiters();
    }

    /// Asks the task to end the session at once. The first reason is the one that is reported.
    pub(crate) fn abort(&self, reason: Error) {
        let mut queue = self.queue.lock();
        if !std::mem::replace(&mut queue.aborted, true) {
            queue.refusal = Some(reason.clone());
            queue.mail.abort = Some(reason);
        }
        self.wake_task(queue);
        self.send_room.notify_waiters();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.queue.lock().refusal.is_some()
    }

    pub(crate) fn queued_bytes(&self) -> QueuedBytes {
        self.queue.lock().charges.bytes()
    }

    /// Returns the bytes that dropping the link would free. That is 0 if it is being dropped already.
    pub(super) fn droppable_bytes(&self) -> usize {
        let queue = self.queue.lock();
        if queue.aborted || queue.is_dropping_link {
            return 0;
        }
        queue.charges.droppable() + self.recv_bytes.load(Ordering::Relaxed)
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

    pub(crate) fn status<T>(&self, read: impl FnOnce(&Status) -> T) -> T {
        read(&self.status.lock())
    }

    /// Waits until `read` finds what it wants in the status.
    pub(crate) async fn wait_for<T>(&self, read: impl Fn(&Status) -> Option<T>) -> T {
        loop {
            let changed = self.status_changed.notified();
            if let Some(found) = self.status(&read) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits until the session has ended, and returns the reason.
    pub(crate) async fn ended(&self) -> Error {
        self.wait_for(|status| match &status.phase {
            Phase::Closed(reason) => Some(reason.clone()),
            _ => None,
        })
        .await
    }

    /// Passes a link that the peer has opened to the task.
    pub(super) fn post_link(&self, link: PendingLink) {
        let mut queue = self.queue.lock();
        queue.mail.links.push(link);
        self.wake_task(queue);
    }

    fn wake_task(&self, mut queue: MutexGuard<'_, Queue>) {
        self.update_dispatch_paused(&queue);
        let waker = queue.waker.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }

    fn update_dispatch_paused(&self, queue: &Queue) {
        let is_paused = queue.aborted || queue.charges.is_reply_full();
        self.dispatch_paused.store(is_paused, Ordering::Relaxed);
    }
}

/// Only the session's task calls these methods.
impl Mailbox {
    /// Swaps the mail for `empty`, whose buffers are used again.
    pub(super) fn take_mail(&self, empty: &mut Mail) {
        let mut queue = self.queue.lock();
        queue.waker = None;
        std::mem::swap(&mut queue.mail, empty);
    }

    /// Releases messages that were written or acknowledged. Returns whether that has let dispatch resume.
    pub(super) fn release(&self, released: QueuedBytes) -> bool {
        let mut queue = self.queue.lock();
        let was_paused = self.is_dispatch_paused();
        queue.charges.release(released);
        self.update_dispatch_paused(&queue);
        if self.senders_wait.load(Ordering::Relaxed) && !queue.charges.is_send_full() {
            self.senders_wait.store(false, Ordering::Relaxed);
            self.send_room.notify_waiters();
        }
        was_paused && !self.is_dispatch_paused()
    }

    /// Lets senders and dispatch go on if the budget has room again.
    pub(super) fn recheck_limits(&self) {
        self.release(QueuedBytes::default());
    }

    /// Takes note of a link that has become ready.
    pub(super) fn handle_link_ready(&self, side: Side, lossy: bool) {
        let mut queue = self.queue.lock();
        queue.lossy = lossy;
        queue.charges.handle_link_ready(side, lossy, &self.limits);
        self.update_dispatch_paused(&queue);
        drop(queue);
        self.limits.budget.enforce();
    }

    /// Reports that the task has carried out [`drop_link`](Self::drop_link).
    pub(super) fn link_dropped(&self) {
        self.queue.lock().is_dropping_link = false;
    }

    /// Frees the spare capacity that a burst has left, beyond that for `kept` messages.
    pub(super) fn shrink(&self, kept: usize) {
        self.queue.lock().mail.messages.shrink_to(kept);
    }

    pub(super) fn reply_size(&self) -> ReplySize {
        self.queue.lock().charges.reply_size()
    }

    /// Returns whether senders or dispatches wait for the peer to read what is queued.
    pub(super) fn is_blocked_on_peer(&self) -> bool {
        self.is_dispatch_paused() || self.senders_wait.load(Ordering::Relaxed)
    }

    /// Registers the task to be woken by the next mail. Returns `false` if there is mail already.
    pub(super) fn register_waker(&self, waker: &Waker) -> bool {
        let mut queue = self.queue.lock();
        let idle = queue.mail.is_empty();
        queue.waker = idle.then(|| waker.clone());
        idle
    }

    pub(super) fn is_dispatch_paused(&self) -> bool {
        self.dispatch_paused.load(Ordering::Relaxed)
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.is_dispatch_paused() && self.queue.lock().aborted
    }

    pub(super) fn update_status(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status.lock());
        self.status_changed.notify_waiters();
    }

    /// Releases all queued messages, and returns the last mail. The session must have been aborted and
    /// taken out of the registry, so that no more can come.
    pub(super) fn take_last_mail(&self) -> Mail {
        let mut queue = self.queue.lock();
        let all = queue.charges.bytes();
        queue.charges.release(all);
        std::mem::take(&mut queue.mail)
    }
}
