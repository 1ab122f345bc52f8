//! Reads the start and the end of each item of msgr1. The [`FrameReader`] reads the segments between
//! them, as it does for msgr2.
//!
//! [`FrameReader`]: crate::wire::FrameReader

use bytes::Bytes;

use super::message::{
    COMPLETE, Footer, HEADER_LEN, Header, NO_DATA_CRC, SEED, Signer, TAG_ACK, TAG_CLOSE,
    TAG_KEEPALIVE, TAG_KEEPALIVE2, TAG_MESSAGE,
};
use crate::wire::codec::Decoder;
use crate::wire::control::ControlFrame;
use crate::wire::crc32c;
use crate::wire::frame::{Frame, MESSAGE_TAG, Preamble, le32};
use crate::wire::input::Input;
use crate::wire::message::{self, SeqAck};
use crate::{Error, Message, Priority};

pub(crate) struct Msgr1Reader {
    /// With cephx, every message must have a signature.
    signer: Option<Signer>,
    /// The tag of the item whose fixed part is awaited.
    tag: Option<u8>,
    /// The header of the current item and its checksum, if that item is a message.
    header: Option<(Header, u32)>,
}

impl Msgr1Reader {
    pub(crate) fn new(signer: Option<Signer>) -> Self {
        Self { signer, tag: None, header: None }
    }

    pub(in crate::wire) fn is_mid_item(&self) -> bool {
        self.tag.is_some()
    }

    /// Returns whether the current item is a message, and so ends with a footer.
    pub(in crate::wire) fn has_footer(&self) -> bool {
        self.header.is_some()
    }

    /// Reads the fixed part of the next item. Returns the preamble and the first segment that the
    /// item would have in msgr2.
    pub(in crate::wire) fn begin(
        &mut self,
        input: &mut Input,
    ) -> Result<Option<(Preamble, Bytes)>, Error> {
        // The old kind of keepalive has no body, and needs no answer.
        while self.tag.is_none_or(|tag| tag == TAG_KEEPALIVE) {
            self.tag = input.take_array().map(|[tag]| tag);
            if self.tag.is_none() {
                return Ok(None);
            }
        }
        let mut number = || input.take_array().map(u64::from_le_bytes);
        let control = match self.tag {
            Some(TAG_MESSAGE) => {
                return input
                    .take(HEADER_LEN + 4)
                    .map(|bytes| self.begin_message(&bytes))
                    .transpose();
            }
            Some(TAG_ACK) => number().map(|seq| ControlFrame::Ack { seq }),
            Some(TAG_KEEPALIVE2) => number().map(|stamp| ControlFrame::Keepalive2 { stamp }),
            Some(TAG_CLOSE) => return Err(Error::PeerClosed),
            tag => return Err(Error::protocol(format!("unknown msgr1 tag {}", tag.unwrap_or(0)))),
        };
        Ok(control.map(|frame| {
            (self.tag, self.header) = (None, None);
            let (tag, body) = frame.encode();
            (Preamble { tag, lengths: [body.len() as u32, 0, 0, 0], compressed: false }, body)
        }))
    }

    fn begin_message(&mut self, bytes: &Bytes) -> Result<(Preamble, Bytes), Error> {
        let crc = le32(bytes, HEADER_LEN);
        if crc32c(SEED, &bytes[..HEADER_LEN]) != crc {
            return Err(Error::Corrupt("header"));
        }
        let header: Header = Decoder::new(bytes).get()?;
        (self.tag, self.header) = (None, Some((header, crc)));
        let Header { seq, tid, version, compat_version, data_offset, .. } = header;
        let priority = Priority(header.priority);
        let fields = Message {
            tid,
            priority,
            version,
            compat_version,
            data_offset,
            ..Message::new(header.kind)
        };
        let first = message::encode_header(&fields, SeqAck { seq, ack_seq: 0 });
        let lengths = [first.len() as u32, header.front_len, header.middle_len, header.data_len];
        Ok((
            Preamble { tag: MESSAGE_TAG, lengths, compressed: false },
            Bytes::copy_from_slice(&first),
        ))
    }

    /// Checks a message against its footer. Returns whether it is complete, as opposed to aborted.
    pub(in crate::wire) fn verify(
        &self,
        footer: &Bytes,
        frame: &Frame,
        data_crc: u32,
    ) -> Result<bool, Error> {
        let footer: Footer = Decoder::new(footer).get()?;
        let Some((header, header_crc)) = self.header.filter(|_| footer.flags & COMPLETE != 0)
        else {
            return Ok(false);
        };
        // The signature covers the checksum's field, but not the flag. So the field must be blank.
        let data_crc = if footer.flags & NO_DATA_CRC == 0 { data_crc } else { 0 };
        let [_, front, middle] = &frame.head;
        let checks = [
            ("front", crc32c(SEED, front), footer.front_crc),
            ("middle", crc32c(SEED, middle), footer.middle_crc),
            ("data", data_crc, footer.data_crc),
        ];
        if let Some((name, ..)) = checks.into_iter().find(|(_, found, given)| found != given) {
            return Err(Error::Corrupt(name));
        }
        match &self.signer {
            Some(sign) if sign(&header.signed_block(header_crc, &footer)) != footer.signature => {
                Err(Error::Tampered)
            }
            _ => Ok(true),
        }
    }
}
