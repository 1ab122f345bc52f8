//! Implements `--replicas`, which is the worked example of an OSD's traffic with its peers.
//!
//! A write goes through four steps:
//!
//! 1. It fails with `EHOSTDOWN` unless all its replicas are up.
//! 2. It is applied to the local store.
//! 3. A copy goes to each replica, as an `MOSDOp` on the cluster session.
//! 4. The client gets its reply once every replica has answered, or one has failed.
//!
//! One task does the first three steps for all clients. Each replica therefore gets the writes in
//! the order in which they were applied here, and a lossless session keeps that order through link
//! faults. Nothing orders the writes of two daemons, so an object's clients must all write to one.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use osd_net::osd::{Errno, OsdOp, OsdOpReply, decode_request, send_reply};
use osd_net::{Connection, Event, Handler, Inbox, Message, OsdNetwork, Peer, Priority, Received};
use tokio::sync::oneshot;

use super::service::{Service, is_write};

/// Heartbeats detect a dead replica far sooner. This timeout is for a replica that answers its
/// heartbeats but not its writes.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves the clients of a daemon that replicates.
pub(super) struct Replicator<'a> {
    pub(super) osd: &'a OsdNetwork,
    pub(super) whoami: u32,
    /// How many peers get a copy of each write.
    pub(super) replica_count: usize,
    pub(super) max_message_size: usize,
    pub(super) service: Arc<Service>,
    pub(super) acks: Arc<PendingAcks>,
}

impl Replicator<'_> {
    /// Serves the clients' requests one at a time, until the inbox is closed.
    pub(super) async fn run(&self, inbox: Inbox) {
        let mut tid = 0;
        while let Some(received) = inbox.recv().await {
            // An inbox that is never empty would otherwise starve the tasks that wait for acks.
            tokio::task::coop::consume_budget().await;
            match received {
                Received::Message(client, message) => match decode_request(&client, message) {
                    Some(request) if is_write(&request) => {
                        tid += 1;
                        self.serve_write(client, request, tid).await;
                    }
                    Some(read) => self.service.serve(&client, &read),
                    None => {}
                },
                Received::Event(client, event) => self.service.event(&client, event),
                _ => {}
            }
        }
    }

    /// Applies a write, and sends its copies with the transaction id `tid`. The acks are awaited by
    /// another task, so that the next request need not wait for them.
    async fn serve_write(&self, client: Connection, request: OsdOp, tid: u64) {
        let Some(replicas) = self.replica_sessions() else {
            return send_error(&client, &request, Errno::HOST_DOWN);
        };
        // All copies have the same priority, or a later one could overtake an earlier one.
        let copy = request.clone().with_tid(tid).with_priority(Priority::DEFAULT).encode();
        // Our encoding can be a few bytes longer than the client's. A write that no replica could
        // get must not be applied here either.
        if copy.size() > self.max_message_size {
            return send_error(&client, &request, Errno::TOO_LARGE);
        }
        let Some(reply) = self.service.execute(&client, &request) else { return };
        if reply.result().is_err() {
            return send_reply(&client, &request, reply);
        }

        let mut acks = Vec::new();
        for replica in replicas {
            // The timeout starts before `send`, which waits while the replica's queue is full.
            acks.push(tokio::spawn(self.acks.clone().expect(&replica, tid)));
            if replica.send(copy.clone()).await.is_err() {
                replica.mark_down();
            }
        }
        // The request keeps its share of the client throttle, which limits the writes in flight.
        tokio::spawn(async move {
            for ack in acks {
                if let Err(errno) = ack.await.unwrap_or(Err(Errno::HOST_DOWN)) {
                    return send_error(&client, &request, errno);
                }
            }
            send_reply(&client, &request, reply);
        });
    }

    /// Returns the sessions with the peers whose ids follow ours, or `None` if there are too few
    /// peers or one of them is down.
    fn replica_sessions(&self) -> Option<Vec<Connection>> {
        let peers = self.osd.peers_after(self.whoami, self.replica_count);
        if peers.len() < self.replica_count {
            return None;
        }
        peers.iter().map(session_if_up).collect()
    }
}

fn session_if_up(peer: &Peer) -> Option<Connection> {
    if !peer.is_up() {
        return None;
    }
    // The daemon ends a peer's session when the peer goes down. If that happened just now, this is
    // a new session that nothing would end, so the state is checked again.
    peer.connection().filter(|_| peer.is_up())
}

fn send_error(client: &Connection, request: &OsdOp, errno: Errno) {
    send_reply(client, request, OsdOpReply::answering(request, |_| Err(errno)));
}

/// The handler of the cluster messenger. It matches the replicas' replies to the writes that wait
/// for them, and passes everything else to `inner`.
pub(super) struct PendingAcks {
    /// The waiting writes, by the id of the replica's connection and the copy's transaction id.
    waiters: DashMap<(u64, u64), oneshot::Sender<Result<(), Errno>>>,
    inner: Arc<dyn Handler>,
}

impl PendingAcks {
    pub(super) fn new(inner: Arc<dyn Handler>) -> Self {
        Self { waiters: DashMap::new(), inner }
    }

    /// Registers a waiter at once, and returns a future for the replica's result. That is
    /// `EHOSTDOWN` if the session ends or the timeout passes first.
    fn expect(
        self: Arc<Self>,
        replica: &Connection,
        tid: u64,
    ) -> impl Future<Output = Result<(), Errno>> + use<> {
        let (replica, key) = (replica.clone(), (replica.id(), tid));
        let (waiter, ack) = oneshot::channel();
        self.waiters.insert(key, waiter);
        async move {
            tokio::select! {
                biased;
                Ok(result) = ack => return result,
                _ = replica.closed() => {}
                () = tokio::time::sleep(ACK_TIMEOUT) => replica.mark_down(),
            }
            self.waiters.remove(&key);
            Err(Errno::HOST_DOWN)
        }
    }
}

impl Handler for PendingAcks {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOpReply::KIND {
            return self.inner.message(connection, message);
        }
        let tid = message.tid;
        let result =
            OsdOpReply::decode(message).map_or(Err(Errno::INVALID), |reply| reply.result());
        if let Some((_, waiter)) = self.waiters.remove(&(connection.id(), tid)) {
            let _ = waiter.send(result);
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.inner.event(connection, event);
    }
}
