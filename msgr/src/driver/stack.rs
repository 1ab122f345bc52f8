use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use async_trait::async_trait;

use super::hub::Hub;
use super::{Fabric, Workers, accept};
use crate::engine::Settings;
use crate::{
    Connection, Counter, EntityAddr, EntityName, EntityType, Error, Handler, Messenger, Policies,
};

/// What a messenger is made from.
pub struct Parts {
    /// The name that peers see.
    pub name: EntityName,
    /// Deadlines and limits.
    pub settings: Settings,
    /// What it promises to each type of peer.
    pub policies: Policies,
    /// What receives its messages and events.
    pub handler: Arc<dyn Handler>,
    /// The threads that it runs on.
    pub workers: Workers,
}

/// A [`Messenger`] whose links begin on TCP and move to the fabric `F` where they can.
pub struct Stack<F> {
    hub: Arc<Hub>,
    _workers: Workers,
    _fabric: PhantomData<fn() -> F>,
}

/// A [`Messenger`] whose links stay on TCP.
pub type PosixStack = Stack<()>;

impl PosixStack {
    /// A messenger that does not listen yet.
    pub fn new(parts: Parts) -> Self {
        Self::assemble(parts, None)
    }
}

impl<F> Stack<F> {
    /// A messenger that does not listen yet.
    pub fn with_fabric(parts: Parts, fabric: Arc<F>) -> Self
    where
        F: Fabric,
    {
        Self::assemble(parts, Some(fabric))
    }

    /// Gives peers `addr` as its own without listening on it, since another messenger does.
    #[must_use]
    pub fn posing_as(self, addr: Option<EntityAddr>) -> Self {
        addr.into_iter().for_each(|addr| _ = self.hub.local.bound.set(addr));
        self
    }

    fn assemble(parts: Parts, fabric: Option<Arc<dyn Fabric>>) -> Self {
        Self { _workers: parts.workers.clone(), hub: Hub::new(parts, fabric), _fabric: PhantomData }
    }
}

impl<F> crate::Sealed for Stack<F> {}

#[doc(hidden)]
#[async_trait]
impl<F> Messenger for Stack<F> {
    fn name(&self) -> EntityName {
        self.hub.local.name
    }

    async fn bind(&self, addr: EntityAddr) -> Result<EntityAddr, Error> {
        if *self.hub.stopping.borrow() {
            return Err(Error::Shutdown);
        }
        let prepared = match &self.hub.fabric {
            Some(fabric) if self.hub.local.settings.moves_to_fabric => {
                fabric.prepare(addr.socket().ip()).await
            }
            _ => Ok(()),
        };
        let lack = match prepared {
            Err(error) if self.hub.local.settings.require_fabric => return Err(error),
            prepared => prepared.err(),
        };
        let bound = accept::listen(&self.hub, addr)
            .map_err(|cause| Error::Bind { addr, cause: cause.into() })?;
        if let Some(error) = lack {
            tracing::warn!("{bound} serves only TCP for now: {error}");
        }
        Ok(bound)
    }

    fn local_addr(&self) -> Option<EntityAddr> {
        self.hub.local.bound.get().copied()
    }

    fn connection(&self, peer: EntityType, addr: EntityAddr) -> Connection {
        self.hub.dial((peer, addr))
    }

    fn connections(&self) -> Vec<Connection> {
        self.hub.connections()
    }

    fn count(&self, counter: Counter) -> u64 {
        self.hub.counters.get(counter)
    }

    async fn shutdown(&self) {
        self.hub.stop().iter().for_each(|connection| connection.0.close());
        self.hub.stopping.closed().await;
    }
}

impl<F> Drop for Stack<F> {
    fn drop(&mut self) {
        self.hub.stop().iter().for_each(Connection::mark_down);
    }
}

impl<F> fmt::Debug for Stack<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Messenger({})", self.name())
    }
}
