//! [`Service`] and [`Requests`]: an embedder's store, and its place behind the rules.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::caps::ClassMethod;
use super::request::Request;
use crate::osd::handle::OsdHandle;
use crate::osd::pgs::Support;
use crate::rados::{ObjectId, OsdOp, PgId, Usage};
use crate::{Connection, Event, Message};

/// A [`Service`] behind the rules that every OSD must keep, for [`OsdBuilder::start`](crate::OsdBuilder::start).
/// The service gets only the requests that must run. The manual's page on serving clients lists the rules.
pub struct Requests {
    pub(in crate::osd) osd: OsdHandle,
    pub(in crate::osd) service: Arc<dyn Service>,
}

impl Requests {
    /// Puts `service` behind the rules of this OSD, whose [handle](crate::OsdBuilder::handle) its builder gives.
    pub fn new(osd: &OsdHandle, service: impl Service) -> Self {
        Self { osd: osd.clone(), service: Arc::new(service) }
    }

    /// Serves no client, for an OSD that is only a replica. If the map makes it a PG's primary, that PG's requests wait
    /// for the next one.
    pub fn none(osd: &OsdHandle) -> Self {
        Self::new(osd, NoService)
    }
}

impl fmt::Debug for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Requests(osd.{})", self.osd.id())
    }
}

/// An embedder's store, as an OSD sees it. Any `Fn(Request)` is a service. If one of its methods panics, the
/// OSD [stops](crate::OsdNetwork::must_stop).
///
/// In a cluster, the methods about PGs and pools are called one at a time on the thread `osd-pgs`. They
/// may block.
pub trait Service: Send + Sync + 'static {
    /// Takes a request that must be run and answered.
    ///
    /// One client's requests for an object come in the order in which they must run. In a cluster, so do
    /// those of different clients, and two calls for one object never overlap. A call need not wait for
    /// the last one's reply. It may be on a worker, so pass work that blocks to a thread of your own.
    fn request(&self, request: Request);

    /// Says what the service can do beyond plain objects. The OSD declines whatever needs more. The answer
    /// must not change.
    fn support(&self) -> Support {
        Support::default()
    }

    /// Says how many bytes the outputs of a request would have at most, if the store can tell without blocking. The
    /// request waits until there is memory for that many. It has passed no check yet, so it must not be run.
    ///
    /// This is asked where the request does not tell, or may need 1 MiB. Without an answer, a read counts with its
    /// length, a read of a whole object with 4 MiB, and any other output with 256 KiB.
    fn reply_size(&self, request: &OsdOp) -> Option<usize> {
        let _ = request;
        None
    }

    /// Describes a method of an object class. A request that calls an unknown one gets `EOPNOTSUPP`.
    fn class_method(&self, class: &[u8], method: &[u8]) -> Option<ClassMethod> {
        let _ = (class, method);
        None
    }

    /// Counts the objects of one PG, which are those in this range. Without an answer, `ceph df` shows the
    /// pool as empty and its quota has no effect.
    ///
    /// Each PG is counted once a second, or as seldom as keeps all counting under 1% of the time.
    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        let _ = objects;
        None
    }

    /// Removes what one PG's objects keep for the snapshots with these ids. Returns whether that is done,
    /// and is called again until it is. The monitors keep the ids in every map until all PGs are done.
    ///
    /// A service without snapshots has nothing to remove.
    fn trim_snapshots(&self, objects: Range<ObjectId>, removed: &[Range<u64>]) -> bool {
        let _ = (objects, removed);
        !self.support().snapshots
    }

    /// Takes word that a PG is gone from this OSD: its pool has been deleted, or it has moved away with no
    /// objects. An OSD [with its own peering](crate::OsdBuilder::with_own_peering) hears only of the first.
    fn pg_removed(&self, pg: PgId) {
        let _ = pg;
    }

    /// Removes all objects of a pool that has been deleted. [`ObjectId::all_in`] gives their range. After the
    /// boot this is called for each pool that the cluster no longer has, so the store may have nothing of it.
    fn pool_removed(&self, pool: i64) {
        let _ = pool;
    }

    /// Takes a client's message that is no request, such as its answer to a backoff. No capability has been
    /// checked for it, but a fenced client's messages never get here. It comes in order with that connection's requests.
    fn message(&self, connection: &Connection, message: Message) {
        let _ = (connection, message);
    }

    /// Takes a change in a client's connection, which its watches depend on.
    fn event(&self, connection: &Connection, event: Event) {
        let _ = (connection, event);
    }
}

struct NoService;

impl Service for NoService {
    fn request(&self, request: Request) {
        request.discard();
    }

    fn support(&self) -> Support {
        Support::replica_only()
    }
}

impl<F: Fn(Request) + Send + Sync + 'static> Service for F {
    fn request(&self, request: Request) {
        self(request);
    }
}
