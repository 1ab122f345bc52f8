//! What the two sides tell each other about a rail.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use osd_net_msgr::wire::upgrade::printable;

/// With this limit a message fits the shortest SEND that a peer may agree on.
const MAX_REASON_LEN: usize = 512;

pub(super) struct RailMessage {
    /// The rail's position in each side's `ms_async_rdma_rails`.
    pub(super) rail: u8,
    /// The connecting side counts its attempts to set this rail up, from 1.
    pub(super) attempt: u32,
    pub(super) step: Step,
}

pub(super) enum Step {
    /// The connecting side describes its QP.
    Offer(Bytes),
    /// The accepting side describes its QP, which is ready to receive.
    Answer(Bytes),
    /// The sender has given the QP up, for this reason.
    Down(String),
}

impl RailMessage {
    pub(super) fn encode(self) -> Bytes {
        let (code, mut body) = match self.step {
            Step::Offer(endpoint) => (1u8, endpoint),
            Step::Answer(endpoint) => (2, endpoint),
            Step::Down(reason) => (3, reason.into()),
        };
        body.truncate(MAX_REASON_LEN);
        Encoder::default().put(self.rail).put(self.attempt).put(code).put(body).finish()
    }

    /// Returns `None` for a message that is malformed, or is of a later version.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = Bytes::copy_from_slice(bytes);
        let ((rail, attempt), (code, body)): (_, (u8, Bytes)) = Decoder::new(&bytes).get().ok()?;
        let step = match code {
            1 => Step::Offer(body),
            2 => Step::Answer(body),
            3 => Step::Down(printable(&body[..body.len().min(MAX_REASON_LEN)])),
            _ => return None,
        };
        Some(Self { rail, attempt, step })
    }
}
