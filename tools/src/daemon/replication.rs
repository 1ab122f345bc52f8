//! Implements `--replicas`, which is the worked example of an OSD's traffic with its peers.
//!
//! A write goes through four steps:
//!
//! 1. It fails with `EHOSTDOWN` unless all its replicas are up.
//! 2. It is applied to the local store.
//! 3. A copy goes to each replica, as an `MOSDOp` on the cluster session.
//! 4. The client gets its reply once every replica has answered, or one has failed.
//!
//! One loop does the first two steps for all clients, and a second loop does the third in the same order. So a
//! replica that does not read holds up no read. Each replica gets the writes in the order in which they were applied
//! here, and a lossless session keeps that order through link faults. Nothing orders the writes of two daemons, so an object's clients must all write to one.

use std::time::Duration;

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Request, Service};
use osd_net::{Answer, AskError, Connection, Handler, Message, OsdHandle, Peer, Priority};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::store::Store;

/// Heartbeats detect a dead replica far sooner. This timeout is for a replica that answers its
/// heartbeats but not its writes.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves the clients of a daemon that replicates.
pub(super) struct Replicator<'a> {
    pub(super) osd: OsdHandle,
    /// How many peers get a copy of each write.
    pub(super) replica_count: usize,
    pub(super) max_message_size: usize,
    pub(super) store: &'a Store,
}

/// A write that has been applied here. Its request keeps its share of the client throttle, which limits the writes in
/// flight.
struct Applied {
    request: Request,
    reply: OsdOpReply,
    copy: Message,
    replicas: Vec<Connection>,
}

impl Replicator<'_> {
    /// Serves the clients' requests one at a time. A daemon without replicas has no queue, and this then waits
    /// for ever.
    pub(super) async fn run(&self, requests: Option<UnboundedReceiver<Request>>) {
        let Some(mut requests) = requests else { return std::future::pending().await };
        let (applied, mut to_copy) = mpsc::unbounded_channel();
        let serve = async move {
            while let Some(request) = requests.recv().await {
                if request.is_write() {
                    self.apply(request).into_iter().for_each(|write| _ = applied.send(write));
                } else {
                    self.store.request(request);
                }
            }
        };
        let copy = async {
            while let Some(write) = to_copy.recv().await {
                self.send_copies(write).await;
            }
        };
        tokio::join!(serve, copy);
    }

    /// Applies a write, or answers it with the reason why it has failed.
    fn apply(&self, request: Request) -> Option<Applied> {
        match self.execute(&request) {
            Ok((reply, copy, replicas)) if reply.result().is_ok() => {
                return Some(Applied { request, reply, copy, replicas });
            }
            Ok((reply, ..)) => request.reply(reply),
            Err(errno) => request.fail(errno),
        }
        None
    }

    fn execute(&self, request: &Request) -> Result<(OsdOpReply, Message, Vec<Connection>), Errno> {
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
        Ok((self.store.execute(request), copy, replicas))
    }

    /// Sends a write's copies. The acks are awaited by another task, so that the next write need not wait for them.
    async fn send_copies(&self, Applied { request, reply, copy, replicas }: Applied) {
        let mut acks = Vec::new();
        for replica in replicas {
            let ack = self.osd.ask(&replica, copy.clone(), ACK_TIMEOUT).await;
            acks.push((ack.inspect_err(|_| replica.mark_down()), replica));
        }
        tokio::spawn(async move {
            let mut outcome = Ok(());
            for (ack, replica) in acks {
                outcome = outcome.and(result_of(ack, &replica).await);
            }
            match outcome {
                Ok(()) => request.reply(reply),
                Err(errno) => request.fail(errno),
            }
        });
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
        let ack = OsdOp::decode(message).map(|copy| store.execute_copy(&copy).encode());
        // The primary then fails its write, instead of waiting for the acknowledgement.
        if !ack.is_ok_and(|ack| primary.reply(ack).is_ok()) {
            primary.mark_down();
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
