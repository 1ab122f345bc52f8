//! The state that a connection's handles share with its session task. Messages and commands go to
//! the task as [`Mail`], and the task publishes a [`Status`] in return.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::budget::{ALLOWANCE, Claim, Claims, PolicyLimits, over_limit};
use super::pending_link::PendingLink;
use super::queue_charges::QueueCharges;
use super::status::{Gauges, Phase, Status};
use super::traffic_class::TrafficClass;
use super::worker::Worker;
use crate::proto::{PeerKey, QueueLimit, QueuedBytes, SessionId, Settings, Side};
use crate::runtime::clock;
use crate::{Arrival, EntityAddr, EntityType, Error, Hold, Message, Permit, SendError};

pub(super) const UNANNOUNCED_REPLIES: &str =
    "the memory held for peers, with replies that their handler did not announce";

pub(crate) struct Mailbox {
    pub id: SessionId,
    pub peer_type: EntityType,
    pub peer_addr: EntityAddr,
    pub gauges: Gauges,
    pub(super) limits: Arc<PolicyLimits>,
    pub(super) claims: Arc<Claims>,
    max_message: usize,
    queue: Mutex<Queue>,
    // These repeat what `queue` knows, so that the task needs no lock between messages.
    is_dispatch_paused: AtomicBool,
    is_reply_full: AtomicBool,
    is_lossy_client: AtomicBool,
    has_class: AtomicBool,
    queued_replies: AtomicUsize,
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
    /// This is set while the embedder has paused the connection.
    is_paused: bool,
    class: Option<TrafficClass>,
    /// The worker that the session is on or is moving to, and whether the embedder has chosen it.
    worker: Worker,
    is_pinned: bool,
    /// The most urgent band for which a `send` waits.
    waiting_band: u8,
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
    /// The session must move to this worker before it dispatches anything more.
    pub move_to: Option<Worker>,
    /// The embedder has ended a pause.
    resume: bool,
}

impl Mail {
    fn is_empty(&self) -> bool {
        let has_commands =
            self.close || self.abort.is_some() || self.resume || self.move_to.is_some();
        self.messages.is_empty() && self.links.is_empty() && !has_commands
    }
}

/// Any thread may call these methods.
impl Mailbox {
    pub(super) fn new(
        (peer_type, peer_addr): PeerKey,
        settings: &Settings,
        limits: Arc<PolicyLimits>,
        worker: Worker,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let queue = Queue {
            mail: Mail::default(),
            charges: QueueCharges::new(settings, &limits.budget),
            refusal: None,
            aborted: false,
            is_paused: false,
            class: None,
            worker,
            is_pinned: false,
            waiting_band: 0,
            waker: None,
        };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            peer_type,
            peer_addr,
            gauges: Gauges::default(),
            claims: Claims::new(&limits, id),
            limits,
            max_message: settings.max_message_bytes as usize,
            queue: Mutex::new(queue),
            is_dispatch_paused: AtomicBool::new(false),
            is_reply_full: AtomicBool::new(false),
            is_lossy_client: AtomicBool::new(false),
            has_class: AtomicBool::new(false),
            queued_replies: AtomicUsize::new(0),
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
        // A received message that is sent on is bounded by this queue instead of its throttle. Its permit may have
        // the room for this very reply, and so is dropped last.
        let _permit = Permit::take_from(&mut message);
        message.data.copy_if_tiny();
        let (cost, band) = (message.cost(), message.priority.band());
        let mut queue = self.queue.lock();
        if let Some(reason) = &queue.refusal {
            return Err(SendError::Closed(Box::new(message), reason.clone()));
        }
        if matches!(limit, QueueLimit::Send) && queue.charges.is_send_full(band) {
            queue.waiting_band = queue.waiting_band.max(band);
            if !self.senders_wait.swap(true, Ordering::Relaxed) {
                self.wake_task(queue);
            }
            return Err(SendError::Full(Box::new(message)));
        }
        let is_pooled = matches!(limit, QueueLimit::Reply) && queue.charges.is_for_lossy_client();
        let mut outcome = queue.charges.check_replies();
        if is_pooled && outcome.is_ok() {
            outcome = self.claim_reply(cost, queue.charges.bytes().reply);
        }
        if let Err(reason) = outcome {
            drop(queue);
            self.abort(reason.clone());
            return Err(SendError::Closed(Box::new(message), reason));
        }
        queue.charges.add(limit, band, cost);
        queue.class.iter().for_each(|class| class.charge(message.size()));
        queue.mail.messages.push((message, limit));
        if queue.waker.is_some() {
            queue.mail.woken_at = Some(clock::now());
        }
        self.wake_task(queue);
        Ok(())
    }

    /// Counts a reply to a lossy client, which has `queued` bytes of earlier ones. A reply cannot wait. So if no room
    /// was reserved for it and the whole budget is used up, a client that holds much already must go.
    #[inline]
    fn claim_reply(&self, cost: usize, queued: usize) -> Result<(), Error> {
        let (claim, budget) = (&self.claims.replies, &self.limits.budget);
        if cost > ALLOWANCE && cost / 2 > claim.used().saturating_sub(queued) {
            self.limits.record_unannounced_reply(cost);
            if budget.held() > budget.limit && claim.holds_much() {
                return Err(over_limit(UNANNOUNCED_REPLIES, budget.held(), budget.limit));
            }
        }
        claim.add(cost);
        Ok(())
    }

    /// Stops dispatch, or lets it go on.
    pub(crate) fn set_paused(&self, is_paused: bool) {
        let mut queue = self.queue.lock();
        queue.mail.resume |= std::mem::replace(&mut queue.is_paused, is_paused);
        self.wake_task(queue);
    }

