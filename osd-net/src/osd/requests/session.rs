//! One client's connection, as in Ceph's `Session`. It tells the client of each refusal.

use std::hash::{BuildHasher, Hash};
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use foldhash::quality::FixedState;
use osd_net_msgr::log_limited;
use osd_net_msgr::messenger::socket_addrs;
use parking_lot::Mutex;

use super::caps::Capabilities;
use super::decide::{Client, find_pg};
use super::replies::send_reply;
use super::write_log::Lease;
use crate::osd::handle::{OsdHandle, Shared};
use crate::osd::refusal::{Refusal, Response};
use crate::osd::store::Hold;
use crate::rados::{Admission, Gate, OsdMap, OsdOp, OsdOpReply, maps_after};
use crate::{Connection, EntityName, Message, Principal};

pub(super) struct Session {
    pub(super) osd: OsdHandle,
    pub(super) connection: Connection,
    pub(super) client: Client,
    /// The newest epoch that the client has been sent.
    shared_epoch: Mutex<u32>,
    /// The client's log of results, from its first write on.
    pub(super) log: OnceLock<Arc<Lease>>,
}

/// Returns a hash that tells one of a client's objects or writes from another.
#[inline]
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Session {
    #[cold]
    pub(super) fn new(osd: &OsdHandle, connection: &Connection) -> Arc<Self> {
        let (principal, addrs) = (connection.principal(), socket_addrs(connection));
        let client = Client {
            name: connection.peer_name().unwrap_or(EntityName::client(-1)),
            addr: connection.peer_addr(),
            ip: addrs.map_or(Ipv4Addr::UNSPECIFIED.into(), |it| it.remote.ip().to_canonical()),
            features: connection.features().unwrap_or(0),
            capabilities: principal.as_deref().map(parse_capabilities),
            // Only monitors assign global ids.
            has_local_ticket: principal.is_some_and(|it| it.global_id() == 0),
        };
        let (osd, connection) = (osd.clone(), connection.clone());
        Arc::new(Self { osd, connection, client, shared_epoch: 0.into(), log: OnceLock::new() })
    }

    /// Sends the client the maps after its own. Returns whether it has our map, or soon will.
    #[inline]
    pub(super) fn share_map(&self, map: &OsdMap, its_epoch: u32) -> bool {
        // The epoch 0 is that of a client which keeps no map.
        its_epoch >= map.epoch() || (its_epoch > 0 && self.send_maps(map, its_epoch))
    }

    fn send_maps(&self, map: &OsdMap, its_epoch: u32) -> bool {
        let mut shared = self.shared_epoch.lock();
        if *shared < map.epoch()
            && let Some(maps) = maps_after(map, its_epoch.max(*shared), self.client.features)
            && self.connection.reply(maps).is_ok()
        {
            *shared = map.epoch();
        }
        *shared >= map.epoch()
    }

    #[inline]
    pub(super) fn reply(&self, request: &OsdOp, reply: Message) {
        send_reply(&self.connection, request, reply, &self.osd.0.refusals);
    }

    /// Counts and logs a refusal, and gives the client what it needs to go on. `serial` is that of the view
    /// by which the request was refused.
    #[cold]
    pub(super) fn refuse(&self, refusal: Refusal, request: &OsdOp, serial: u64) {
        let (Shared { view, refusals, .. }, connection) = (&*self.osd.0, &self.connection);
        let view = view.get();
        refusals.record(refusal, connection);
        let has_our_map = self.share_map(&view.map, request.epoch());
        match refusal.response() {
            Response::Fail(errno) => {
                let mut reply = OsdOpReply::failing(request, errno);
                reply.epoch = reply.epoch.max(view.map.epoch());
                self.reply(request, reply.encode());
            }
            Response::Nothing => {}
            Response::Disconnect => connection.mark_down(),
            // A client that loses its connection asks the monitors for the newest map.
            _ if !has_our_map => refusals.disconnect(Refusal::MapUnknown, connection),
            Response::AwaitMap => {}
            Response::AwaitPgs if view.serial == serial => {
                view.pgs.waiters.add(connection, refusals)
            }
            // The PGs have changed since the refusal, so waiting for their next change could take for ever.
            Response::AwaitPgs => refusals.disconnect(Refusal::PgsChanged, connection),
        }
    }

    /// Checks that nothing has changed which would have refused an admitted request.
    #[inline]
    pub(super) fn check_again(&self, request: &OsdOp, admitted: &Admission) -> Result<(), Refusal> {
        let osd = &self.osd;
        if osd.0.health.has_panicked() {
            return Err(Refusal::Stopped);
        }
        let newer = (!osd.0.view.is_still(admitted.serial)).then(|| osd.0.view.get());
        if osd.died_after(newer.as_ref().map_or(admitted.epoch, |it| it.map.epoch())).is_some() {
            return Err(Refusal::SeenDown);
        }
        // `find_pg` goes by the request's own epoch, which a client that keeps no map does not have.
        if let Some(view) = &newer
            && find_pg(osd.id(), view, &self.client, request)?.1.resend_epoch > admitted.epoch
        {
            return Err(Refusal::OldMap);
        }
        if self.is_behind_held_write(request) {
            return Err(Refusal::Held);
        }
        // A client's connection is closed before its hold ends, and before its PG is served again. So the
        // connection is looked at last, and a request can miss neither.
        if self.connection.is_closed() { Err(Refusal::Disconnected) } else { Ok(()) }
    }

    /// Returns whether the request is a write that would overtake its client's write which waits for room.
    #[inline]
    fn is_behind_held_write(&self, request: &OsdOp) -> bool {
        let Shared { overflow, refusals, .. } = &*self.osd.0;
        overflow.is_holding()
            && self.waits_for_room(request)
            && overflow.stops(self.hold(request), request.empties_object(), refusals)
    }

    /// Returns whether the request is a write whose client expects it to wait if it does not fit.
    pub(super) fn waits_for_room(&self, request: &OsdOp) -> bool {
        request.is_write() && (self.client.is_mds() || !request.fails_when_full())
    }

    pub(super) fn hold(&self, request: &OsdOp) -> Hold<'_> {
        let object = fingerprint((request.pool(), request.namespace(), request.object()));
        Hold { connection: &self.connection, object }
    }
}

impl Gate for Session {
    fn is_open(&self, request: &OsdOp, admission: &Admission) -> bool {
        self.check_again(request, admission).is_ok()
    }
}

/// A string that cannot be interpreted allows nothing, because a part that we skipped might have
/// been a restriction.
fn parse_capabilities(principal: &Principal) -> Capabilities {
    principal.capabilities().parse().unwrap_or_else(|error| {
        log_limited!(WARN, "{} may do nothing: {error}", principal.name());
        Capabilities::default()
    })
}
