//! [`Client`], which connects an [`Objecter`] to the monitors and the OSDs.

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use osd_net_msgr::log_limited;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::objecter::{Action, Objecter};
use crate::cluster::Monitor;
use crate::process::network::TaskGuard;
use crate::rados::{Backoff, CEPH_MSG_OSD_MAP, OsdOp, OsdOpReply};
use crate::{Connection, EntityAddr, EntityType, Handler, Message, Messenger, SendError};

/// A connection that has ended is replaced after this long. An OSD that refuses connections is then dialled
/// ten times a second until the map shows it down, which costs it nothing.
const RECONNECT_DELAY: Duration = Duration::from_millis(100);

/// Sends each request to its object's primary OSD, and sends it again until it is answered.
///
/// A request waits while its PG has no primary, while the cluster is paused, and while its pool is full. One
/// client's requests for an object run in the order of their submission, and none runs twice. Make one
/// client for each [`Monitor`], since OSDs know a request by the monitor client's name and its number.
///
/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    monitor: Monitor,
    messenger: Arc<dyn Messenger>,
    state: Mutex<State>,
    _map_task: TaskGuard,
}

#[derive(Default)]
struct State {
    objecter: Objecter,
    callers: HashMap<u64, oneshot::Sender<OsdOpReply>>,
    /// Each OSD's queue of messages, with the task that sends them.
    sessions: HashMap<EntityAddr, (mpsc::UnboundedSender<Message>, TaskGuard)>,
}

/// The future of a request's reply. Dropping it cancels the request, which an OSD may still run.
#[must_use]
pub struct Reply {
    client: Client,
    tid: u64,
    receiver: oneshot::Receiver<OsdOpReply>,
}

impl Client {
    /// Makes a client of the monitors' cluster. It connects to an OSD when a request needs that.
    pub fn new(monitor: &Monitor) -> Self {
        let network = &monitor.client.network;
        Self(Arc::new_cyclic(|client| Inner {
            monitor: monitor.clone(),
            messenger: network.messenger(monitor.client_name()).build(FromOsds(client.clone())),
            state: Mutex::default(),
            _map_task: network.spawn(follow_maps(monitor.clone(), client.clone())),
        }))
    }

    /// Returns the monitor client, which has the OSD map.
    pub fn monitor(&self) -> &Monitor {
        &self.0.monitor
    }

    /// Sends a request, with a transaction id and a placement of the client's choosing. It is on its way
    /// when this returns, and its reply has no deadline.
    ///
    /// A request for a pool that has been deleted gets [`Errno::NO_ENTRY`](crate::osd::Errno::NO_ENTRY). One
    /// over `ms_max_message_size` gets [`Errno::MESSAGE_TOO_LONG`](crate::osd::Errno::MESSAGE_TOO_LONG).
    pub fn submit(&self, request: OsdOp) -> Reply {
        let (sender, receiver) = oneshot::channel();
        let tid = self.0.update(|State { objecter, callers, .. }| {
            objecter.handle_map(self.0.monitor.osd_map());
            let tid = objecter.submit(request);
            callers.insert(tid, sender);
            tid
        });
        Reply { client: self.clone(), tid, receiver }
    }
}

impl Inner {
    /// Gives the objecter input, and carries out its actions in their order.
    fn update<T>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let result = input(state);
        while let Some(action) = state.objecter.poll_action() {
            match action {
                Action::Send(addr, message) => {
                    let session = state.sessions.entry(addr).or_insert_with(|| self.connect(addr));
                    let _ = session.0.send(message);
                }
                Action::Complete(reply) => {
                    if let Some(caller) = state.callers.remove(&reply.tid()) {
                        let _ = caller.send(reply);
                    }
                }
            }
        }
        result
    }

    fn connect(self: &Arc<Self>, addr: EntityAddr) -> (mpsc::UnboundedSender<Message>, TaskGuard) {
        let (sender, queue) = mpsc::unbounded_channel();
        let connection = self.messenger.connection(EntityType::OSD, addr);
        let task = run_session(Arc::downgrade(self), connection, queue);
        (sender, self.monitor.client.network.spawn(task))
    }
}

async fn follow_maps(monitor: Monitor, client: Weak<Inner>) {
    let mut epoch: u32 = 0;
    loop {
        let map = monitor.wait_for_epoch(epoch.saturating_add(1)).await;
        epoch = map.epoch();
        if let Some(client) = client.upgrade() {
            client.update(|state| state.objecter.handle_map(map));
        }
    }
}

/// Sends one OSD's messages until its connection ends, and then has them sent again.
async fn run_session(
    client: Weak<Inner>,
    connection: Connection,
    mut queue: mpsc::UnboundedReceiver<Message>,
) {
    let addr = connection.peer_addr();
    let send_all = async {
        while let Some(message) = queue.recv().await {
            if let Err(SendError::TooLarge(message)) = connection.send(message).await
                && let Some(client) = client.upgrade()
            {
                client.update(|state| state.objecter.handle_too_large(message.tid));
            }
        }
    };
    tokio::select! {
        biased;
        _ = connection.closed() => {}
        () = send_all => return,
    }
    tokio::time::sleep(RECONNECT_DELAY).await;
    if let Some(client) = client.upgrade() {
        client.update(|state| {
            state.sessions.remove(&addr);
            state.objecter.handle_reset(addr);
        });
    }
}

struct FromOsds(Weak<Inner>);

impl Handler for FromOsds {
    fn message(&self, connection: &Connection, message: Message) {
        let (Some(client), from) = (self.0.upgrade(), connection.peer_addr()) else { return };
        let outcome = match message.kind {
            OsdOpReply::KIND => OsdOpReply::decode(message)
                .map(|reply| client.update(|state| state.objecter.handle_reply(from, reply))),
            Backoff::KIND => Backoff::decode(&message)
                .map(|backoff| client.update(|state| state.objecter.handle_backoff(from, backoff))),
            CEPH_MSG_OSD_MAP => return client.monitor.client.handle_peers_maps(&message),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            log_limited!(WARN, "{from}: dropped for a message that cannot be read: {error}");
            connection.mark_down();
        }
    }
}

impl Future for Reply {
    type Output = OsdOpReply;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<OsdOpReply> {
        let received = Pin::new(&mut self.receiver).poll(context);
        received.map(|reply| reply.expect("the sender stays until this future is dropped"))
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.client.0.update(|state| {
            state.callers.remove(&self.tid);
            state.objecter.cancel(self.tid);
        });
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.0.messenger.name())
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({})", self.tid)
    }
}
