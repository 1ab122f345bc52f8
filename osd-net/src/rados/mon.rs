//! The messages between any client and a monitor. Each request is a function that encodes it.

use std::collections::BTreeMap;

use bytes::Bytes;
use osd_net_msgr::auth::Credentials;
use osd_net_msgr::wire::codec::{AddrVec, Decoder, Encoder};

use super::header::{PAXOS_HEADER_LEN, message, paxos_header};
use super::maps::MonMap;
use super::osd_maps::{CEPH_MSG_OSD_MAP, EncodedOsdMaps};
use crate::rados::Uuid;
use crate::{DecodeError, Message};

pub(crate) const CEPH_MSG_MON_MAP: u16 = 4;
pub(crate) const CEPH_MSG_MON_SUBSCRIBE: u16 = 15;
const CEPH_MSG_AUTH: u16 = 17;
const CEPH_MSG_AUTH_REPLY: u16 = 18;
pub(crate) const CEPH_MSG_MON_GET_VERSION: u16 = 19;
pub(crate) const CEPH_MSG_MON_GET_VERSION_REPLY: u16 = 20;
pub(crate) const MSG_MON_COMMAND: u16 = 50;
pub(crate) const MSG_MON_COMMAND_ACK: u16 = 51;
pub(crate) const MSG_CONFIG: u16 = 62;
const MSG_MGR_MAP: u16 = 0x704;

const CEPH_AUTH_CEPHX: u32 = 2;

/// How much of a series of maps is asked for. `as u8` gives Ceph's flags.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    /// Every map, as it comes.
    Continuous,
    /// One message of maps, which is `CEPH_SUBSCRIBE_ONETIME`.
    OneMessage,
}

/// Encodes an `MMonSubscribe`, which asks for each of these maps from the epoch `start` on. The epoch
/// 0 stands for the current map, in full. The monitors choose a host's own options by `hostname`.
pub(crate) fn subscribe(maps: &[&str], start: u32, extent: Extent, hostname: &str) -> Message {
    let maps: Vec<_> = maps.iter().map(|name| (name, (u64::from(start), extent as u8))).collect();
    message(CEPH_MSG_MON_SUBSCRIBE, (3, 1), Encoder::default().put(maps).put(hostname))
}

/// Encodes an `MAuth` that asks for the rotating service keys, with which an OSD verifies tickets.
pub(crate) fn rotating_keys_request() -> Message {
    let mut out = paxos_header(0);
    out.put(CEPH_AUTH_CEPHX).put(Credentials::service_keys_request()).put(0u32);
    message(CEPH_MSG_AUTH, (1, 1), &mut out)
}

/// Encodes an `MMonCommand`.
pub(crate) fn command(fsid: Uuid, json: &str) -> Message {
    message(MSG_MON_COMMAND, (1, 1), paxos_header(0).put(fsid).put(1u32).put(json))
}

/// Encodes an `MMonGetVersion` that asks for the epoch of the newest OSD map. The reply repeats `handle`.
pub(crate) fn newest_epoch_request(handle: u64) -> Message {
    message(CEPH_MSG_MON_GET_VERSION, (1, 1), Encoder::default().put(handle).put("osdmap"))
}

/// A message from a monitor.
pub(crate) enum MonMessage {
    /// An `MMonMap`.
    MonMap(MonMap),
    /// An `MOSDMap`.
    OsdMaps(EncodedOsdMaps),
    /// An `MMgrMap`, with the active manager's addresses. They are empty while there is none.
    MgrMap(AddrVec),
    /// An `MConfig`, with every option that the monitors have for this entity.
    Config(BTreeMap<String, String>),
    /// An `MAuthReply`, with the encrypted rotating keys or the monitor's error code.
    AuthReply(Result<Bytes, i32>),
    /// An `MMonCommandAck`, or an `MMonGetVersionReply` with the encoded version for its output.
    CommandAck { tid: u64, result: i32, status: Bytes, output: Bytes },
    /// Any other message.
    Other(Message),
}

impl MonMessage {
    pub(crate) fn decode(message: Message) -> Result<Self, DecodeError> {
        let mut front = Decoder::new(&message.front);
        Ok(match message.kind {
            CEPH_MSG_MON_MAP => Self::MonMap(Decoder::new(&front.get()?).get()?),
            CEPH_MSG_OSD_MAP => Self::OsdMaps(front.get()?),
            MSG_MGR_MAP => {
                let (_epoch, active): (u32, _) =
                    front.versioned("the manager map", u8::MAX)?.1.get()?;
                Self::MgrMap(active)
            }
            MSG_CONFIG => Self::Config(front.get()?),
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
            CEPH_MSG_MON_GET_VERSION_REPLY => {
                let (tid, output) = (front.get()?, Bytes::copy_from_slice(front.raw(8)?));
                Self::CommandAck { tid, result: 0, status: Bytes::new(), output }
            }
            _ => Self::Other(message),
        })
    }
}
