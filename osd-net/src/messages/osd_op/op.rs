//! The operations within an `MOSDOp`.

use std::time::SystemTime;

use osd_net_msgr::encoded_as_fields;
use osd_net_msgr::wire::codec::{Decoder, Encoder, UTime};

use super::codes::{
    DELETE, MODE_WRITE, READ, SET_ALLOC_HINT, STAT, TYPE_CALL, TYPE_MASK, WRITE, WRITE_FULL,
};
use crate::{DecodeError, Payload};

/// One operation on an object, like Ceph's `OSDOp`. This has types for only the five simplest, and
/// [`Operation`](super::Operation) for all the common ones.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Writes data at an offset, and creates the object if it does not exist.
    #[non_exhaustive]
    Write {
        /// The offset in the object.
        offset: u64,
        /// The bytes to write.
        data: Payload,
    },
    /// Replaces the whole object.
    #[non_exhaustive]
    WriteFull {
        /// The object's new content.
        data: Payload,
    },
    /// Reads a range, or the part of it that lies within the object.
    #[non_exhaustive]
    Read {
        /// The offset at which the range starts.
        offset: u64,
        /// The length of the range. A length of 0 reads to the end of the object.
        len: u64,
    },
    /// Asks for the object's [`Stat`].
    Stat,
    /// Removes the object.
    Delete,
    /// Any other of Ceph's operations, undecoded. A later release may decode more, so identify
    /// such an operation by [`code`](Self::code).
    #[non_exhaustive]
    Other {
        /// The operation's `CEPH_OSD_OP_*` code.
        code: u16,
        /// The fixed-size arguments.
        arguments: [u8; 28],
        /// The operation's input data.
        data: Payload,
    },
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

impl Op {
    /// Makes an [`Op::Write`].
    pub fn write(offset: u64, data: impl Into<Payload>) -> Self {
        Self::Write { offset, data: data.into() }
    }

    /// Makes an [`Op::WriteFull`].
    pub fn write_full(data: impl Into<Payload>) -> Self {
        Self::WriteFull { data: data.into() }
    }

    /// Makes an [`Op::Read`].
    pub fn read(offset: u64, len: u64) -> Self {
        Self::Read { offset, len }
    }

    /// Returns whether the operation is only an allocation hint, which a store may ignore.
    pub fn is_hint(&self) -> bool {
        matches!(self, Self::Other { code: SET_ALLOC_HINT, .. })
    }

    /// Returns the operation's `CEPH_OSD_OP_*` code.
    pub fn code(&self) -> u16 {
        self.header().code
    }

    /// Returns whether the operation may change the object. A call of an object class counts as a
    /// write.
    pub fn is_write(&self) -> bool {
        self.code() & MODE_WRITE != 0 || self.is_call()
    }

    pub(crate) fn is_call(&self) -> bool {
        self.code() & TYPE_MASK == TYPE_CALL
    }

    pub(super) fn header(&self) -> OpHeader {
        let (code, arguments, data_len) = match self {
            Self::Write { offset, data } => (WRITE, extent(*offset, data.len() as u64), data.len()),
            Self::WriteFull { data } => (WRITE_FULL, extent(0, data.len() as u64), data.len()),
            Self::Read { offset, len } => (READ, extent(*offset, *len), 0),
            Self::Stat => (STAT, [0; 28], 0),
            Self::Delete => (DELETE, [0; 28], 0),
            Self::Other { code, arguments, data } => (*code, *arguments, data.len()),
        };
        OpHeader { code, flags: 0, arguments, data_len: data_len as u32 }
    }

    pub(super) fn data(&self) -> Option<&Payload> {
        match self {
            Self::Write { data, .. } | Self::WriteFull { data } | Self::Other { data, .. } => {
                Some(data)
            }
            _ => None,
        }
    }

    pub(super) fn data_mut(&mut self) -> Option<&mut Payload> {
        match self {
            Self::Write { data, .. } | Self::WriteFull { data } | Self::Other { data, .. } => {
                Some(data)
            }
            _ => None,
        }
    }

    /// Decodes an operation from its header, and takes its input off the front of `data`.
    #[inline]
    pub(super) fn decode(header: OpHeader, data: &mut Payload) -> Result<Self, DecodeError> {
        let OpHeader { code, arguments, data_len, .. } = header;
        let field = |at: usize| u64::from_le_bytes(std::array::from_fn(|n| arguments[at + n]));
        let (offset, len) = (field(0), field(8));
        // Ceph's own benchmark states a write's length only in its extent.
        let input_len = match code {
            WRITE | WRITE_FULL if data_len == 0 && len <= data.len() as u64 => len,
            _ => data_len.into(),
        };
        let data = take_op_data(data, input_len)?;
        Ok(match code {
            WRITE if input_len == len => Self::Write { offset, data },
            WRITE_FULL if input_len == len => Self::WriteFull { data },
            READ => Self::Read { offset, len },
            STAT => Self::Stat,
            DELETE => Self::Delete,
            _ => Self::Other { code, arguments, data },
        })
    }
}

impl OpHeader {
    /// Returns the header for the reply, whose lengths describe `output`.
    pub(super) fn for_reply(mut self, output: &Payload) -> Self {
        self.data_len = output.len() as u32;
        if self.code == READ {
            self.arguments[8..16].copy_from_slice(&(output.len() as u64).to_le_bytes());
        }
        self
    }
}

fn extent(offset: u64, len: u64) -> [u8; 28] {
    let mut arguments = [0; 28];
    arguments[..8].copy_from_slice(&offset.to_le_bytes());
    arguments[8..16].copy_from_slice(&len.to_le_bytes());
    arguments
}

/// Takes one operation's `len` bytes off the front of a message's data.
#[inline]
pub(super) fn take_op_data(data: &mut Payload, len: u64) -> Result<Payload, DecodeError> {
    if len > data.len() as u64 {
        return Err(DecodeError::Invalid("the operations claim more data than the message has"));
    }
    Ok(if len == 0 { Payload::new() } else { data.take_front(len as usize) })
}

/// The output of [`Op::Stat`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// The object's size in bytes.
    pub size: u64,
    /// When the object was last written.
    pub modified: SystemTime,
}

impl Stat {
    /// Makes a `Stat` with these values.
    pub fn new(size: u64, modified: SystemTime) -> Self {
        Self { size, modified }
    }

    /// Encodes the size and the time as the output of an [`Op::Stat`].
    pub fn encode(&self) -> Payload {
        Encoder::with_capacity(16).put(self.size).put(UTime(self.modified)).finish().into()
    }

    /// Decodes the output of an [`Op::Stat`].
    ///
    /// # Errors
    /// Fails if the output is too short.
    pub fn decode(output: Payload) -> Result<Self, DecodeError> {
        let (size, UTime(modified)) = Decoder::new(&output.into_bytes()).get()?;
        Ok(Self { size, modified })
    }
}
