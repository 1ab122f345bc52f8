//! [`DirectClient`], which sends requests to one address. It has no map, and sends nothing again.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use foldhash::fast::RandomState;
use osd_net::osd::{OsdOp, OsdOpReply};
use osd_net::{
    Connection, EntityAddr, EntityName, EntityType, Event, Handler, Message, Messenger, Network,
    SendError,
};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::link::Outcome;

type Callback = Box<dyn FnOnce(Outcome) + Send>;

/// A messenger keeps only one session for each address, so every connection needs a messenger of its own.
pub(in crate::bench) struct DirectClient {
    messenger: Arc<dyn Messenger>,
    connection: Mutex<Connection>,
    requests: Arc<Requests>,
}

/// The requests in flight. This is the messenger's handler.
#[derive(Default)]
struct Requests(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Each request's callback, with the id of its connection.
    callbacks: HashMap<u64, (u64, Callback), RandomState>,
    /// The tasks of the requests that have had to wait for room. A cancelled write must not follow its removal.
    waiting: HashMap<u64, AbortHandle>,
    last_tid: u64,
    /// The reply to a request up to this one may be late, since some have been given up.
    cancelled_through: Option<u64>,
}

impl DirectClient {
    /// Connects under a name of its own, so that each connection stands for another client.
    pub(in crate::bench) async fn connect(
        network: &Network,
        addr: EntityAddr,
    ) -> anyhow::Result<Self> {
        let (name, requests) =
            (EntityName::client(fastrand::i64(0..1 << 48)), Arc::<Requests>::default());
        let messenger = network.messenger(name).build(requests.clone());
        let connection = messenger.connect(EntityType::OSD, addr).await;
        let connection = connection.with_context(|| format!("cannot connect to {addr}"))?;
        Ok(Self { messenger, connection: connection.into(), requests })
    }

    pub(in crate::bench) fn connection(&self) -> Connection {
        self.connection.lock().clone()
    }

    /// Replaces the connection if it has ended.
    pub(in crate::bench) fn reconnect(&self) {
        let connection = &mut *self.connection.lock();
        *connection = self.messenger.connection(EntityType::OSD, connection.peer_addr());
    }

    pub(in crate::bench) async fn shutdown(&self) {
        self.messenger.shutdown().await;
    }

    pub(super) fn submit(&self, request: OsdOp, callback: Callback) -> u64 {
        let (connection, requests) = (self.connection.lock(), &self.requests);
        let tid = {
            let Table { callbacks, last_tid, .. } = &mut *requests.0.lock();
            *last_tid += 1;
            callbacks.insert(*last_tid, (connection.id(), callback));
            *last_tid
        };
        // A full queue is no error, since `--depth` bounds what waits for it.
        if let Err(refusal) = connection.try_send(request.with_tid(tid).encode()) {
            let (mut table, send) = (
                requests.0.lock(),
                send_when_there_is_room(connection.clone(), requests.clone(), refusal),
            );
            table.waiting.insert(tid, connection.worker().spawn(send).abort_handle());
        }
        tid
    }

    pub(super) fn cancel(&self, tid: u64) {
        let mut table = self.requests.0.lock();
        table.cancelled_through = Some(table.last_tid);
        table.callbacks.remove(&tid);
        table.waiting.remove(&tid).inspect(AbortHandle::abort);
    }
}

async fn send_when_there_is_room(
    connection: Connection,
    requests: Arc<Requests>,
    refusal: SendError,
) {
    let message = refusal.into_message();
    let tid = message.tid;
    let sent = connection.send(message).await;
    requests.0.lock().waiting.remove(&tid);
    if let Err(error) = sent {
        let request = requests.0.lock().callbacks.remove(&tid);
        request.into_iter().for_each(|(_, callback)| {
            callback(Err(format!("{}: {error}", connection.peer_addr())))
        });
    }
}

impl Requests {
    fn fail_all(&self, connection: &Connection, why: &str) {
        let failed =
            Vec::from_iter(self.0.lock().callbacks.extract_if(|_, (id, _)| *id == connection.id()));
        failed.into_iter().for_each(|(_, (_, callback))| callback(Err(why.into())));
    }

    fn handle_reply(&self, message: Message) -> Result<(), String> {
        let reply = OsdOpReply::decode(message)
            .map_err(|error| format!("a reply cannot be read: {error}"))?;
        let mut table = self.0.lock();
        match table.callbacks.remove(&reply.tid()) {
            Some((_, callback)) => {
                drop(table);
                callback(Ok(reply));
            }
            None if table.cancelled_through >= Some(reply.tid()) => {}
            None => return Err("a reply answers no request in flight".into()),
        }
        Ok(())
    }
}

impl Handler for Requests {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind == OsdOpReply::KIND
            && let Err(why) = self.handle_reply(message)
        {
            connection.mark_down();
            self.fail_all(connection, &why);
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        let addr = connection.peer_addr();
        match event {
            Event::Closed(reason) => self.fail_all(connection, &format!("{addr}: {reason}")),
            Event::Reset => self.fail_all(connection, &format!("{addr} restarted")),
            _ => {}
        }
    }
}
