//! Queued dispatch, which does the job of Ceph's `DispatchQueue`.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::task::Wake;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::{Connection, Handler};
use crate::runtime::batch;
use crate::types::FairQueue;
use crate::{Event, Message, log_limited};

/// An item from an [`Inbox`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Received {
    /// A message, and the connection that it came on.
    Message(Connection, Message),
    /// A change in a connection's state.
    Event(Connection, Event),
}

/// A priority queue from a messenger to the embedder's own tasks or threads.
///
/// The policies' throttles bound the queue. Clones share it, and each item goes to one of them.
#[derive(Clone)]
pub struct Inbox(Arc<Reader>);

impl Inbox {
    /// Creates an inbox, and the handler that fills it. Clones of the handler can serve several
    /// messengers.
    ///
    /// Once the inbox has been dropped, a message marks its connection down.
    pub fn new() -> (impl Handler + Clone + use<>, Inbox) {
        let shared = Arc::new(Shared::default());
        (Arc::new(InboxHandler(shared.clone())), Inbox(Arc::new(Reader(shared))))
    }

    /// Waits for the next message or event.
    ///
    /// Returns `None` once the queue is empty and the handler has been dropped, which a messenger
    /// does when it shuts down.
    pub async fn recv(&self) -> Option<Received> {
        let shared = &self.0.0;
        loop {
            let filled = shared.tasks.notified();
            {
                let mut queue = shared.queue.lock();
                let next = queue.pop();
                if next.is_some() || queue.closed {
                    return next;
                }
                queue.has_sleepers = true;
            }
            filled.await;
        }
    }

    /// Blocks the thread until [`recv`](Self::recv) has a message or an event, or the inbox is closed. Never call it in async code.
    pub fn blocking_recv(&self) -> Option<Received> {
        let shared = &self.0.0;
        let mut queue = shared.queue.lock();
        loop {
            let next = queue.pop();
            if next.is_some() || queue.closed {
                return next;
            }
            queue.has_sleepers = true;
            shared.threads.wait(&mut queue);
        }
    }

    /// Returns the next message or event, if one is waiting.
    pub fn try_recv(&self) -> Option<Received> {
        self.0.0.queue.lock().pop()
    }
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    tasks: Notify,
    threads: Condvar,
}

impl Shared {
    /// Queues an item. Returns `false` if the inbox has been dropped.
    fn push(self: &Arc<Self>, received: Received) -> bool {
        let mut queue = self.queue.lock();
        if queue.closed {
            return false;
        }
        queue.push(received);
        let has_sleepers = std::mem::take(&mut queue.has_sleepers);
        drop(queue);
        if has_sleepers {
            batch::wake(self.clone().into());
        }
        true
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.tasks.notify_waiters();
        self.threads.notify_all();
    }
}

/// The handler that fills an inbox. Dropping it closes the queue.
struct InboxHandler(Arc<Shared>);

impl Handler for InboxHandler {
    fn message(&self, connection: &Connection, message: Message) {
        if !self.0.push(Received::Message(connection.clone(), message)) {
            log_limited!(
                INFO,
                "{}: dropped, since nothing reads the inbox",
                connection.peer_addr()
            );
            connection.mark_down();
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.0.push(Received::Event(connection.clone(), event));
    }
}

impl Drop for InboxHandler {
    fn drop(&mut self) {
        self.0.queue.lock().closed = true;
        self.0.clone().wake();
    }
}

/// The reading end, which all clones of an [`Inbox`] share.
struct Reader(Arc<Shared>);

impl Drop for Reader {
    /// Messages that nobody will read must not hold the throttle.
    fn drop(&mut self) {
        *self.0.queue.lock() = Queue { closed: true, ..Queue::default() };
    }
}

/// Messages leave by priority, within two rules. A connection's final event follows its messages.
/// Nothing overtakes a reset, so that a peer's old session is finished before its new one begins.
#[derive(Default)]
struct Queue {
    messages: FairQueue<Numbered>,
    /// These events overtake messages.
    prompt_events: VecDeque<Numbered>,
    final_events: VecDeque<Numbered>,
    /// The serial numbers of the resets in `final_events`.
    resets: VecDeque<u64>,
    next_serial: u64,
    has_sleepers: bool,
    closed: bool,
}

/// An item, and its position in the order of arrival.
struct Numbered {
    serial: u64,
    received: Received,
}

impl Queue {
    fn push(&mut self, received: Received) {
        let serial = self.next_serial;
        self.next_serial += 1;
        let entry = Numbered { serial, received };
        match &entry.received {
            Received::Message(_, message) => {
                self.messages.push(message.priority, message.weight(), entry);
            }
            Received::Event(_, Event::Reset) => {
                self.resets.push_back(serial);
                self.final_events.push_back(entry);
            }
            Received::Event(_, Event::Closed(_)) => self.final_events.push_back(entry),
            Received::Event(..) => self.prompt_events.push_back(entry),
        }
    }

    fn pop(&mut self) -> Option<Received> {
        let barrier = self.resets.front().copied().unwrap_or(u64::MAX);
        let entry = if self.prompt_events.front().is_some_and(|event| event.serial < barrier) {
            self.prompt_events.pop_front()
        } else if let Some(event) = self.final_events.front()
            && self.messages.heads().all(|message| message.serial > event.serial)
        {
            if event.serial == barrier {
                self.resets.pop_front();
            }
            self.final_events.pop_front()
        } else {
            self.messages.pop_where(|message| message.serial < barrier)
        };
        entry.map(|entry| entry.received)
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Inbox")
    }
}
