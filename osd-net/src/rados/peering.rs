//! The two messages with which peering begins. A PG's new primary asks each earlier member about its
//! copy with `MOSDPGQuery2`. An `MOSDPGNotify2` is the answer, and is also sent unasked.

use std::time::SystemTime;

use osd_net_msgr::wire::codec::{Decoder, Encoder};

use super::header::message;
use super::maps::PgMapping;
use super::mgr::PgStat;
use super::osd_op::ObjectId;
use super::pg_id::PgId;
use crate::{DecodeError, Message};

pub(crate) const MSG_OSD_PG_NOTIFY2: u16 = 130;
pub(crate) const MSG_OSD_PG_QUERY2: u16 = 131;

/// The type of a query for a `pg_info_t`. The others ask for a log, and go to no OSD without a copy.
const QUERY_INFO: i32 = 0;

const NO_SHARD: i8 = -1;

pub(crate) enum PeeringMessage {
    Notify(PgNotify),
    Query(PgQuery),
}

pub(crate) struct PgNotify {
    pub(crate) pg: PgId,
    /// The epoch of the sender's map.
    pub(crate) epoch: u32,
    /// Whether the sender's copy has never been written to.
    pub(crate) is_empty: bool,
}

pub(crate) struct PgQuery {
    pub(crate) pg: PgId,
    /// The epoch of the sender's map.
    pub(crate) epoch: u32,
    /// In an erasure-coded pool, these are the shards of the receiver and of the sender.
    shards: (i8, i8),
}

impl PeeringMessage {
    /// Returns the epoch of the sender's map.
    pub(crate) fn epoch(&self) -> u32 {
        let (Self::Notify(PgNotify { epoch, .. }) | Self::Query(PgQuery { epoch, .. })) = self;
        *epoch
    }

    /// Returns `None` for any other message.
    pub(crate) fn decode(message: &Message) -> Result<Option<Self>, DecodeError> {
        if !matches!(message.kind, MSG_OSD_PG_NOTIFY2 | MSG_OSD_PG_QUERY2) {
            return Ok(None);
        }
        let mut front = Decoder::new(&message.front);
        let pg = front.versioned("a placement group", 1)?.1.get()?;
        let (_, mut body) = front.versioned("a peering message", u8::MAX)?;
        if message.kind == MSG_OSD_PG_QUERY2 {
            let (kind, _since): (i32, [u8; 12]) = body.get()?;
            body.versioned("a PG's history", u8::MAX)?;
            let (epoch, shards) = body.get()?;
            return Ok((kind == QUERY_INFO).then_some(Self::Query(PgQuery { pg, epoch, shards })));
        }
        let (_query_epoch, epoch): (u32, _) = body.get()?;
        let (_pg, last_update): (PgId, [u8; 12]) =
            body.versioned("a PG's info", u8::MAX)?.1.get()?;
        Ok(Some(Self::Notify(PgNotify { pg, epoch, is_empty: last_update == [0; 12] })))
    }
}

impl PgQuery {
    /// Encodes the query of a replicated PG's primary, whose map has this epoch. No other OSD may send
    /// one, because a stock primary aborts on it.
    pub(crate) fn encode(pg: PgId, epoch: u32) -> Message {
        let mut out = Encoder::default();
        out.versioned(1, 1, |out| _ = out.put(pg).put(NO_SHARD));
        out.versioned(3, 3, |out| {
            blank_history(out.put(QUERY_INFO).put([0; 12])).put(epoch).put(NO_SHARD).put(NO_SHARD);
        });
        message(MSG_OSD_PG_QUERY2, (1, 1), &mut out)
    }

    /// Encodes the answer of an OSD that has no copy of the PG, and whose map has this epoch.
    pub(crate) fn answer_no_copy(&self, epoch: u32) -> Message {
        let (ours, theirs) = self.shards;
        let mut out = Encoder::default();
        out.versioned(1, 1, |out| _ = out.put(self.pg).put(theirs));
        out.versioned(3, 2, |out| {
            out.put(self.epoch).put(epoch).versioned(32, 26, |out| blank_info(out, self.pg, ours));
            // There are no past intervals.
            out.put(theirs).put(ours).versioned(1, 1, |out| _ = out.put(0u8));
        });
        message(MSG_OSD_PG_NOTIFY2, (1, 1), &mut out)
    }
}

/// Encodes a `pg_history_t` that tells its receiver nothing.
fn blank_history(out: &mut Encoder) -> &mut Encoder {
    out.versioned(10, 4, |out| _ = out.put([0; 100]))
}

/// Encodes the `pg_info_t` of a PG that does not exist here. All its versions and epochs are zero.
///
/// Its `last_backfill` calls the copy incomplete. A primary that lacks replicas would otherwise take this OSD
/// into the acting set, whatever CRUSH says, and then wait for it to peer.
fn blank_info(out: &mut Encoder, pg: PgId, shard: i8) {
    let mapping =
        &PgMapping { up: Vec::new(), up_primary: None, acting: Vec::new(), acting_primary: None };
    let never = SystemTime::UNIX_EPOCH;
    out.put(pg).put([0; 36]).put(ObjectId::MAX);
    out.put(PgStat {
        state: 0,
        mapping,
        reported: (0, 0),
        since: (0, never),
        now: never,
        scrubbed: never,
        usage: None,
        purged_snaps: None,
        complete_copies: &[],
    });
    // The hit sets of a cache tier come last.
    blank_history(out).put([0; 16]);
    out.versioned(1, 1, |out| {
        _ = out.put([0; 20]).versioned(2, 1, |out| _ = out.put([0; 29])).put(0u32)
    });
    out.put(shard).put(ObjectId::MIN).put(true).put(0u32);
}
