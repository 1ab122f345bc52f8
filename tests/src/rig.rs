//! Builds messengers on a chosen stack, so that one test can run on TCP and on RDMA.
//!
//! A [`Rig`] stands for one process. Its `osd` and `client` return a [`NodeBuilder`], which starts
//! a [`Node`]: a messenger and its inbox.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use osd_net::{
    Connection, EntityAddr, EntityName, Event, Handler, Inbox, Message, Messenger, Policy,
    Received, Transport,
};
use osd_net_msgr::auth::AuthConfig;
use osd_net_msgr::messenger::MessengerConfig;
use osd_net_msgr::proto::Settings;
use osd_net_msgr::{Policies, PosixStack, Workers};
use osd_net_rdma::verbs::Verbs;
use osd_net_rdma::{DeviceStatus, Dispatcher, RdmaStack};

use crate::wait::{until, with_timeout};

/// What the messengers of one process share: the workers and, for RDMA, the dispatcher.
#[derive(Clone)]
pub struct Rig {
    workers: Workers,
    dispatcher: Option<Arc<Dispatcher>>,
    auth: fn(EntityName) -> AuthConfig,
    transport: Transport,
    pub ip: IpAddr,
}

impl Rig {
    /// Starts two workers. The rig's messengers use TCP, and listen on `ip`.
    pub fn posix(ip: &str) -> Self {
        Self {
            workers: Workers::start(2, &[]).unwrap(),
            dispatcher: None,
            auth: |_| AuthConfig::default(),
            transport: Transport::Tcp,
            ip: ip.parse().unwrap(),
        }
    }

    /// Starts two workers and a dispatcher. The rig's messengers use the devices of `verbs`.
    pub fn rdma(ip: &str, verbs: impl Verbs, settings: osd_net_rdma::Settings) -> Self {
        Self {
            dispatcher: Some(Dispatcher::new(verbs, settings).unwrap()),
            transport: Transport::Rdma,
            ..Self::posix(ip)
        }
    }

    /// Says that the rig's connections must stay on TCP, because its card cannot work.
    pub fn falling_back(self) -> Self {
        Self { transport: Transport::Tcp, ..self }
    }

    pub fn with_workers(self, workers: Workers) -> Self {
        Self { workers, ..self }
    }

    pub fn with_auth(self, auth: fn(EntityName) -> AuthConfig) -> Self {
        Self { auth, ..self }
    }

    /// Returns a rig that shares this one's threads, and listens on another address.
    pub fn on(&self, ip: &str) -> Self {
        Self { ip: ip.parse().unwrap(), ..self.clone() }
    }

    pub fn workers(&self) -> &[osd_net::Worker] {
        self.workers.all()
    }

    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn dispatcher(&self) -> &Dispatcher {
        self.dispatcher.as_ref().unwrap()
    }

    pub fn devices(&self) -> Vec<DeviceStatus> {
        self.dispatcher.as_ref().map(|dispatcher| dispatcher.status()).unwrap_or_default()
    }

    pub fn device(&self) -> DeviceStatus {
        self.devices().remove(0)
    }

