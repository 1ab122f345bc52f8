//! A client that sends what it is told to, follows no map, and sends nothing again by itself.

use std::sync::Arc;
use std::time::Duration;

use osd_net::osd::{OsdOp, OsdOpReply};
use osd_net::testing::{Host, Simulation};
use osd_net::{Connection, EntityName, EntityType, Inbox, Messenger, OsdNetwork, Received};

/// An OSD that has not answered by then will not, unless something changes.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct RawClient {
    messenger: Arc<dyn Messenger>,
    pub(crate) connection: Connection,
    inbox: Inbox,
}

impl RawClient {
    pub(crate) fn new(sim: &Simulation, number: u32, osd: &OsdNetwork) -> Self {
        let ((handler, inbox), network) = (Inbox::new(), sim.network(Host::Client(number)));
        let messenger = network.messenger(EntityName::client(number.into())).build(handler);
        Self {
            connection: messenger.connection(EntityType::OSD, osd.addrs().public),
            messenger,
            inbox,
        }
    }

    pub(crate) async fn send(&self, request: OsdOp) {
        self.connection.send(request.encode()).await.unwrap();
    }

    /// Returns the next reply, or `None` if the OSD stays silent.
    pub(crate) async fn reply(&self) -> Option<OsdOpReply> {
        loop {
            if let Received::Message(_, it) =
                tokio::time::timeout(PATIENCE, self.inbox.recv()).await.ok()??
                && it.kind == OsdOpReply::KIND
            {
                return Some(OsdOpReply::decode(it).unwrap());
            }
        }
    }

    pub(crate) async fn run(&self, request: OsdOp) -> Option<OsdOpReply> {
        self.send(request).await;
        self.reply().await
    }

    pub(crate) fn reconnect(&mut self) {
        self.connection.mark_down();
        self.connection = self.messenger.connection(EntityType::OSD, self.connection.peer_addr());
    }
}

/// Addresses a request as a client would whose map is the newest.
pub(crate) fn placed(sim: &Simulation, tid: u64, request: OsdOp) -> OsdOp {
    placed_at(sim, sim.osd_map().epoch(), tid, request)
}

/// Addresses a request by the newest map, but gives it this epoch.
pub(crate) fn placed_at(sim: &Simulation, epoch: u32, tid: u64, request: OsdOp) -> OsdOp {
    let map = sim.osd_map();
    let pool = map.pool(request.pool()).unwrap();
    let hash = pool.hash_of(request.namespace(), request.object());
    request.with_tid(tid).placed(pool.pg_of(hash).seed, hash, epoch)
}
