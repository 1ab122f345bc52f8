//! osd-net's extension: the frames that move a link from TCP to a fabric.

use bytes::Bytes;

use super::codec::{Decode, DecodeError, Decoder, Encode, Encoder};

const VERSION: u8 = 1;

/// The longest reason that is kept from a peer.
const REASON_LIMIT: usize = 400;

/// One step of one attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upgrade {
    /// Chosen by the dialer, so that a late answer can't be taken for a later attempt's.
    pub attempt: u32,
    /// What the sender does.
    pub verb: Verb,
}

/// The steps of an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verb {
    /// The dialer describes its endpoint.
    Offer(Bytes),
    /// The acceptor describes its own, which is connected.
    Answer(Bytes),
    /// The sender's last frame on TCP: its stream goes on over the fabric.
    Switch,
    /// The sender gives the attempt up, for this reason.
    Decline(String),
    /// A step of a later version.
    Unknown,
}

impl Encode for Upgrade {
    fn encode(&self, out: &mut Encoder) {
        let (code, body): (u8, &[u8]) = match &self.verb {
            Verb::Unknown => (0, &[]),
            Verb::Offer(endpoint) => (1, endpoint),
            Verb::Answer(endpoint) => (2, endpoint),
            Verb::Switch => (3, &[]),
            Verb::Decline(reason) => (4, reason.as_bytes()),
        };
        out.put(VERSION).put(self.attempt).put(code).blob(body);
    }
}

impl Decode for Upgrade {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (version, attempt): (u8, u32) = input.get()?;
        let (code, body) = (input.get::<u8>()?, input.blob()?);
        let verb = match (version, code) {
            (VERSION, 1) => Verb::Offer(Bytes::copy_from_slice(body)),
            (VERSION, 2) => Verb::Answer(Bytes::copy_from_slice(body)),
            (VERSION, 3) => Verb::Switch,
            (_, 4) => Verb::Decline(printable(&body[..body.len().min(REASON_LIMIT)])),
            _ => Verb::Unknown,
        };
        Ok(Self { attempt, verb })
    }
}

/// The reason ends up in logs and terminals.
fn printable(text: &[u8]) -> String {
    text.iter()
        .map(|byte| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '?' })
        .collect()
}
