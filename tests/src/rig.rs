//! Makes messengers on one stack, for tests that are written against `dyn Messenger`.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use osd_net::{
    Connection, EntityAddr, EntityName, Event, Handler, Inbox, Message, Messenger, Policy,
    Received, Transport,
};
use osd_net_msgr::auth::Auth;
use osd_net_msgr::driver::Parts;
use osd_net_msgr::engine::Settings;
use osd_net_msgr::{Policies, PosixStack, Workers};
use osd_net_rdma::verbs::Verbs;
use osd_net_rdma::{DeviceStatus, Dispatcher, RdmaStack};

use crate::wait::{soon, until};

/// What one process would have.
#[derive(Clone)]
pub struct Rig {
    workers: Workers,
    dispatcher: Option<Arc<Dispatcher>>,
    auth: fn(EntityName) -> Auth,
    pub ip: IpAddr,
}

impl Rig {
    pub fn posix(ip: &str) -> Self {
        Self {
            workers: Workers::start(2, &[]).unwrap(),
            dispatcher: None,
            auth: |_| Auth::default(),
            ip: ip.parse().unwrap(),
        }
    }

    pub fn rdma(ip: &str, verbs: impl Verbs, settings: osd_net_rdma::Settings) -> Self {
        Self { dispatcher: Some(Dispatcher::new(verbs, settings).unwrap()), ..Self::posix(ip) }
    }

    pub fn with_workers(self, workers: Workers) -> Self {
        Self { workers, ..self }
    }

    pub fn with_auth(self, auth: fn(EntityName) -> Auth) -> Self {
        Self { auth, ..self }
    }

    /// The same process, on another of its addresses.
    pub fn on(&self, ip: &str) -> Self {
        Self { ip: ip.parse().unwrap(), ..self.clone() }
    }

    pub fn transport(&self) -> Transport {
        if self.dispatcher.is_some() { Transport::Rdma } else { Transport::Tcp }
    }

    pub fn devices(&self) -> Vec<DeviceStatus> {
        self.dispatcher.as_ref().map(|dispatcher| dispatcher.status()).unwrap_or_default()
    }

    pub fn device(&self) -> DeviceStatus {
        self.devices().remove(0)
    }

    /// Waits until no queue pair is left, and every buffer and credit is back.
    pub fn expect_all_returned(&self) {
        let held = |it: &DeviceStatus| {
            [
                it.queue_pairs,
                it.receive_buffers_held + it.receive_buffers_missing,
                it.credits_promised,
                it.send_bytes_in_use,
                it.bulk_bytes_in_use,
            ]
        };
        until("all is returned", || self.devices().iter().all(|device| held(device) == [0; 5]));
    }

    pub fn osd(&self, id: u32) -> Plan<'_> {
        self.plan(EntityName::osd(id), Policy::stateless_server())
    }

    pub fn client(&self) -> Plan<'_> {
        self.plan(EntityName::client(7), Policy::lossy_client())
    }

    fn plan(&self, name: EntityName, policy: Policy) -> Plan<'_> {
        let settings = Settings {
            initial_backoff: Duration::from_millis(2),
            max_backoff: Duration::from_millis(200),
            // The emulated guest can take this long over a queue of large messages.
            close_timeout: Duration::from_secs(60),
            upgrade_timeout: Duration::from_secs(30),
            auth: (self.auth)(name),
            ..Settings::default()
        };
        Plan {
            rig: self,
            name,
            policies: Policies::new(policy),
            settings,
            handler: None,
            poses_as: None,
        }
    }

    /// A connection to `server` that is known to use this rig's transport.
    pub async fn connect(&self, client: &Node, server: &Node) -> Connection {
        let connection =
            soon("connect", client.connect(server.name().kind(), server.addr())).await.unwrap();
        assert_eq!(connection.transport(), self.transport(), "{:?}", connection.fallback_reason());
        connection
    }

    /// A client, its connection, and the server that this goes to.
    pub async fn pair(&self, client: Plan<'_>, server: Plan<'_>) -> (Node, Connection, Node) {
        let (client, server) = (client.start(), server.listen().await);
        let connection = self.connect(&client, &server).await;
        (client, connection, server)
    }
}

pub struct Plan<'a> {
    rig: &'a Rig,
    name: EntityName,
    pub policies: Policies,
    settings: Settings,
    handler: Option<Arc<dyn Handler>>,
    poses_as: Option<EntityAddr>,
}

impl Plan<'_> {
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policies.set_default(policy);
        self
    }

    pub fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Takes messages inline, in place of the inbox.
    pub fn inline(self, handler: impl Handler) -> Self {
        Self { handler: Some(Arc::new(handler)), ..self }
    }

    /// Gives peers this address as its own.
    pub fn posing_as(self, addr: EntityAddr) -> Self {
        Self { poses_as: Some(addr), ..self }
    }

    pub fn echo(self) -> Self {
        self.inline(|connection: &Connection, message| _ = connection.reply(message))
    }

    pub fn start(self) -> Node {
        let Self { rig, name, policies, settings, handler, poses_as } = self;
        let (queued, inbox) = Inbox::new();
        let handler = handler.unwrap_or(Arc::new(queued));
        let parts = Parts { name, settings, policies, handler, workers: rig.workers.clone() };
        let messenger: Arc<dyn Messenger> = match &rig.dispatcher {
            Some(dispatcher) => {
                Arc::new(RdmaStack::with_fabric(parts, dispatcher.clone()).posing_as(poses_as))
            }
            None => Arc::new(PosixStack::new(parts).posing_as(poses_as)),
        };
        Node { messenger, inbox }
    }

    pub async fn listen(self) -> Node {
        let addr = SocketAddr::new(self.rig.ip, 0).into();
        self.listen_on(addr).await
    }

    pub async fn listen_on(self, addr: EntityAddr) -> Node {
        let node = self.start();
        node.bind(addr).await.unwrap();
        node
    }
}

pub struct Node {
    messenger: Arc<dyn Messenger>,
    pub inbox: Inbox,
}

impl Deref for Node {
    type Target = dyn Messenger;

    fn deref(&self) -> &Self::Target {
        &*self.messenger
    }
}

impl Node {
    pub fn addr(&self) -> EntityAddr {
        self.local_addr().unwrap()
    }

    pub async fn next(&self) -> Received {
        soon("the inbox has more", self.inbox.recv()).await.expect("the inbox is open")
    }

    /// The next message. No connection may end before it.
    pub async fn message(&self) -> (Connection, Message) {
        loop {
            match self.next().await {
                Received::Message(connection, message) => return (connection, message),
                Received::Event(_, event) if !event.is_final() => {}
                other => panic!("expected a message, got {other:?}"),
            }
        }
    }

    /// The next event that is `wanted`. No message may come before it.
    pub async fn event(&self, wanted: impl Fn(&Event) -> bool) -> (Connection, Event) {
        loop {
            match self.next().await {
                Received::Event(connection, event) if wanted(&event) => return (connection, event),
                Received::Event(_, event) if !event.is_final() => {}
                other => panic!("expected another event, got {other:?}"),
            }
        }
    }

    /// Ends as a killed process does, and returns once its port is free.
    pub async fn crash(self) {
        self.connections().iter().for_each(Connection::mark_down);
        soon("shutdown", self.shutdown()).await;
    }
}
