//! The messages with which an OSD tells the monitors about itself, its PGs and its peers.

use std::time::Duration;

use osd_net_msgr::clock;
use osd_net_msgr::wire::codec::{AddrVec, UTime};

use super::header::{message, paxos_header};
use super::maps::OsdMap;
use super::mon::{self, Extent};
use super::pg::{ClusterLog, ClusterLogLine, PgMessage};
use super::pg_id::PgId;
use crate::rados::Uuid;
use crate::{EntityName, Message};

pub(crate) const MSG_OSD_BOOT: u16 = 71;
pub(crate) const MSG_OSD_FAILURE: u16 = 72;
pub(crate) const MSG_OSD_ALIVE: u16 = 73;
pub(crate) const MSG_OSD_MARK_ME_DOWN: u16 = 74;
pub(crate) const MSG_OSD_FULL: u16 = 75;
pub(crate) const MSG_OSD_PGTEMP: u16 = 78;
const MSG_OSD_BEACON: u16 = 79;
const MSG_OSD_PG_CREATED: u16 = 116;
const MSG_OSD_MARK_ME_DEAD: u16 = 123;

const CLOG_WARN: u16 = 3;

// These are the bits of an OSD's state that say how full it is.
pub(crate) const FULL: u32 = 1 << 4;
pub(crate) const NEAR_FULL: u32 = 1 << 5;
pub(crate) const BACKFILL_FULL: u32 = 1 << 6;

// The flags of an `MOSDFailure`.
const FLAG_ALIVE: u8 = 0;
pub(crate) const FLAG_FAILED: u8 = 1;
pub(crate) const FLAG_IMMEDIATE: u8 = 2;

/// What the monitors know an OSD's process by.
#[derive(Clone)]
pub(crate) struct OsdIdentity {
    pub(crate) id: u32,
    pub(crate) uuid: Uuid,
    /// All addresses of its messengers, in the order of the fields of `OsdAddrs`.
    pub(crate) addr_vecs: [AddrVec; 4],
    pub(crate) features: u64,
    pub(crate) store: StoreKind,
    /// Whether the embedder peers, and so decides which PGs it serves.
    pub(crate) has_own_peering: bool,
}

/// What became of the objects that an OSD's earlier processes wrote.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreKind {
    Kept,
    /// They are gone.
    New,
    /// The store discards all that it is sent, so there are none to lose.
    Null,
}

/// An OSD's past, as an `MOSDBoot` tells it.
#[derive(Clone, Copy, Default)]
pub(crate) struct BootHistory {
    /// The epoch in which this process was first marked up. If the monitors find it in a later
    /// boot, they know that they were wrong to mark the OSD down, and lengthen its grace.
    pub(crate) boot_epoch: u32,
    /// The last epoch in which this process was up.
    pub(crate) last_up_epoch: u32,
}

impl OsdIdentity {
    /// Returns whether the map shows this very process up, and not another with the same id.
    pub(crate) fn is_up_in(&self, map: &OsdMap) -> bool {
        map.osd(self.id).is_some_and(|info| info.up && *info.public_addr_vec() == self.addr_vecs[0])
    }

    /// Encodes an `MOSDBoot`. The monitor takes the public addresses from the session.
    pub(crate) fn boot(
        &self,
        map: &OsdMap,
        history: BootHistory,
        metadata: &Vec<(&str, String)>,
    ) -> Message {
        let mut out = paxos_header(map.epoch());
        // This is an `OSDSuperblock`. Its oldest and newest map are 0 in a new store, and the
        // monitors then record in `lost_at` that the old one is gone.
        let is_new = self.store == StoreKind::New && history.boot_epoch == 0;
        let stored = if is_new { 0 } else { map.epoch() };
        out.versioned(9, 5, |out| {
            out.put(map.fsid()).put(self.id).put(stored).put(stored).put(stored).put(0u64);
            // The three feature sets of its `CompatSet` are empty.
            for _ in 0..3 {
                out.put(1u64).put(0u32);
            }
            out.put(history.last_up_epoch).put(history.boot_epoch).put(self.uuid).put([0; 20]);
        });
        let [_, cluster, front, back] = &self.addr_vecs;
        out.put(back).put(cluster).put(history.boot_epoch).put(front);
        message(MSG_OSD_BOOT, (7, 7), out.put(metadata).put(self.features))
    }

    /// Encodes an `MOSDMarkMeDown` that also says that the OSD is dead, so that no peer waits for its
    /// read leases to end. It asks for no ack, since the next map shows the result.
    pub(crate) fn mark_me_down(&self, map: &OsdMap) -> Message {
        let mut out = paxos_header(map.epoch());
        out.put(map.fsid()).put(self.id).put(&self.addr_vecs[0]).put(map.epoch());
        message(MSG_OSD_MARK_ME_DOWN, (4, 3), out.put(false).put(true))
    }