    pub(crate) fn set_class(&self, class: Option<TrafficClass>) {
        let mut queue = self.queue.lock();
        self.has_class.store(class.is_some(), Ordering::Relaxed);
        queue.class = class;
    }

    #[inline]
    pub(crate) fn class(&self) -> Option<TrafficClass> {
        self.has_class.load(Ordering::Relaxed).then(|| self.queue.lock().class.clone())?
    }

    pub(crate) fn worker(&self) -> Worker {
        self.queue.lock().worker.clone()
    }

    /// Keeps the session on one worker, or leaves the choice to the balance of their loads.
    pub(crate) fn pin_to(&self, worker: Option<&Worker>) {
        let mut queue = self.queue.lock();
        queue.is_pinned = worker.is_some();
        if let Some(worker) = worker {
            self.move_to(queue, worker);
        }
    }

    pub(super) fn move_unless_pinned(&self, worker: &Worker) {
        let queue = self.queue.lock();
        if !queue.is_pinned {
            self.move_to(queue, worker);
        }
    }

    fn move_to(&self, mut queue: MutexGuard<'_, Queue>, worker: &Worker) {
        if queue.worker != *worker {
            (queue.worker, queue.mail.move_to) = (worker.clone(), Some(worker.clone()));
            self.wake_task(queue);
        }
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

    pub(crate) fn is_paused(&self) -> bool {
        self.queue.lock().is_paused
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
        self.publish(&queue);
        let waker = queue.waker.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }

    #[inline]
    fn publish(&self, queue: &Queue) {
        let is_reply_full = queue.charges.is_reply_full();
        self.is_reply_full.store(is_reply_full, Ordering::Relaxed);
        let is_stopped = queue.aborted || queue.is_paused || queue.mail.move_to.is_some();
        self.is_dispatch_paused.store(is_reply_full || is_stopped, Ordering::Relaxed);
        self.queued_replies.store(queue.charges.bytes().reply, Ordering::Relaxed);
    }
}

/// Only the session's task calls these methods.
impl Mailbox {
    /// Swaps the mail for `empty`, whose buffers are used again.
    pub(super) fn take_mail(&self, empty: &mut Mail) {
        let mut queue = self.queue.lock();
        (queue.waker, queue.mail.resume) = (None, false);
        std::mem::swap(&mut queue.mail, empty);
        if empty.move_to.is_some() {
            self.publish(&queue);
        }
    }

    /// Releases messages that were written or acknowledged. Returns whether that has let dispatch resume.
    pub(super) fn release(&self, released: &QueuedBytes) -> bool {
        let mut queue = self.queue.lock();
        let was_paused = self.is_dispatch_paused();
        queue.charges.release(released);
        self.publish(&queue);
        if released.reply > 0 && queue.charges.is_for_lossy_client() {
            self.claims.replies.finish(released.reply);
        }
        if self.senders_wait.load(Ordering::Relaxed)
            && !queue.charges.is_send_full(queue.waiting_band)
        {
            queue.waiting_band = 0;
            self.senders_wait.store(false, Ordering::Relaxed);
            self.send_room.notify_waiters();
        }
        was_paused && !self.is_dispatch_paused()
    }

    /// Lets senders and dispatch go on if the budget has room again.
    pub(super) fn recheck_limits(&self) {
        self.release(&QueuedBytes::default());
    }

    /// Takes note of a link that has become ready.
    pub(super) fn handle_link_ready(&self, side: Side, lossy: bool) {
        let mut queue = self.queue.lock();
        self.claims.replies.add(queue.charges.handle_link_ready(side, lossy));
        self.is_lossy_client.store(queue.charges.is_for_lossy_client(), Ordering::Relaxed);
        self.publish(&queue);
    }

    /// Frees the spare capacity that a burst has left, beyond that for `kept` messages.
    pub(super) fn shrink(&self, kept: usize) {
        self.queue.lock().mail.messages.shrink_to(kept);
    }

    /// Returns whether the peer has opened a lossy session, so that its replies wait for room.
    pub(super) fn is_lossy_client(&self) -> bool {
        self.is_lossy_client.load(Ordering::Relaxed)
    }

    pub(super) fn queued_replies(&self) -> usize {
        self.queued_replies.load(Ordering::Relaxed)
    }

    /// Returns whether senders or dispatches wait for the peer to read what is queued.
    pub(super) fn is_blocked_on_peer(&self) -> bool {
        self.is_reply_full() || self.senders_wait.load(Ordering::Relaxed)
    }

    pub(super) fn is_reply_full(&self) -> bool {
        self.is_reply_full.load(Ordering::Relaxed)
    }

    /// Nobody waits for this part of the status to change, so nobody is woken.
    pub(super) fn publish_held_message(&self, held: Option<(Arrival, Hold)>) {
        self.status.lock().held_message = held;
    }

    /// Registers the task to be woken by the next mail. Returns `false` if there is mail already.
    pub(super) fn register_waker(&self, waker: &Waker) -> bool {
        let mut queue = self.queue.lock();
        let idle = queue.mail.is_empty();
        queue.waker = idle.then(|| waker.clone());
        idle
    }

    pub(super) fn is_dispatch_paused(&self) -> bool {
        self.is_dispatch_paused.load(Ordering::Relaxed)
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
        self.release(&self.queued_bytes());
        self.claims.both().into_iter().for_each(Claim::abandon);
        std::mem::take(&mut self.queue.lock().mail)
    }
}
