//! The implementation of [`Messenger`]. The posix and RDMA stacks are one type, with and without an
//! [`RdmaProvider`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use async_trait::async_trait;

use super::traits::Sealed;
use super::{Connection, Handler, Messenger};
use crate::proto::Settings;
use crate::runtime::{self, DispatchTarget, ListenPlan, MessengerState, Router, Workers};
use crate::transport::RdmaProvider;
use crate::wire::codec::AddrVec;
use crate::{Counter, EntityAddr, EntityName, EntityType, Error, Event, Message, Policies};

/// All that a messenger is made from.
pub struct MessengerConfig {
    /// The name that peers see.
    pub name: EntityName,
    /// The deadlines and limits.
    pub settings: Settings,
    /// The policy for each type of peer.
    pub policies: Policies,
    /// The receiver of the messenger's messages and events.
    pub handler: Arc<dyn Handler>,
    /// The threads that the messenger runs on.
    pub workers: Workers,
}

/// The one implementation of [`Messenger`], like Ceph's `AsyncMessenger`. `F` is `()` for TCP only.
/// Otherwise it is the source of the queue pairs that links upgrade to.
pub struct Stack<F> {
    router: Arc<Router>,
    _workers: Workers,
    _provider: PhantomData<fn() -> F>,
}

/// A [`Messenger`] whose links stay on TCP.
pub type PosixStack = Stack<()>;

impl PosixStack {
    /// Creates a messenger that does not listen yet.
    pub fn new(config: MessengerConfig) -> Self {
        Self::build(config, None)
    }
}

impl<F> Stack<F> {
    /// Creates a messenger that does not listen yet, and gets its queue pairs from `provider`.
    pub fn with_provider(config: MessengerConfig, provider: Arc<F>) -> Self
    where
        F: RdmaProvider,
    {
        Self::build(config, Some(provider))
    }

    /// Makes the messenger give `addrs` to peers as its own, though another messenger listens there.
    #[must_use]
    pub fn with_my_addrs(self, addrs: Option<AddrVec>) -> Self {
        addrs.into_iter().for_each(|addrs| _ = self.state().local.set_addrs(addrs));
        self
    }

    fn build(config: MessengerConfig, rdma: Option<Arc<dyn RdmaProvider>>) -> Self {
        let MessengerConfig { name, settings, policies, handler, workers } = config;
        let state = MessengerState::new(name, settings, policies, &workers, rdma, move |mailbox| {
            Box::new(BoundHandler { handler: handler.clone(), connection: Connection(mailbox) })
        });
        Self { router: Arc::new(Router { state }), _workers: workers, _provider: PhantomData }
    }

    fn state(&self) -> &MessengerState {
        &self.router.state
    }
}

/// Calls the embedder's handler for one connection.
struct BoundHandler {
    handler: Arc<dyn Handler>,
    connection: Connection,
}

impl DispatchTarget for BoundHandler {
    fn message(&self, message: Message) {
        (*self.handler).message(&self.connection, message);
    }

    fn event(&self, event: Event) {
        (*self.handler).event(&self.connection, event);
    }

    fn reply_size(&self, message: &Message) -> Option<usize> {
        (*self.handler).reply_size(message)
    }
}

impl<F> Sealed for Stack<F> {}

#[doc(hidden)]
#[async_trait]
impl<F> Messenger for Stack<F> {
    fn name(&self) -> EntityName {
        self.state().local.name
    }

    async fn bind(&self, addr: EntityAddr) -> Result<EntityAddr, Error> {
        self.listen(&addr.into()).await?;
        Ok(self.local_addr().unwrap_or(addr))
    }

    async fn listen(&self, plan: &ListenPlan) -> Result<AddrVec, Error> {
        let addr = plan.addrs[0];
        let (state, settings) = (self.state(), &self.state().local.settings);
        if state.stopping.get() {
            return Err(Error::Shutdown);
        }
        let is_exposed = |addr: &&EntityAddr| !addr.socket().ip().to_canonical().is_loopback();
        if let Some(addr) = plan.addrs.iter().find(is_exposed).filter(|_| settings.loopback_only) {
            return Err(Error::Exposed(*addr));
        }
        let prepared = match &state.rdma {
            Some(provider) if settings.offers_upgrade => provider.prepare(addr.socket().ip()).await,
            _ => Ok(()),
        };
        let rdma_error = match prepared {
            Err(error) if settings.requires_rdma => return Err(error),
            prepared => prepared.err(),
        };
        let (bound, sockets) = runtime::listen(&self.router, plan)?;
        for socket in sockets {
            match runtime::listen_with_cm(&self.router, socket).await {
                Err(error) if !settings.requires_rdma => tracing::warn!("{error}"),
                listening => listening?,
            }
        }
        if let Some(error) = rdma_error {
            let addr = self.local_addr().unwrap_or(addr);
            tracing::warn!("{addr} serves only TCP for now: {error}");
        }
        Ok(bound)
    }

    fn local_addr(&self) -> Option<EntityAddr> {
        self.state().local.my_addr()
    }

    fn rebind(&self) -> AddrVec {
        self.state().local.renew_nonce();
        self.state().mailboxes().iter().for_each(|it| it.abort(Error::MarkedDown));
        self.state().local.addrs()
    }

    fn connection(&self, peer: EntityType, addr: EntityAddr) -> Connection {
        Connection(self.router.connect((peer, addr)))
    }

    fn connections(&self) -> Vec<Connection> {
        self.state().mailboxes().into_iter().map(Connection).collect()
    }

    fn mark_down(&self, addr: EntityAddr) {
        self.state().mailboxes_at(addr).iter().for_each(|it| it.abort(Error::MarkedDown));
    }

    fn count(&self, counter: Counter) -> u64 {
        self.state().counters.get(counter)
    }

    async fn shutdown(&self) {
        self.state().stop().iter().for_each(|mailbox| mailbox.close());
        self.state().running_tasks.closed().await;
    }
}

impl<F> Drop for Stack<F> {
    fn drop(&mut self) {
        self.state().stop().iter().for_each(|mailbox| mailbox.abort(Error::MarkedDown));
    }
}

impl<F> fmt::Debug for Stack<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Messenger({})", self.name())
    }
}
