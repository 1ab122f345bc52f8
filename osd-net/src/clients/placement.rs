//! Decides by the OSD map whether a request may run here, and makes sure that the client of one which
//! may not will send it again. A request that has waited in a queue is put to the same test.

use super::dispatch::send_reply;
use super::session::Session;
use crate::messages::{Errno, OsdMap, OsdOp, OsdOpReply, Pool};
use crate::monitor::View;
use crate::pgs::{Need, OwnPg, PgRole};

/// This is `CEPH_OSD_FLAG_RWORDERED`, with which a read asks to stay behind its client's writes.
const FLAG_ORDERED: u32 = 0x4000;

/// Why a request is not run.
pub(super) enum Refusal {
    Answer(Errno),
    /// The request belongs elsewhere, or its PG is not served for now.
    NotServed,
    /// The client sends the request again when its map calls for that.
    ByMap,
    /// The client must send all its requests again.
    Reconnect,
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Answer(errno)
    }
}

impl Refusal {
    #[cold]
    pub(super) fn carry_out(self, view: &View, session: &Session, op: &OsdOp) {
        let connection = &session.connection;
        let has_our_map = session.share_map(&view.map, op.epoch());
        match self {
            Self::Answer(errno) => send_reply(
                connection,
                op,
                OsdOpReply::failing(op, errno).with_epoch(view.map.epoch()),
            ),
            Self::NotServed if has_our_map => view.pgs.waiters.add(connection),
            Self::ByMap if has_our_map => {}
            // A client that loses its connection asks the monitors for the newest map.
            _ => connection.mark_down(),
        }
    }
}

/// Checks that the cluster admits the client at all, and returns the request's pool.
pub(super) fn find_pool<'a>(
    map: &'a OsdMap,
    session: &Session,
    op: &OsdOp,
) -> Result<&'a Pool, Errno> {
    if session.has_local_ticket {
        return Err(Errno::NOT_PERMITTED);
    }
    if map.is_blocklisted(session.connection.peer_addr()) {
        return Err(Errno::BLOCKLISTED);
    }
    pool_of(map, op)
}

/// A client may learn of a new pool, or of this OSD's boot, before this OSD does. So one with a newer map
/// is told to send the request again.
fn pool_of<'a>(map: &'a OsdMap, op: &OsdOp) -> Result<&'a Pool, Errno> {
    if map.epoch() < op.epoch() {
        return Err(Errno::TRY_AGAIN);
    }
    map.pool(op.pool()).ok_or(Errno::NO_ENTRY)
}

/// Returns the request's pool and PG, if `osd` may run it. `is_admitted_as_write` must have been set.
#[inline]
pub(super) fn find_pg<'a>(
    View { map, pgs, .. }: &'a View,
    osd: u32,
    session: &Session,
    op: &OsdOp,
) -> Result<(&'a Pool, &'a OwnPg), Refusal> {
    let pool = find_pool(map, session, op)?;
    let is_stale = (1..pool.resend_epoch).contains(&op.epoch());
    let pg = pgs.by_id.get(&pool.pg_of(op.hash()));
    let pg =
        pg.filter(|pg| !is_stale && !pg.has_changed_since(op.epoch())).ok_or(Refusal::NotServed)?;
    let is_read = !op.is_admitted_as_write;
    if pg.mapping.acting_primary != Some(osd) {
        // A replica cannot know that its copy is current. On `EAGAIN` the client asks the primary.
        return Err(if is_read && op.allows_replica() {
            Errno::TRY_AGAIN.into()
        } else {
            Refusal::NotServed
        });
    }
    match pg.role {
        PgRole::Sole | PgRole::Peered => {}
        PgRole::Declined(Need::Snapshots) if is_read && op.flags() & FLAG_ORDERED == 0 => {}
        _ => return Err(Refusal::NotServed),
    }
    if pool.has_eio() { Err(Errno::IO.into()) } else { Ok((pool, pg)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::Op;

    #[test]
    fn a_pool_is_missing_only_in_a_map_as_new_as_the_clients() {
        let map = OsdMap::with_pools(7, vec![Pool::replicated(1, "images", 3)]);
        let find = |pool, epoch| {
            let request = OsdOp::new(pool, "object", Op::Stat).placed(0, 0, epoch);
            pool_of(&map, &request).map(|pool| pool.size)
        };
        assert_eq!(find(1, 6), Ok(3));
        assert_eq!(find(1, 7), Ok(3));
        assert_eq!(find(2, 7), Err(Errno::NO_ENTRY));
        assert_eq!(find(2, 8), Err(Errno::TRY_AGAIN));
    }
}
