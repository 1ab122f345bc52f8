//! A client that sends requests as they are, and sends none again by itself.

use std::sync::Arc;

use osd_net::cluster::Monitor;
use osd_net::osd::{Operation, OsdOp, OsdOpReply};
use osd_net::{Connection, EntityType, Inbox, Messenger, Network, Received};
use osd_net_tests::cluster::Cluster;
use osd_net_tests::osd::{Placement, locate};
use osd_net_tests::wait::with_timeout;

/// Addresses the object named `object` in one pool.
pub(crate) struct Client {
    pub(crate) place: Placement,
    pub(crate) pool: i64,
    messenger: Arc<dyn Messenger>,
    pub(crate) connection: Connection,
    inbox: Inbox,
    monitor: Monitor,
    pool_name: String,
}

impl Client {
    pub(crate) async fn new(cluster: &Cluster, pool: &str) -> Self {
        let network = Network::new(&cluster.config("client.admin")).unwrap();
        let monitor = Monitor::connect(&network).await.unwrap();
        let place = locate(&monitor, pool, "", "object").await;
        let map = monitor.wait_for_epoch(place.epoch).await;
        let (handler, inbox) = Inbox::new();
        let messenger = network.messenger(monitor.client_name()).build(handler);
        let connection = messenger.connection(
            EntityType::OSD,
            map.osd(place.primary.unwrap()).unwrap().addrs.unwrap().public,
        );
        let pool_name = pool.into();
        let pool = map.pool_named(pool).unwrap().id;
        Self { place, pool, messenger, connection, inbox, monitor, pool_name }
    }

    pub(crate) fn request(
        &self,
        tid: u64,
        operations: impl IntoIterator<Item = Operation>,
    ) -> OsdOp {
        self.addressed(tid, OsdOp::with_operations(self.pool, "object", operations))
    }

    /// Gives a request the place of `object`, whatever its name. An OSD does not check the hash.
    pub(crate) fn addressed(&self, tid: u64, request: OsdOp) -> OsdOp {
        request.with_tid(tid).placed(self.place.group, self.place.hash, self.place.epoch)
    }

    pub(crate) async fn reply(&self) -> OsdOpReply {
        loop {
            if let Received::Message(_, message) =
                with_timeout("a reply", self.inbox.recv()).await.unwrap()
                && message.kind == OsdOpReply::KIND
            {
                return OsdOpReply::decode(message).unwrap();
            }
        }
    }

    pub(crate) async fn run(&self, request: OsdOp) -> OsdOpReply {
        self.connection.send(request.encode()).await.unwrap();
        self.reply().await
    }

    /// Turns to the object's present primary.
    pub(crate) async fn follow_the_map(&mut self) {
        self.place = locate(&self.monitor, &self.pool_name, "", "object").await;
        let map = self.monitor.wait_for_epoch(self.place.epoch).await;
        let addr = map.osd(self.place.primary.unwrap()).unwrap().addrs.unwrap().public;
        self.connection = self.messenger.connection(EntityType::OSD, addr);
    }
}
