//! The messages to and from monitors. Each request is a function that returns the encoded message.

use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::auth::Credentials;
use osd_net_msgr::proto::FEATURES;
use osd_net_msgr::wire::codec::{AddrVec, Decoder, Encoder};

use super::maps::{MonMap, OsdAddrs, OsdMap};
use super::uuid::Uuid;
use crate::{DecodeError, EntityAddr, Message, Priority};

const CEPH_MSG_MON_MAP: u16 = 4;
const CEPH_MSG_MON_SUBSCRIBE: u16 = 15;
const CEPH_MSG_AUTH: u16 = 17;
const CEPH_MSG_AUTH_REPLY: u16 = 18;
const CEPH_MSG_OSD_MAP: u16 = 41;
const MSG_MON_COMMAND: u16 = 50;
const MSG_MON_COMMAND_ACK: u16 = 51;
const MSG_OSD_BOOT: u16 = 71;
const MSG_OSD_FAILURE: u16 = 72;
const MSG_OSD_MARK_ME_DOWN: u16 = 74;
const MSG_OSD_BEACON: u16 = 79;

const CEPH_AUTH_CEPHX: u32 = 2;
const PAXOS_HEADER_LEN: usize = 18;

// The flags of an `MOSDFailure`.
const FLAG_ALIVE: u8 = 0;
const FLAG_FAILED: u8 = 1;
const FLAG_IMMEDIATE: u8 = 2;

fn message(kind: u16, (version, compat_version): (u16, u16), front: &mut Encoder) -> Message {
    let mut message = Message::new(kind).with_priority(Priority::HIGH).with_front(front.finish());
    (message.version, message.compat_version) = (version, compat_version);
    message
}

/// Begins a `PaxosServiceMessage`: the epoch that we have, and two fields that Ceph no longer uses.
fn paxos_header(epoch: u32) -> Encoder {
    let mut out = Encoder::default();
    out.put(u64::from(epoch)).put(u16::MAX).put(0u64);
    out
}

fn addr_vec(addr: EntityAddr) -> AddrVec {
    AddrVec(vec![addr])
}

/// Encodes an `MMonSubscribe`, which asks for each of these maps in full, and for every later
/// change to it.
pub(crate) fn subscribe(maps: &[&str]) -> Message {
    let mut out = Encoder::default();
    out.put(maps.len() as u32);
    for name in maps {
        // A start of 0 means the current map, and flags of 0 keep the subscription going.
        out.blob(name.as_bytes()).put(0u64).put(0u8);
    }
    let hostname = b"";
    message(CEPH_MSG_MON_SUBSCRIBE, (3, 1), out.blob(hostname))
}

/// Encodes an `MAuth` that asks for the rotating service keys, with which an OSD verifies tickets.
pub(crate) fn rotating_keys_request() -> Message {
    let mut out = paxos_header(0);
    out.put(CEPH_AUTH_CEPHX).put(Credentials::service_keys_request()).put(0u32);
    message(CEPH_MSG_AUTH, (1, 1), &mut out)
}

/// Encodes an `MMonCommand`.
pub(crate) fn command(fsid: Uuid, json: &str) -> Message {
    message(MSG_MON_COMMAND, (1, 1), paxos_header(0).put(fsid).put(1u32).blob(json.as_bytes()))
}

/// Encodes an `MOSDBoot`. The monitor takes the public address from the session.
pub(crate) fn osd_boot(map: &OsdMap, id: u32, uuid: Uuid, addrs: &OsdAddrs) -> Message {
    let epoch = map.epoch();
    let mut out = paxos_header(epoch);
    // This is the `OSDSuperblock` of an empty store that has only this map.
    out.versioned(9, 5, |out| {
        out.put(map.fsid()).put(id).put(epoch).put(epoch).put(epoch).put(0u64);
        // The three feature sets of its `CompatSet` are empty.
        for _ in 0..3 {
            out.put(1u64).put(0u32);
        }
        out.put(0u64).put(uuid).put([0; 20]);
    });
    let boot_epoch = 0u32;
    out.put(addr_vec(addrs.heartbeat_back)).put(addr_vec(addrs.cluster));
    out.put(boot_epoch).put(addr_vec(addrs.heartbeat_front));
    let metadata = [("osd_objectstore", "osd-net"), ("osd_net_version", env!("CARGO_PKG_VERSION"))];
    out.put(metadata.map(|(key, value)| (Bytes::from(key), Bytes::from(value))).to_vec());
    message(MSG_OSD_BOOT, (7, 7), out.put(FEATURES))
}