    /// Waits until every QP is destroyed, and every buffer and credit is back in its pool.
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
        until("all RDMA resources are returned", || {
            self.devices().iter().all(|device| held(device) == [0; 5])
        });
    }

    pub fn osd(&self, id: u32) -> NodeBuilder<'_> {
        self.builder(EntityName::osd(id), Policy::stateless_server())
    }

    pub fn client(&self) -> NodeBuilder<'_> {
        self.builder(EntityName::client(7), Policy::lossy_client())
    }

    fn builder(&self, name: EntityName, policy: Policy) -> NodeBuilder<'_> {
        let settings = Settings {
            initial_backoff: Duration::from_millis(2),
            max_backoff: Duration::from_millis(200),
            // The emulated guest can take this long over a queue of large messages.
            close_timeout: Duration::from_secs(60),
            upgrade_timeout: Duration::from_secs(30),
            auth: (self.auth)(name),
            ..Settings::default()
        };
        NodeBuilder {
            rig: self,
            name,
            policies: Policies::new(policy),
            settings,
            handler: None,
            my_addr: None,
        }
    }

    /// Connects `client` to `server`, and checks that the connection uses this rig's transport.
    pub async fn connect(&self, client: &Node, server: &Node) -> Connection {
        let connection =
            with_timeout("connect", client.connect(server.name().kind(), server.addr()))
                .await
                .unwrap();
        assert_eq!(connection.transport(), self.transport(), "{:?}", connection.fallback_reason());
        connection
    }

    /// Starts both nodes and connects them. Returns the client, its connection and the server.
    pub async fn pair(
        &self,
        client: NodeBuilder<'_>,
        server: NodeBuilder<'_>,
    ) -> (Node, Connection, Node) {
        let (client, server) = (client.start(), server.listen().await);
        let connection = self.connect(&client, &server).await;
        (client, connection, server)
    }

    /// Opens a lossless session from this rig to `other`.
    pub async fn lossless_pair(&self, other: &Rig) -> (Node, Connection, Node) {
        let client = self.client().policy(Policy::lossless_client());
        self.pair(client, other.osd(0).policy(Policy::stateful_server())).await
    }
}

/// The settings of a messenger that has not started yet.
pub struct NodeBuilder<'a> {
    rig: &'a Rig,
    name: EntityName,
    pub policies: Policies,
    settings: Settings,
    handler: Option<Arc<dyn Handler>>,
    my_addr: Option<EntityAddr>,
}

impl NodeBuilder<'_> {
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policies.set_default(policy);
        self
    }

    pub fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Delivers messages to `handler` on the worker, instead of to the node's inbox.
    pub fn inline(self, handler: impl Handler) -> Self {
        Self { handler: Some(Arc::new(handler)), ..self }
    }

    /// Makes the messenger tell its peers that `addr` is its own address.
    pub fn with_my_addr(self, addr: EntityAddr) -> Self {
        Self { my_addr: Some(addr), ..self }
    }

    /// Makes the messenger send each message back.
    pub fn echo(self) -> Self {
        self.inline(|connection: &Connection, message| _ = connection.reply(message))
    }

    /// Starts the messenger without binding it.
    pub fn start(self) -> Node {
        let Self { rig, name, policies, settings, handler, my_addr } = self;
        let (queued, inbox) = Inbox::new();
        let handler = handler.unwrap_or(Arc::new(queued));
        let parts =
            MessengerConfig { name, settings, policies, handler, workers: rig.workers.clone() };
        let messenger: Arc<dyn Messenger> = match &rig.dispatcher {
            Some(dispatcher) => Arc::new(
                RdmaStack::with_provider(parts, dispatcher.clone())
                    .with_my_addrs(my_addr.map(Into::into)),
            ),
            None => Arc::new(PosixStack::new(parts).with_my_addrs(my_addr.map(Into::into))),
        };
        Node { messenger, inbox }
    }

    /// Starts the messenger, and binds it to a free port.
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

/// A running messenger, and the inbox that it delivers to.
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
        with_timeout("a message or event arrives", self.inbox.recv())
            .await
            .expect("the inbox is open")
    }

    /// Returns the next message. It panics if a connection ends first.
    pub async fn message(&self) -> (Connection, Message) {
        loop {
            match self.next().await {
                Received::Message(connection, message) => return (connection, message),
                Received::Event(_, event) if !event.is_final() => {}
                other => panic!("expected a message, got {other:?}"),
            }
        }
    }

    /// Returns the next event that is `wanted`. It panics if a message or the end of a connection
    /// comes first.
    pub async fn event(&self, wanted: impl Fn(&Event) -> bool) -> (Connection, Event) {
        loop {
            match self.next().await {
                Received::Event(connection, event) if wanted(&event) => return (connection, event),
                Received::Event(_, event) if !event.is_final() => {}
                other => panic!("expected another event, got {other:?}"),
            }
        }
    }

    /// Drops every connection without flushing it, as a killed process does. Returns once the port
    /// is free.
    pub async fn crash(self) {
        self.connections().iter().for_each(Connection::mark_down);
        with_timeout("shutdown", self.shutdown()).await;
    }
}
