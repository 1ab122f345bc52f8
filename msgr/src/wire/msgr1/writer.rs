//! Writes messages, and the answers to keepalives, as msgr1 has them.

use super::message::{
    COMPLETE, Footer, HEADER_LEN, Header, SEED, SIGNED, Signer, TAG_KEEPALIVE2_ACK, TAG_MESSAGE,
};
use crate::types::crc::combine;
use crate::wire::codec::Encoder;
use crate::wire::control::ControlFrame;
use crate::wire::{OutBuffer, crc32c};
use crate::{EntityName, Message};

pub(crate) struct Msgr1Writer {
    /// Each header has its sender's name.
    pub source: EntityName,
    pub signer: Option<Signer>,
}

impl Msgr1Writer {
    pub(in crate::wire) fn message(&self, message: &Message, seq: u64, out: &mut OutBuffer) {
        let Message { front, middle, data, .. } = message;
        let header = Header {
            seq,
            tid: message.tid,
            kind: message.kind,
            priority: message.priority.0,
            version: message.version,
            front_len: front.len() as u32,
            middle_len: middle.len() as u32,
            data_len: data.len() as u32,
            data_offset: message.data_offset,
            source: self.source,
            compat_version: message.compat_version,
            reserved: 0,
        };
        let encoded = Encoder::with_capacity(HEADER_LEN).put(header).finish();
        let header_crc = crc32c(SEED, &encoded);
        let mut footer = Footer {
            front_crc: crc32c(SEED, front),
            middle_crc: crc32c(SEED, middle),
            data_crc: combine(SEED, data.crc(), data.len()),
            signature: 0,
            flags: COMPLETE,
        };
        if let Some(sign) = &self.signer {
            footer.signature = sign(&header.signed_block(header_crc, &footer));
            footer.flags |= SIGNED;
        }
        [&[TAG_MESSAGE][..], &encoded, &header_crc.to_le_bytes()]
            .into_iter()
            .for_each(|it| out.copy(it));
        [front, middle].into_iter().chain(data.chunks()).for_each(|bytes| out.share(bytes));
        out.copy(&Encoder::default().put(footer).finish());
    }

    /// Only the answer to a keepalive is written. Linux's client takes a keepalive from a server for
    /// garbage, and a lossy session needs no acks.
    pub(in crate::wire) fn control(&self, frame: &ControlFrame, out: &mut OutBuffer) {
        if let ControlFrame::Keepalive2Ack { stamp } = frame {
            out.copy(&[TAG_KEEPALIVE2_ACK]);
            out.copy(&stamp.to_le_bytes());
        }
    }
}
