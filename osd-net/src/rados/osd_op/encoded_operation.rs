//! An operation as it travels within an `MOSDOp`.

use osd_net_msgr::encoded_as_fields;

use super::codes::*;
use super::operation::WatchAction;
use crate::{DecodeError, Payload};

/// A request may have this many omap keys in all. A decoded key takes up to 18 times as much memory as an empty one
/// does on the wire, so the limit on a message's size does not bound that.
pub(super) const MAX_KEYS: usize = 1 << 20;

/// One operation with its input, like Ceph's `OSDOp`. The rules for requests read only its header, so
/// the input is decoded once, when the operation is performed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct EncodedOperation {
    pub(super) header: OpHeader,
    pub(super) input: Payload,
}

/// Ceph's `ceph_osd_op`: the fixed-size part of an operation, which the reply repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct OpHeader {
    pub(super) code: u16,
    pub(super) flags: u32,
    /// A union. For a read or write it holds the offset, the length and the truncation fields.
    pub(super) arguments: [u8; 28],
    /// How many bytes of the message's data belong to this operation.
    pub(super) data_len: u32,
}

encoded_as_fields!(OpHeader { code, flags, arguments, data_len });

impl EncodedOperation {
    /// Takes the input that `header` claims off the front of a message's data.
    #[inline]
    pub(super) fn take(mut header: OpHeader, data: &mut Payload) -> Result<Self, DecodeError> {
        // Ceph's own benchmark states a write's length only in its extent.
        let (_, len) = header.extent();
        if matches!(header.code, WRITE | WRITE_FULL)
            && header.data_len == 0
            && len <= data.len() as u64
        {
            header.data_len = len as u32;
        }
        Ok(Self { header, input: header.take_data(data)? })
    }

    /// Returns at most how many omap keys the input has, without decoding them.
    #[inline]
    pub(super) fn key_count(&self) -> usize {
        if !matches!(
            self.header.code,
            OMAP_SET_VALS | OMAP_RM_KEYS | OMAP_GET_VALS_BY_KEYS | OMAP_CMP
        ) {
            return 0;
        }
        let mut claimed = [0; 4];
        claimed.iter_mut().zip(self.input.chunks().flatten()).for_each(|(to, byte)| *to = *byte);
        (u32::from_le_bytes(claimed) as usize).min(self.input.len() / 4)
    }
}

impl OpHeader {
    /// Reads the little-endian number of `LEN` bytes at this offset of the arguments.
    #[inline]
    pub(super) fn number<const LEN: usize>(&self, at: usize) -> u64 {
        let mut bytes = [0; 8];
        bytes[..LEN].copy_from_slice(&self.arguments[at..at + LEN]);
        u64::from_le_bytes(bytes)
    }

    /// Returns the offset and the length of an operation on a range.
    #[inline]
    pub(super) fn extent(&self) -> (u64, u64) {
        (self.number::<8>(0), self.number::<8>(8))
    }

    /// Returns whether the operation may change its object. A call of an object class may.
    #[inline]
    pub(super) fn may_write(&self) -> bool {
        self.code & MODE_WRITE != 0 || self.is_call()
    }

    pub(super) fn is_call(&self) -> bool {
        self.code & TYPE_MASK == TYPE_CALL
    }

    /// Returns whether the operation only keeps a watch from expiring.
    pub(super) fn is_watch_ping(&self) -> bool {
        self.code == WATCH && self.arguments[16] == WatchAction::Ping as u8
    }

    /// Takes this operation's bytes off the front of a message's data.
    #[inline]
    pub(super) fn take_data(&self, data: &mut Payload) -> Result<Payload, DecodeError> {
        match self.data_len as usize {
            0 => Ok(Payload::new()),
            len if len <= data.len() => Ok(data.take_front(len)),
            _ => Err(DecodeError::Invalid("the operations claim more data than the message has")),
        }
    }

    /// Returns the header for the reply, whose lengths describe `output`.
    pub(super) fn for_reply(mut self, output: &Payload) -> Self {
        self.data_len = output.len() as u32;
        if self.code == READ {
            self.arguments[8..16].copy_from_slice(&(output.len() as u64).to_le_bytes());
        }
        self
    }
}

#[cfg(feature = "internals")]
impl super::OsdOp {
    pub(crate) fn encoded_operations(&self) -> impl Iterator<Item = (u16, [u8; 28], Vec<u8>)> {
        self.ops.iter().map(|it| (it.header.code, it.header.arguments, it.input.to_vec()))
    }
}
