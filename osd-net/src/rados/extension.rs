//! The messages that osd-net daemons exchange in addition to Ceph's. Each one travels as the front
//! of an `MPing`, which a Ceph daemon ignores. docs/wire-extension.md gives the format.

use bytes::Bytes;
use osd_net_msgr::auth::datagram::Nonce;
use osd_net_msgr::wire::codec::{AnyAddr, Decoder, Encoder};

use super::maps::OsdAddrs;
use crate::{Message, Priority};

const MAGIC: [u8; 7] = *b"osd-net";

const TAG_ADDR_REQUEST: u8 = 1;
const TAG_ADDR_REPLY: u8 = 2;
const TAG_UD_OFFER: u8 = 3;
const TAG_UD_ANSWER: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ExtensionMessage {
    /// Asks a standalone OSD, at its public address, for all four of its addresses.
    AddrRequest,
    /// Answers an `AddrRequest`. The message echoes the request's data, which `doctor` uses to test
    /// large frames.
    AddrReply { osd: u32, addrs: OsdAddrs },
    /// The connecting side of a heartbeat session offers to ping by RDMA datagrams (UD).
    UdOffer(UdParams),
    /// The accepting side answers the offer that had `offer_nonce`. An empty endpoint declines it.
    UdAnswer { offer_nonce: Nonce, params: UdParams },
}

/// What one side must tell the other to set up heartbeats by datagram.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UdParams {
    /// This side's input to the derivation of the datagram keys.
    pub(crate) nonce: Nonce,
    /// The address of this side's UD queue pair, as the RDMA crate encodes it.
    pub(crate) endpoint: Bytes,
}

impl ExtensionMessage {
    /// The message type, `CEPH_MSG_PING`.
    pub(crate) const KIND: u16 = 2;

    pub(crate) fn encode(&self) -> Message {
        let mut out = Encoder::default();
        out.put(MAGIC);
        match self {
            Self::AddrRequest => out.put(TAG_ADDR_REQUEST),
            Self::AddrReply { osd, addrs } => {
                out.put(TAG_ADDR_REPLY).put(osd);
                addrs.to_array().into_iter().fold(&mut out, Encoder::put)
            }
            Self::UdOffer(UdParams { nonce, endpoint }) => {
                out.put(TAG_UD_OFFER).put(nonce).put(endpoint)
            }
            Self::UdAnswer { offer_nonce, params: UdParams { nonce, endpoint } } => {
                out.put(TAG_UD_ANSWER).put(offer_nonce).put(nonce).put(endpoint)
            }
        };
        Message::new(Self::KIND).with_priority(Priority::HIGH).with_front(out.finish())
    }

    /// Returns `None` for any other message, and for an extension that a later release has added.
    pub(crate) fn decode(message: &Message) -> Option<Self> {
        let mut input = Decoder::new(&message.front);
        if message.kind != Self::KIND || input.get() != Ok(MAGIC) {
            return None;
        }
        Some(match input.get::<u8>().ok()? {
            TAG_ADDR_REQUEST => Self::AddrRequest,
            TAG_ADDR_REPLY => {
                let osd = input.get().ok()?;
                let mut addr = || input.get::<AnyAddr>().ok()?.to_msgr2();
                let addrs = OsdAddrs::from_array([addr()?, addr()?, addr()?, addr()?]);
                Self::AddrReply { osd, addrs }
            }
            TAG_UD_OFFER => {
                let (nonce, endpoint) = input.get().ok()?;
                Self::UdOffer(UdParams { nonce, endpoint })
            }
            TAG_UD_ANSWER => {
                let (offer_nonce, (nonce, endpoint)) = input.get().ok()?;
                Self::UdAnswer { offer_nonce, params: UdParams { nonce, endpoint } }
            }
            _ => return None,
        })
    }
}
