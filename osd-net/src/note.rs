//! What osd-net daemons say to each other beyond Ceph's messages. A note travels as the front of
//! an `MPing`, which Ceph reads no further and ignores.

use bytes::Bytes;
use osd_net_msgr::auth::datagram::Nonce;
use osd_net_msgr::wire::codec::{Decoder, Encoder};

use crate::cluster::OsdAddrs;
use crate::{EntityAddr, Message, Priority};

pub const KIND: u16 = 2;

const MAGIC: [u8; 7] = *b"osd-net";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    /// Asks an OSD, at its public address, for its others.
    Inquiry,
    /// The answer, which carries the inquiry's data back.
    Card { osd: u32, addrs: OsdAddrs },
    /// The dialer of a heartbeat session describes its end of a lane for datagrams.
    Offer { nonce: Nonce, endpoint: Bytes },
    /// The acceptor describes its own. Its endpoint is empty if it has none.
    Answer { offer: Nonce, nonce: Nonce, endpoint: Bytes },
}

impl Note {
    pub fn encode(&self) -> Message {
        let mut out = Encoder::default();
        out.put(MAGIC);
        match self {
            Self::Inquiry => out.put(1u8),
            Self::Card { osd, addrs } => {
                addrs.all().into_iter().fold(out.put(2u8).put(osd), Encoder::put)
            }
            Self::Offer { nonce, endpoint } => out.put(3u8).put(nonce).put(endpoint),
            Self::Answer { offer, nonce, endpoint } => {
                out.put(4u8).put(offer).put(nonce).put(endpoint)
            }
        };
        Message::new(KIND).with_priority(Priority::HIGH).with_front(out.finish())
    }

    /// `None` for any other message, and for a note of a later release.
    pub fn decode(message: &Message) -> Option<Self> {
        let mut input = Decoder::new(&message.front);
        if message.kind != KIND || input.get() != Ok(MAGIC) {
            return None;
        }
        Some(match input.get::<u8>().ok()? {
            1 => Self::Inquiry,
            2 => {
                let osd = input.get().ok()?;
                let mut addr = || input.get::<Option<EntityAddr>>().ok()?;
                Self::Card { osd, addrs: OsdAddrs::new([addr()?, addr()?, addr()?, addr()?]) }
            }
            3 => Self::Offer { nonce: input.get().ok()?, endpoint: input.get().ok()? },
            4 => {
                let (offer, (nonce, endpoint)) = input.get().ok()?;
                Self::Answer { offer, nonce, endpoint }
            }
            _ => return None,
        })
    }
}
