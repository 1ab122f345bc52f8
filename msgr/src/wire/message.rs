//! The `MESSAGE` frame: a `ceph_msg_header2`, and then the front, middle and data segments.

use bytes::{BufMut, Bytes};

use super::FrameWriter;
use super::codec::Decoder;
use super::frame::{Frame, MESSAGE_TAG};
use crate::{Error, Message, Placement, Priority};

pub(crate) const HEADER_LEN: usize = 41;

/// Ceph's senders set this flag, though no receiver reads it.
const FLAG_COMPLETE: u8 = 1;

/// The sequence numbers in a message's header.
#[derive(Clone, Copy)]
pub(crate) struct SeqAck {
    /// The message's own number in its session.
    pub seq: u64,
    /// The number of the last message that the sender had received.
    pub ack_seq: u64,
}

/// Appends `message` to the writer as a frame.
pub(crate) fn write(writer: &mut FrameWriter, message: &Message, numbers: SeqAck) {
    if let Some(msgr1) = &writer.msgr1 {
        return msgr1.message(message, numbers.seq, &mut writer.out);
    }
    let header = encode_header(message, numbers);
    writer.frame(MESSAGE_TAG, &header, [&message.front, &message.middle], &message.data);
}

#[inline]
pub(super) fn encode_header(message: &Message, numbers: SeqAck) -> [u8; HEADER_LEN] {
    let mut header = [0; HEADER_LEN];
    let mut out = &mut header[..];
    out.put_u64_le(numbers.seq);
    out.put_u64_le(message.tid);
    out.put_u16_le(message.kind);
    out.put_u16_le(message.priority.0);
    out.put_u16_le(message.version);
    out.put_u32_le(0); // Padding before the data, which no sender uses.
    out.put_u16_le(message.data_offset);
    out.put_u64_le(numbers.ack_seq);
    out.put_u8(FLAG_COMPLETE);
    out.put_u16_le(message.compat_version);
    header
}

/// Returns the data offset in a message's header, before that has been checked.
#[inline]
pub(super) fn data_offset(header: &[u8]) -> u64 {
    header.get(26..).and_then(<[u8]>::first_chunk).map_or(0, |it| u16::from_le_bytes(*it).into())
}

/// Returns the offset for which a message's long data is placed.
pub(super) fn placed_for(header: &[u8], middle: &Bytes, placement: &Placement) -> u64 {
    let kind =
        header.get(16..).and_then(<[u8]>::first_chunk).map_or(0, |it| u16::from_le_bytes(*it));
    match (data_offset(header), placement.locator) {
        (0, Some(locate)) if !middle.is_empty() => locate(kind, middle).unwrap_or(0),
        (offset, _) => offset,
    }
}

/// Decodes a frame that has the tag [`MESSAGE_TAG`].
pub(crate) fn read(frame: Frame) -> Result<(Message, SeqAck), Error> {
    let Frame { head: [header, front, middle], data, .. } = frame;
    let mut input = Decoder::new(&header);
    let (seq, tid) = input.get()?;
    let (kind, priority) = input.get()?;
    let (version, _padding): (_, u32) = input.get()?;
    let (data_offset, ack_seq) = input.get()?;
    let (_flags, compat_version): (u8, _) = input.get()?;
    let message = Message {
        version,
        compat_version,
        priority: Priority(priority),
        tid,
        data_offset,
        front,
        middle,
        data,
        ..Message::new(kind)
    };
    Ok((message, SeqAck { seq, ack_seq }))
}