/// Encodes an `MOSDBeacon`. It lists no PGs, and gives the current epoch as
/// `min_last_epoch_clean`, so that this OSD never keeps the monitors from trimming old maps.
pub(crate) fn osd_beacon(epoch: u32, interval: Duration) -> Message {
    let mut out = paxos_header(epoch);
    out.put(0u32).put(epoch).put(0u64).put(interval.as_secs() as u32);
    message(MSG_OSD_BEACON, (3, 1), &mut out)
}

/// Encodes an `MOSDMarkMeDown`. It asks for no ack, since the next map shows the result.
pub(crate) fn osd_mark_me_down(map: &OsdMap, id: u32, public: EntityAddr) -> Message {
    let mut out = paxos_header(map.epoch());
    out.put(map.fsid()).put(id).put(addr_vec(public)).put(map.epoch()).put(false);
    message(MSG_OSD_MARK_ME_DOWN, (3, 3), &mut out)
}

/// What an `MOSDFailure` says about its target.
pub(crate) enum FailureReport {
    /// The target has not answered heartbeats for this long.
    FailedFor(Duration),
    /// The target refuses connections, so the monitor need not wait for the grace.
    Immediate,
    /// The target answers again, which cancels an earlier report.
    StillAlive,
}

/// Encodes an `MOSDFailure` about the OSD `target`, which has the address `public`.
pub(crate) fn osd_failure(
    map: &OsdMap,
    target: u32,
    public: EntityAddr,
    report: FailureReport,
) -> Message {
    let (flags, failed_for) = match report {
        FailureReport::StillAlive => (FLAG_ALIVE, 0),
        FailureReport::FailedFor(silence) => (FLAG_FAILED, silence.as_secs() as u32),
        FailureReport::Immediate => (FLAG_FAILED | FLAG_IMMEDIATE, 0),
    };
    let mut out = paxos_header(map.epoch());
    out.put(map.fsid()).put(target).put(addr_vec(public)).put(map.epoch());
    message(MSG_OSD_FAILURE, (4, 4), out.put(flags).put(failed_for))
}

/// A message from a monitor.
pub(crate) enum MonMessage {
    /// An `MMonMap`.
    MonMap(MonMap),
    /// An `MOSDMap` that has only full maps. This is the newest of them.
    FullOsdMap(OsdMap),
    /// An `MOSDMap` with incremental maps, which are not decoded. This is their newest epoch.
    IncrementalOsdMap(u32),
    /// An `MAuthReply`, with the encrypted rotating keys or the monitor's error code.
    AuthReply(Result<Bytes, i32>),
    /// An `MMonCommandAck`.
    CommandAck { tid: u64, result: i32, status: Bytes, output: Bytes },
    /// A message that needs no handling.
    Other,
}

impl MonMessage {
    pub(crate) fn decode(message: Message) -> Result<Self, DecodeError> {
        let mut front = Decoder::new(&message.front);
        Ok(match message.kind {
            CEPH_MSG_MON_MAP => Self::MonMap(Decoder::new(&front.get()?).get()?),
            CEPH_MSG_OSD_MAP => {
                type MapsByEpoch = Vec<(u32, Bytes)>;
                let (_fsid, (incremental, full)): (Uuid, (MapsByEpoch, MapsByEpoch)) =
                    front.get()?;
                match (incremental.last(), full.last()) {
                    (None, Some((_, map))) => Self::FullOsdMap(OsdMap::decode(map)?),
                    (Some((epoch, _)), _) => Self::IncrementalOsdMap(*epoch),
                    (None, None) => Self::Other,
                }
            }
            CEPH_MSG_AUTH_REPLY => {
                let ((_method, result), (_global_id, payload)): ((u32, i32), (u64, _)) =
                    front.get()?;
                Self::AuthReply(if result == 0 { Ok(payload) } else { Err(result) })
            }
            MSG_MON_COMMAND_ACK => {
                let (_, (result, status)): ([u8; PAXOS_HEADER_LEN], _) = front.get()?;
                let output = message.data.into_bytes();
                Self::CommandAck { tid: message.tid, result, status, output }
            }
            _ => Self::Other,
        })
    }
}
