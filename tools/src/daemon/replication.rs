//! Implements `--replicas`, which is the worked example of an OSD's traffic with its peers.
//!
//! A write goes through four steps:
//!
//! 1. It fails with `EHOSTDOWN` unless all its replicas are up.
//! 2. It is applied to the local store.
//! 3. A copy goes to each replica, as an `MOSDOp` on the cluster session.
//! 4. The client gets its reply once every replica has answered, or one has failed.
//!
//! The first two steps run on the worker that has received the write, and one loop does the third. So a replica that
//! does not read holds up no read. Each replica gets an object's writes in the order in which they were applied here, and
//! a lossless session keeps that order through link faults. Nothing orders the writes of two daemons, so an object's
//! clients must all write to one.

use std::time::Duration;

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Request};
use osd_net::{Answer, AskError, Connection, Handler, Message, OsdHandle, Peer, Priority, Worker};
use tokio::sync::mpsc::{self, UnboundedSender};

use super::store::{Job, Store};

/// Heartbeats detect a dead replica far sooner. This timeout is for a replica that answers its
/// heartbeats but not its writes.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves the clients of a daemon that replicates.
pub(super) struct Replicator {
    osd: OsdHandle,
    /// How many peers get a copy of each write.
    replica_count: usize,
    max_message_size: usize,
    store: Store,
    applied: UnboundedSender<(Write, OsdOpReply)>,
}

/// A client's write, and its copy. The request keeps its share of the client throttle, which limits the writes in
/// flight.
struct Write {
    request: Request,
    copy: Message,
    replicas: Vec<Connection>,
    applied: UnboundedSender<(Self, OsdOpReply)>,
}

impl Job for Write {
    fn op(&self) -> &OsdOp {
        self.request.op()
    }

    fn connection(&self) -> &Connection {
        self.request.connection()
    }

    fn request(&self) -> Option<&Request> {
        Some(&self.request)
    }

    fn finish(self, reply: OsdOpReply) {
        match reply.result() {
            Ok(()) => {
                self.request.mark_event("waiting for sub ops");
                let _ = self.applied.clone().send((self, reply));
            }
            Err(_) => self.request.reply(reply),
        }
    }
}

impl Replicator {
    /// Starts the loops that send the copies and await the acks on `worker`. They end with the replicator.
    pub(super) fn start(
        (osd, worker): (&OsdHandle, &Worker),
        store: Store,
        replica_count: usize,
        max_message_size: usize,
    ) -> Self {
        let ((applied, mut to_copy), sender) = (mpsc::unbounded_channel(), osd.clone());
        let (sent, mut to_answer) = mpsc::unbounded_channel();
        worker.spawn(async move {
            while let Some((write, reply)) = to_copy.recv().await {
                let _ = sent.send(send_copies(&sender, write, reply).await);
            }
        });
        // One loop awaits all acks, so that the replies keep the order of the writes.
        worker.spawn(async move {
            while let Some(answer) = to_answer.recv().await {
                answer.await;
            }
        });
        Self { osd: osd.clone(), replica_count, max_message_size, store, applied }
    }

    pub(super) fn request(&self, request: Request) {
        if !request.is_write() {
            return self.store.submit(request);
        }
        match self.prepare(&request) {
            Ok((copy, replicas)) => {
                self.store.submit(Write { request, copy, replicas, applied: self.applied.clone() })
            }
            Err(errno) => request.fail(errno),
        }
    }

    /// Returns a write's copy, and the sessions that it must go to.
    fn prepare(&self, request: &Request) -> Result<(Message, Vec<Connection>), Errno> {
        let replicas = self.replica_sessions().ok_or(Errno::HOST_DOWN)?;
        // Each daemon numbers its own versions, so the replicas would refuse what has been applied here.
        if request.op().operations().any(|it| matches!(it, Operation::AssertVersion { .. })) {
            return Err(Errno::NOT_SUPPORTED);
        }
        // All copies have the same priority, or a later one could overtake an earlier one.
        let copy = request.op().clone().with_priority(Priority::DEFAULT).encode();
        // Our encoding can be a few bytes longer than the client's. A write that no replica could
        // get must not be applied here either.
        if copy.size() > self.max_message_size {
            return Err(Errno::TOO_LARGE);
        }
        Ok((copy, replicas))
    }

    /// Returns the sessions with the peers whose ids follow ours, or `None` if there are too few
    /// peers or one of them is down.
    fn replica_sessions(&self) -> Option<Vec<Connection>> {
        let peers = self.osd.peers_after(self.osd.id(), self.replica_count);
        if peers.len() < self.replica_count {
            return None;
        }
        peers.iter().map(session_if_up).collect()
    }
}

/// Applies the copies that other daemons send, and acknowledges each. The OSD gives this handler only
/// the messages of authenticated OSDs.
pub(super) struct Replica {
    /// This is `None` if the daemon takes no copies.
    pub(super) store: Option<Store>,
}

impl Handler for Replica {
    fn message(&self, primary: &Connection, message: Message) {
        let Some(store) = self.store.as_ref().filter(|_| message.kind == OsdOp::KIND) else {
            return;
        };
        match OsdOp::decode(message) {
            Ok(op) => store.submit(Copied { op, primary: primary.clone() }),
            // The primary then fails its write, instead of waiting for the acknowledgement.
            Err(_) => primary.mark_down(),
        }
    }
}

/// The copy of a write that another daemon has admitted.
struct Copied {
    op: OsdOp,
    primary: Connection,
}

impl Job for Copied {
    fn op(&self) -> &OsdOp {
        &self.op
    }

    fn connection(&self) -> &Connection {
        &self.primary
    }

    fn request(&self) -> Option<&Request> {
        None
    }

    fn finish(self, ack: OsdOpReply) {
        self.primary.reply(ack.encode()).unwrap_or_else(|_| self.primary.mark_down());
    }
}

/// Sends a write's copies. Returns the future that awaits their acks and answers the client, which the next write's
/// copies need not wait for.
async fn send_copies(
    osd: &OsdHandle,
    Write { request, copy, replicas, .. }: Write,
    reply: OsdOpReply,
) -> impl Future<Output = ()> + use<> {
    let mut acks = Vec::new();
    for replica in replicas {
        let ack = osd.ask(&replica, copy.clone(), ACK_TIMEOUT).await;
        acks.push((ack.inspect_err(|_| replica.mark_down()), replica));
    }
    async move {
        let mut outcome = Ok(());
        for (ack, replica) in acks {
            outcome = outcome.and(result_of(ack, &replica).await);
        }
        match outcome {
            Ok(()) => request.reply(reply),
            Err(errno) => request.fail(errno),
        }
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

/// Returns a replica's result. A replica that misses one write must get no later one, so its session
/// is ended.
async fn result_of(ack: Result<Answer, AskError>, replica: &Connection) -> Result<(), Errno> {
    let answer = async { ack?.await }.await.inspect_err(|_| replica.mark_down());
    OsdOpReply::decode(answer.map_err(|_| Errno::HOST_DOWN)?)
        .map_or(Err(Errno::INVALID), |reply| reply.result())
}
