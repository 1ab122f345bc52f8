//! The messages to and from monitors.

use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::auth::Credentials;
use osd_net_msgr::engine::FEATURES;
use osd_net_msgr::wire::codec::{AddrList, Decoder, Encoder};

use super::maps::MonMap;
use super::{OsdAddrs, OsdMap, Uuid};
use crate::{DecodeError, EntityAddr, Message, Priority};

const MON_MAP: u16 = 4;
const SUBSCRIBE: u16 = 15;
const AUTH: u16 = 17;
const AUTH_REPLY: u16 = 18;
const OSD_MAP: u16 = 41;
const COMMAND: u16 = 50;
const COMMAND_REPLY: u16 = 51;
const BOOT: u16 = 71;
const FAILURE: u16 = 72;
const MARK_ME_DOWN: u16 = 74;
const BEACON: u16 = 79;

const CEPHX: u32 = 2;
const PAXOS_HEADER_LEN: usize = 18;

fn message(kind: u16, (version, compat_version): (u16, u16), front: &mut Encoder) -> Message {
    let mut message = Message::new(kind).with_priority(Priority::HIGH).with_front(front.finish());
    (message.version, message.compat_version) = (version, compat_version);
    message
}

/// The start of most requests: the epoch that we have, and two fields that are long unused.
fn paxos_header(epoch: u32) -> Encoder {
    let mut out = Encoder::default();
    out.put(u64::from(epoch)).put(u16::MAX).put(0u64);
    out
}

/// Asks for each of these maps as it is now, whole, and for word of every change.
pub fn subscribe(maps: &[&str]) -> Message {
    let mut out = Encoder::default();
    out.put(maps.len() as u32);
    maps.iter().for_each(|name| _ = out.blob(name.as_bytes()).put(0u64).put(0u8));
    message(SUBSCRIBE, (3, 1), out.blob(b""))
}

pub fn service_keys_request() -> Message {
    message(
        AUTH,
        (1, 1),
        paxos_header(0).put(CEPHX).put(Credentials::service_keys_request()).put(0u32),
    )
}

pub fn command(fsid: Uuid, json: &str) -> Message {
    message(COMMAND, (1, 1), paxos_header(0).put(fsid).put(1u32).blob(json.as_bytes()))
}

fn list(addr: EntityAddr) -> AddrList {
    AddrList(vec![addr])
}

pub fn boot(map: &OsdMap, id: u32, uuid: Uuid, addrs: &OsdAddrs) -> Message {
    let (mut out, epoch) = (paxos_header(map.epoch()), map.epoch());
    // The superblock of a store that is empty, has only this map, and has no features of its own.
    out.versioned(9, 5, |out| {
        out.put(map.fsid()).put(id).put(epoch).put(epoch).put(epoch).put(0u64);
        (0..3).for_each(|_| _ = out.put(1u64).put(0u32));
        out.put(0u64).put(uuid).put([0; 20]);
    });
    out.put(list(addrs.heartbeat_back))
        .put(list(addrs.cluster))
        .put(0u32)
        .put(list(addrs.heartbeat_front));
    let metadata = [("osd_objectstore", "osd-net"), ("osd_net_version", env!("CARGO_PKG_VERSION"))];
    out.put(metadata.map(|(key, value)| (Bytes::from(key), Bytes::from(value))).to_vec());
    message(BOOT, (7, 7), out.put(FEATURES))
}

pub fn beacon(epoch: u32, interval_seconds: u32) -> Message {
    // No placement groups, and nothing that keeps old maps from being trimmed.
    message(
        BEACON,
        (3, 1),
        paxos_header(epoch).put(0u32).put(epoch).put(0u64).put(interval_seconds),
    )
}

pub fn mark_me_down(map: &OsdMap, id: u32, public: EntityAddr) -> Message {
    let mut out = paxos_header(map.epoch());
    message(
        MARK_ME_DOWN,
        (3, 3),
        out.put(map.fsid()).put(id).put(list(public)).put(map.epoch()).put(false),
    )
}

/// What one OSD can say of another.
pub enum Testimony {
    /// It has not answered for this long.
    Silent(Duration),
    Refuses,
    /// An earlier report is taken back.
    Alive,
}

pub fn failure(map: &OsdMap, osd: u32, public: EntityAddr, testimony: Testimony) -> Message {
    let (flags, seconds) = match testimony {
        Testimony::Alive => (0u8, 0),
        Testimony::Silent(silence) => (1, silence.as_secs() as u32),
        Testimony::Refuses => (3, 0),
    };
    let mut out = paxos_header(map.epoch());
    out.put(map.fsid()).put(osd).put(list(public)).put(map.epoch()).put(flags).put(seconds);
    message(FAILURE, (4, 4), &mut out)
}

/// What a monitor has said.
pub enum News {
    Monitors(MonMap),
    Osds(OsdMap),
    /// There is a map of this epoch, of which we were sent only the changes.
    OsdsChanged(u32),
    ServiceKeys(Result<Bytes, i32>),
    Answer {
        tid: u64,
        result: i32,
        text: Bytes,
        data: Bytes,
    },
    Other,
}

impl News {
    pub fn decode(message: Message) -> Result<Self, DecodeError> {
        let mut front = Decoder::new(&message.front);
        Ok(match message.kind {
            MON_MAP => Self::Monitors(Decoder::new(&front.get()?).get()?),
            OSD_MAP => {
                type Maps = Vec<(u32, Bytes)>;
                let (_fsid, (changes, wholes)): (Uuid, (Maps, Maps)) = front.get()?;
                match (changes.last(), wholes.last()) {
                    (None, Some((_, whole))) => Self::Osds(OsdMap::decode(whole)?),
                    (Some((epoch, _)), _) => Self::OsdsChanged(*epoch),
                    (None, None) => Self::Other,
                }
            }
            AUTH_REPLY => {
                let ((_method, result), (_global_id, payload)): ((u32, i32), (u64, _)) =
                    front.get()?;
                Self::ServiceKeys(if result == 0 { Ok(payload) } else { Err(result) })
            }
            COMMAND_REPLY => {
                let (_, (result, text)): ([u8; PAXOS_HEADER_LEN], _) = front.get()?;
                Self::Answer { tid: message.tid, result, text, data: message.data.into_bytes() }
            }
            _ => Self::Other,
        })
    }
}