    /// Encodes an `MLog` with a warning for the cluster's log. The monitors drop one whose time and
    /// `sequence` they have seen.
    pub(crate) fn warning(&self, map: &OsdMap, sequence: u64, text: &str) -> Message {
        let rank = EntityName::osd(self.id);
        let line = ClusterLogLine {
            name: (rank.kind().code().into(), self.id.to_string().into()),
            rank,
            addrs: self.addr_vecs[0].clone(),
            stamp: UTime(clock::system_time()),
            sequence,
            level: CLOG_WARN,
            text: text.to_owned().into(),
            ..ClusterLogLine::default()
        };
        PgMessage::from(ClusterLog { fsid: map.fsid(), lines: vec![line], ..ClusterLog::default() })
            .encode(self.features)
    }

    /// Encodes an `MOSDMarkMeDead`, which says that the OSD knows that it is down, and serves nothing.
    pub(crate) fn mark_me_dead(&self, map: &OsdMap) -> Message {
        let mut out = paxos_header(map.epoch());
        message(MSG_OSD_MARK_ME_DEAD, (1, 1), out.put(map.fsid()).put(self.id).put(map.epoch()))
    }
}

/// Encodes an `MOSDBeacon`, which says that these PGs were clean at `clean_epoch`. The monitors trim no
/// map from the last epoch at which any PG was clean.
pub(crate) fn beacon(
    epoch: u32,
    clean: Vec<PgId>,
    clean_epoch: u32,
    interval: Duration,
) -> Message {
    let mut out = paxos_header(epoch);
    out.put(clean).put(clean_epoch).put(0u64).put(interval.as_secs() as u32);
    message(MSG_OSD_BEACON, (3, 1), &mut out)
}

/// What an OSD that peers asks of the monitors. Send it again in each new session, until the map
/// shows its effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MonRequest {
    /// `MOSDAlive` raises the OSD's `up_thru` to this epoch. A PG's later primary learns from that
    /// record that this OSD may have taken writes.
    Alive(u32),
    /// `MOSDPGTemp` makes these OSDs a PG's acting set. An empty list ends that.
    PgTemp(PgId, Vec<Option<u32>>),
    /// `MOSDPGCreated` says that a new PG exists.
    PgCreated(PgId),
    /// `MMonSubscribe` asks for a series such as `osd_pg_creates`, from this epoch on.
    Subscribe(String, u32),
}

impl MonRequest {
    /// Encodes the request of an OSD whose map has this epoch.
    pub fn encode(&self, epoch: u32) -> Message {
        let mut out = paxos_header(epoch);
        match self {
            Self::Alive(up_thru) => message(MSG_OSD_ALIVE, (1, 1), out.put(up_thru)),
            Self::PgTemp(pg, osds) => {
                let osds = osds.iter().map(|osd| osd.unwrap_or(i32::MAX as u32)).collect();
                pg_temp(epoch, vec![(*pg, osds)], false)
            }
            Self::PgCreated(pg) => message(MSG_OSD_PG_CREATED, (1, 1), out.put(pg)),
            Self::Subscribe(name, start) => mon::subscribe(&[name], *start, Extent::Continuous, ""),
        }
    }
}

/// Encodes an `MOSDPGTemp`, which also raises the OSD's `up_thru` to `epoch`. Unless it is `forced`, the
/// monitors take it only from a PG's primary.
pub(crate) fn pg_temp(epoch: u32, acting_sets: Vec<(PgId, Vec<u32>)>, forced: bool) -> Message {
    message(MSG_OSD_PGTEMP, (2, 1), paxos_header(epoch).put(epoch).put(acting_sets).put(forced))
}

/// Encodes an `MOSDFull`, with the bits of an OSD's state that say how full it is.
pub(crate) fn full(epoch: u32, state: u32) -> Message {
    message(MSG_OSD_FULL, (1, 1), paxos_header(epoch).put(epoch).put(state))
}

/// What an `MOSDFailure` says about its target.
#[derive(Clone, Copy)]
pub(crate) enum FailureReport {
    /// The target has not answered heartbeats for this long.
    FailedFor(Duration),
    /// The target refuses connections, so the monitor need not wait for the grace.
    Immediate,
    /// The target answers again, which cancels an earlier report.
    StillAlive,
}

/// Encodes an `MOSDFailure` about the OSD `target`. The monitors drop it unless `public` are all
/// the addresses that their map has for that OSD.
pub(crate) fn failure(
    map: &OsdMap,
    target: u32,
    public: &AddrVec,
    report: FailureReport,
) -> Message {
    let (flags, failed_for) = match report {
        FailureReport::StillAlive => (FLAG_ALIVE, 0),
        FailureReport::FailedFor(silence) => (FLAG_FAILED, silence.as_secs() as u32),
        FailureReport::Immediate => (FLAG_FAILED | FLAG_IMMEDIATE, 0),
    };
    let mut out = paxos_header(map.epoch());
    out.put(map.fsid()).put(target).put(public).put(map.epoch());
    message(MSG_OSD_FAILURE, (4, 4), out.put(flags).put(failed_for))
}
