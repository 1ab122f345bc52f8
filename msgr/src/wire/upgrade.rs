//! The frames of osd-net's extension, which upgrades a link from TCP to RDMA.

use bytes::Bytes;

use super::codec::{Decode, DecodeError, Decoder, Encode, Encoder};

const VERSION: u8 = 1;

/// A peer's reason for declining is cut to this many bytes.
const REASON_LIMIT: usize = 400;

/// One step of one attempt at the upgrade.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upgrade {
    /// The connecting side numbers the attempts, so that a late answer cannot affect a later one.
    pub attempt: u32,
    /// The step that the sender takes.
    pub verb: Verb,
}

/// The steps of an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verb {
    /// The connecting side describes its queue pair.
    Offer(Bytes),
    /// The accepting side describes its own queue pair, which it has connected.
    Answer(Bytes),
    /// This is the sender's last frame on TCP. Its stream goes on over RDMA.
    Switch,
    /// The sender gives up the attempt, for this reason.
    Decline(String),
    /// The step belongs to a later version of the extension.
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

/// Replaces all but printable ASCII, because the reason ends up in logs and terminals.
fn printable(text: &[u8]) -> String {
    text.iter()
        .map(|byte| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '?' })
        .collect()
}
