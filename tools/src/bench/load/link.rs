//! [`Link`], the way by which a generator's requests reach their OSDs.

use std::sync::Arc;

use bytes::Bytes;
use osd_net::client::{Client, Wait};
use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply};

use super::direct::DirectClient;
use super::object::Object;

/// The pool of the requests to an OSD without a cluster, which takes any.
const STANDALONE_POOL: i64 = 1;

/// A reply, or the reason why the link has failed.
pub(super) type Outcome = Result<OsdOpReply, String>;

#[derive(Clone)]
pub(in crate::bench) enum Link {
    /// One connection to an address.
    Direct(Arc<DirectClient>),
    /// Clients of a cluster. One object always uses the same, so that its removal cannot pass a write.
    Cluster { clients: Arc<[Client]>, pool: i64, namespace: Bytes },
}

/// Names a request in flight: the index of its client, and its transaction id.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize, u64);

impl Link {
    pub(in crate::bench) fn request(
        &self,
        object: &Object,
        operations: impl IntoIterator<Item = Operation>,
    ) -> OsdOp {
        match self {
            Self::Direct(_) => {
                OsdOp::with_operations(STANDALONE_POOL, object.name.clone(), operations)
            }
            Self::Cluster { pool, namespace, .. } => {
                OsdOp::with_operations(*pool, object.name.clone(), operations)
                    .in_namespace(namespace.clone())
            }
        }
    }

    /// Sends a request for an object. `on_outcome` is called on a worker, and never within this call.
    pub(super) fn submit(
        &self,
        object: &Object,
        request: OsdOp,
        on_outcome: impl FnOnce(Outcome) + Send + 'static,
    ) -> Ticket {
        match self {
            Self::Direct(client) => Ticket(0, client.submit(request, Box::new(on_outcome))),
            Self::Cluster { clients, .. } => {
                // The low bits choose the PG, and each OSD must get requests on every connection.
                let index = (object.hash >> 16) as usize % clients.len();
                Ticket(index, clients[index].submit_with(request, |reply| on_outcome(Ok(reply))))
            }
        }
    }

    /// Forgets a request. Returns whether it may have reached an OSD.
    pub(super) fn cancel(&self, Ticket(index, tid): Ticket) -> bool {
        match self {
            Self::Direct(client) => {
                client.cancel(tid);
                true
            }
            Self::Cluster { clients, .. } => clients[index].cancel(tid),
        }
    }

    /// Returns what a request in a cluster is waiting for.
    pub(super) fn waits_for(&self, Ticket(index, tid): Ticket) -> Option<Wait> {
        match self {
            Self::Direct(_) => None,
            Self::Cluster { clients, .. } => clients[index].waits_for(tid),
        }
    }

    /// Says what an OSD's error means, and what to do about it.
    pub(in crate::bench) fn explain(&self, errno: Errno) -> String {
        match (errno, self) {
            (Errno::NO_SPACE, Self::Direct(_)) => {
                "the store is full: raise the daemon's --store-size".into()
            }
            (Errno::NO_SPACE | Errno::OVER_QUOTA, _) => Wait::Room.to_string(),
            (Errno::NOT_PERMITTED, _) => {
                "the OSD does not permit it: check this key's capabilities".into()
            }
            (Errno::HOST_DOWN, _) => "a replica is down: see the daemon's `peers`".into(),
            (Errno::BLOCKLISTED, _) => {
                "this client is on the blocklist: see `ceph osd blocklist ls`".into()
            }
            (Errno::MESSAGE_TOO_LONG, _) => {
                "a write is too large for the OSD: lower --size or --object-size".into()
            }
            _ if self.has_lost_its_pool() => "the pool has been deleted".into(),
            _ => format!("the OSD answered: {errno}"),
        }
    }

    /// Returns whether every further request would get this error too.
    pub(super) fn is_final(&self, errno: Errno) -> bool {
        errno == Errno::BLOCKLISTED || self.has_lost_its_pool()
    }

    fn has_lost_its_pool(&self) -> bool {
        matches!(self, Self::Cluster { clients, pool, .. } if clients[0].osd_map().pool(*pool).is_none())
    }
}
