//! `--replicas`: the worked example of an OSD's traffic with its peers.
//!
//! One task takes the clients' requests in turn. So each replica gets the writes in the order in
//! which they were done here, and a lossless session keeps that order through link faults. Nothing
//! orders two daemons' writes: an object must have one daemon that its clients write to.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use osd_net::osd::{Errno, Op, OsdOp, OsdOpReply};
use osd_net::{Connection, Event, Handler, Inbox, Message, OsdNetwork, Peer, Priority, Received};
use tokio::sync::oneshot;

use super::service::{Service, read_request, respond};

/// Heartbeats find a dead replica far sooner. This is for one that answers them and nothing else.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Replicator<'a> {
    pub osd: &'a OsdNetwork,
    pub id: u32,
    pub copies: usize,
    pub service: Arc<Service>,
    pub acks: Arc<Acks>,
}

impl Replicator<'_> {
    pub async fn serve(&self, requests: Inbox) {
        let mut tid = 0;
        while let Some(received) = requests.recv().await {
            tid += 1;
            // An inbox that is never empty would starve the tasks that wait for acks.
            tokio::task::coop::consume_budget().await;
            match received {
                Received::Message(client, message) => self.take(client, message, tid).await,
                Received::Event(client, event) => self.service.event(&client, event),
                _ => {}
            }
        }
    }

    async fn take(&self, client: Connection, message: Message, tid: u64) {
        // One priority for all, or a copy could overtake an earlier one.
        let copy = message.clone().with_tid(tid).with_priority(Priority::DEFAULT);
        let Some(request) = read_request(&client, message) else { return };
        let is_write = request.ops().iter().any(Op::is_write);
        let Some(replicas) = (if is_write { self.replicas() } else { Some(Vec::new()) }) else {
            return refuse(&client, &request, Errno::HOST_DOWN);
        };
        let reply = self.service.answer(&client, &request);
        if replicas.is_empty() || reply.result().is_err() {
            return respond(&client, &request, reply);
        }

        let mut acks = Vec::new();
        for replica in replicas {
            acks.push(tokio::spawn(self.acks.clone().expect(&replica, tid)));
            // It waits while the replica is behind. If it fails, so does the ack.
            if replica.send(copy.clone()).await.is_err() {
                replica.mark_down();
            }
        }
        // The request holds its share of the throttle, which so bounds the writes under way.
        tokio::spawn(async move {
            for ack in acks {
                if let Err(errno) = ack.await.unwrap_or(Err(Errno::HOST_DOWN)) {
                    return refuse(&client, &request, errno);
                }
            }
            respond(&client, &request, reply);
        });
    }

    /// The sessions with the peers that follow us by number, if there are enough and all are up.
    fn replicas(&self) -> Option<Vec<Connection>> {
        let mut peers = self.osd.peers();
        peers.sort_by_key(|peer| peer.id().wrapping_sub(self.id));
        // Asked twice: only if it is still up will its going down end the session that we hold.
        let session =
            |peer: &Peer| peer.is_up().then(|| peer.connection())?.filter(|_| peer.is_up());
        peers.get(..self.copies)?.iter().map(session).collect()
    }
}

fn refuse(client: &Connection, request: &OsdOp, errno: Errno) {
    respond(client, request, OsdOpReply::answering(request, |_| Err(errno)));
}

/// The cluster messenger's handler. It takes the replicas' answers, and passes the rest on.
pub struct Acks {
    /// By connection and transaction.
    awaited: DashMap<(u64, u64), oneshot::Sender<Result<(), Errno>>>,
    rest: Arc<dyn Handler>,
}

impl Acks {
    pub fn new(rest: Arc<dyn Handler>) -> Self {
        Self { awaited: DashMap::new(), rest }
    }

    fn expect(
        self: Arc<Self>,
        replica: &Connection,
        tid: u64,
    ) -> impl Future<Output = Result<(), Errno>> + use<> {
        let (replica, key, (ack, acked)) =
            (replica.clone(), (replica.id(), tid), oneshot::channel());
        self.awaited.insert(key, ack);
        async move {
            tokio::select! {
                biased;
                Ok(result) = acked => return result,
                _ = replica.closed() => {}
                () = tokio::time::sleep(ACK_TIMEOUT) => replica.mark_down(),
            }
            self.awaited.remove(&key);
            Err(Errno::HOST_DOWN)
        }
    }
}

impl Handler for Acks {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOpReply::KIND {
            self.rest.message(connection, message);
        } else if let Some((_, ack)) = self.awaited.remove(&(connection.id(), message.tid)) {
            let _ =
                ack.send(OsdOpReply::decode(message).map_or(Err(Errno::INVALID), |it| it.result()));
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.rest.event(connection, event);
    }
}
