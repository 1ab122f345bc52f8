//! [`Client`], and the future of its [`Reply`].

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::sync::oneshot;

use super::driver::Driver;
use super::target::Wait;
use crate::cluster::{MapSource, MonClient, Monitor};
use crate::rados::{OsdMap, OsdOp, OsdOpReply};
use crate::{Connection, EntityName};

/// Sends each request to its object's primary OSD, and sends it again until it is answered.
///
/// A request waits while its PG has no primary, while the cluster is paused, and while its OSD asks for a backoff.
/// A write also waits while its pool is full, and others may pass it then. Otherwise one client's requests
/// for an object run in the order of their submission. No write runs twice.
///
/// Clones share their connections, which end with the last of them.
#[derive(Clone)]
pub struct Client {
    driver: Arc<Driver>,
    timeout: Option<Duration>,
}

/// The future of a request's reply. Dropping it [cancels](Client::cancel) the request.
#[must_use]
pub struct Reply {
    client: Client,
    tid: u64,
    /// This is `None` once the reply has been returned.
    receiver: Option<oneshot::Receiver<OsdOpReply>>,
}

impl Client {
    /// Makes a client of the monitors' cluster. It connects to an OSD when a request needs that. An OSD calls
    /// [`OsdHandle::new_client`](crate::OsdHandle::new_client) instead.
    pub fn new(monitor: &Monitor) -> Self {
        Self::start(&monitor.client, monitor.client_name(), Arc::new(monitor.clone()))
    }

    pub(crate) fn start(monitor: &MonClient, name: EntityName, maps: Arc<dyn MapSource>) -> Self {
        Self {
            driver: Driver::start(&monitor.network, name, monitor.last_request_tid.clone(), maps),
            timeout: monitor.network.config().options.rados_osd_op_timeout.limit(),
        }
    }

    /// Returns a clone whose requests fail with [`Errno::TIMED_OUT`](crate::osd::Errno::TIMED_OUT) after this long,
    /// instead of after `rados_osd_op_timeout`. An OSD that has such a request may still run it.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { driver: self.driver.clone(), timeout: Some(timeout) }
    }

    /// Returns the newest OSD map, which has the ids of the pools.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.driver.maps.osd_map()
    }

    /// Sends a request, with a transaction id, a priority and a placement of the client's choosing. It is on its way when this
    /// returns, and the client keeps it until its reply. So limit how many you submit at a time.
    ///
    /// The client itself answers a request for a missing pool with [`Errno::NO_ENTRY`](crate::osd::Errno::NO_ENTRY),
    /// and one over `ms_max_message_size` with [`Errno::MESSAGE_TOO_LONG`](crate::osd::Errno::MESSAGE_TOO_LONG).
    pub fn submit(&self, request: OsdOp) -> Reply {
        let (sender, receiver) = oneshot::channel();
        let tid = self.submit_with(request, |reply| _ = sender.send(reply));
        Reply { client: self.clone(), tid, receiver: Some(receiver) }
    }

    /// Sends a request as [`submit`](Self::submit) does, and returns its transaction id. `on_reply` is called on a
    /// worker, and never within this call. That wakes no other thread, but it must not block.
    pub fn submit_with(
        &self,
        request: OsdOp,
        on_reply: impl FnOnce(OsdOpReply) + Send + 'static,
    ) -> u64 {
        self.driver.submit(request, self.timeout, Box::new(on_reply))
    }

    /// Forgets a request, and drops its callback. Returns `false` if the request has never been sent, and so will
    /// not run. Otherwise it may have run, or may still run.
    pub fn cancel(&self, tid: u64) -> bool {
        self.driver.cancel(tid).unwrap_or(true)
    }

    /// Returns what a request is waiting for, or `None` if it has ended.
    pub fn waits_for(&self, tid: u64) -> Option<Wait> {
        self.driver.waits_for(tid)
    }

    /// Returns the connection to an OSD that is up, and opens it if no request has. Use it to connect ahead of the
    /// first request, or to see its transport.
    pub fn connection(&self, osd: u32) -> Option<Connection> {
        self.driver.connection(osd)
    }
}

impl Reply {
    /// Returns the request's transaction id.
    pub fn tid(&self) -> u64 {
        self.tid
    }
}

/// If [`Client::cancel`] has forgotten the request, this never completes.
impl Future for Reply {
    type Output = OsdOpReply;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<OsdOpReply> {
        let Some(receiver) = &mut self.receiver else { return Poll::Pending };
        let received = ready!(Pin::new(receiver).poll(context));
        self.receiver = None;
        received.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if self.receiver.is_some() {
            self.client.cancel(self.tid);
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.driver.messenger.name())
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({})", self.tid)
    }
}
