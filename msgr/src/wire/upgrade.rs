//! The frames of osd-net's extension, which upgrades a link from TCP to RDMA.

use bytes::Bytes;

use super::codec::{Decode, DecodeError, Decoder, Encode, Encoder};
use crate::{RdmaFault, RdmaFaultKind};

const VERSION: u8 = 1;

/// A peer's reason for declining is cut to this many bytes.
const MAX_REASON_LEN: usize = 400;

/// One step of one attempt at the upgrade.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpgradeFrame {
    /// The connecting side numbers the attempts, so that a late answer cannot affect a later one.
    pub attempt: u32,
    /// The step that the sender takes.
    pub step: UpgradeStep,
}

/// The steps of an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UpgradeStep {
    /// The connecting side describes its queue pair.
    Offer(Bytes),
    /// The accepting side describes its own queue pair, which it has connected.
    Answer(Bytes),
    /// This is the sender's last frame on TCP. Its stream goes on over RDMA.
    Switch,
    /// The sender gives up the attempt, for this reason.
    Decline(RdmaFault),
    /// The step belongs to a later version of the extension.
    Unknown,
}

impl UpgradeStep {
    /// Returns the step's name, for the log.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Offer(_) => "offer",
            Self::Answer(_) => "answer",
            Self::Switch => "switch",
            Self::Decline(_) => "decline",
            Self::Unknown => "unknown step",
        }
    }
}

impl Encode for UpgradeFrame {
    fn encode(&self, out: &mut Encoder) {
        let text;
        let (code, body): (u8, &[u8]) = match &self.step {
            UpgradeStep::Unknown => (0, &[]),
            UpgradeStep::Offer(endpoint) => (1, endpoint),
            UpgradeStep::Answer(endpoint) => (2, endpoint),
            UpgradeStep::Switch => (3, &[]),
            UpgradeStep::Decline(fault) => {
                text = fault.to_string();
                (4, text.as_bytes())
            }
        };
        out.put(VERSION).put(self.attempt).put(code).blob(body);
        if let UpgradeStep::Decline(fault) = &self.step {
            out.put(fault.kind() as u8);
        }
    }
}

impl Decode for UpgradeFrame {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (version, attempt): (u8, u32) = input.get()?;
        let (code, body) = (input.get::<u8>()?, input.blob()?);
        let step = match (version, code) {
            (VERSION, 1) => UpgradeStep::Offer(Bytes::copy_from_slice(body)),
            (VERSION, 2) => UpgradeStep::Answer(Bytes::copy_from_slice(body)),
            (VERSION, 3) => UpgradeStep::Switch,
            (_, 4) => {
                let kind = RdmaFaultKind::from_code(input.get().unwrap_or_default());
                UpgradeStep::Decline(
                    kind.because(printable(&body[..body.len().min(MAX_REASON_LEN)])),
                )
            }
            _ => UpgradeStep::Unknown,
        };
        Ok(Self { attempt, step })
    }
}

/// Replaces all but printable ASCII, because the reason ends up in logs and terminals.
pub fn printable(text: &[u8]) -> String {
    text.iter()
        .map(|byte| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '?' })
        .collect()
}
