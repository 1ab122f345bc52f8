use std::time::SystemTime;
use std::{fmt, io};

use osd_net_msgr::encoded_as_fields;
use osd_net_msgr::wire::codec::{Decoder, Encoder};

use super::Timestamp;
use crate::{DecodeError, Payload};

const READ: u16 = 0x1201;
const STAT: u16 = 0x1202;
const WRITE: u16 = 0x2201;
const WRITE_FULL: u16 = 0x2202;
const DELETE: u16 = 0x2205;
const SET_ALLOC_HINT: u16 = 0x2223;
/// The bit of a code that says that the operation changes the object.
const MODE_WRITE: u16 = 0x2000;
/// The bits of a code that give its type, and the type that calls an object class.
const TYPE: u16 = 0x0f00;
const TYPE_CALL: u16 = 0x0400;

/// One operation on an object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Writes data at an offset, and makes the object if need be.
    #[non_exhaustive]
    Write {
        /// Where the data goes.
        offset: u64,
        /// The data.
        data: Payload,
    },
    /// Replaces the whole object.
    #[non_exhaustive]
    WriteFull {
        /// Its new content.
        data: Payload,
    },
    /// Reads a range, or as much of it as there is.
    #[non_exhaustive]
    Read {
        /// Where the range starts.
        offset: u64,
        /// Its length. 0 means up to the object's end.
        len: u64,
    },
    /// Asks for the object's [`Stat`].
    Stat,
    /// Removes the object.
    Delete,
    /// Any other of Ceph's operations, undecoded. A later release may decode more, so tell them
    /// apart by [`code`](Self::code).
    #[non_exhaustive]
    Other {
        /// Its `CEPH_OSD_OP_*` code.
        code: u16,
        /// The fixed-size arguments.
        arguments: [u8; 28],
        /// Its input.
        data: Payload,
    },
}

/// An operation's fixed part, in a request and again in the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    code: u16,
    flags: u32,
    /// For an extent: the offset, the length, and twelve bytes about truncation.
    arguments: [u8; 28],
    /// The operation's share of the message's data.
    pub data_len: u32,
}

encoded_as_fields!(Head { code, flags, arguments, data_len });

impl Op {
    /// An [`Op::Write`].
    pub fn write(offset: u64, data: impl Into<Payload>) -> Self {
        Self::Write { offset, data: data.into() }
    }

    /// An [`Op::WriteFull`].
    pub fn write_full(data: impl Into<Payload>) -> Self {
        Self::WriteFull { data: data.into() }
    }

    /// An [`Op::Read`].
    pub fn read(offset: u64, len: u64) -> Self {
        Self::Read { offset, len }
    }

    /// Whether it is only advice on how the object will be used, which a store may ignore.
    pub fn is_hint(&self) -> bool {
        matches!(self, Self::Other { code: SET_ALLOC_HINT, .. })
    }

    /// Its `CEPH_OSD_OP_*` code.
    pub fn code(&self) -> u16 {
        self.head().code
    }

    /// Whether it may change the object. A call of an object class may.
    pub fn is_write(&self) -> bool {
        self.code() & MODE_WRITE != 0 || self.is_call()
    }

    pub(super) fn is_call(&self) -> bool {
        self.code() & TYPE == TYPE_CALL
    }

    pub(super) fn head(&self) -> Head {
        let (code, arguments, data_len) = match self {
            Self::Write { offset, data } => (WRITE, extent(*offset, data.len() as u64), data.len()),
            Self::WriteFull { data } => (WRITE_FULL, extent(0, data.len() as u64), data.len()),
            Self::Read { offset, len } => (READ, extent(*offset, *len), 0),
            Self::Stat => (STAT, [0; 28], 0),
            Self::Delete => (DELETE, [0; 28], 0),
            Self::Other { code, arguments, data } => (*code, *arguments, data.len()),
        };
        Head { code, flags: 0, arguments, data_len: data_len as u32 }
    }

    pub(super) fn into_data(self) -> Payload {
        match self {
            Self::Write { data, .. } | Self::WriteFull { data } | Self::Other { data, .. } => data,
            _ => Payload::new(),
        }
    }

    /// The operation with this head, which takes its share off the front of `data`.
    pub(super) fn assemble(head: Head, data: &mut Payload) -> Result<Self, DecodeError> {
        let Head { code, arguments, data_len, .. } = head;
        let field = |at: usize| u64::from_le_bytes(std::array::from_fn(|n| arguments[at + n]));
        let (offset, len) = (field(0), field(8));
        // Ceph's own benchmark states a write's length only in its extent.
        let share = match code {
            WRITE | WRITE_FULL if data_len == 0 || u64::from(data_len) == len => len,
            WRITE | WRITE_FULL => return Err(DecodeError::Invalid("a write has two lengths")),
            _ => data_len.into(),
        };
        let data = take_share(data, share)?;
        Ok(match code {
            WRITE => Self::Write { offset, data },
            WRITE_FULL => Self::WriteFull { data },
            READ => Self::Read { offset, len },
            STAT => Self::Stat,
            DELETE => Self::Delete,
            _ => Self::Other { code, arguments, data },
        })
    }
}

impl Head {
    /// The head as a reply repeats it.
    pub fn answered(mut self, output: &Payload) -> Self {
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

pub(super) fn take_share(data: &mut Payload, len: u64) -> Result<Payload, DecodeError> {
    if len > data.len() as u64 {
        return Err(DecodeError::Invalid("the operations claim more data than the message has"));
    }
    Ok(data.take_front(len as usize))
}

/// The output of [`Op::Stat`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// The object's size in bytes.
    pub size: u64,
    /// When it was last written.
    pub modified: SystemTime,
}

impl Stat {
    /// A stat with these values.
    pub fn new(size: u64, modified: SystemTime) -> Self {
        Self { size, modified }
    }

    /// It as an operation's output.
    pub fn encode(&self) -> Payload {
        Encoder::with_capacity(16).put(self.size).put(Timestamp(self.modified)).finish().into()
    }

    /// Reads an operation's output.
    pub fn decode(output: Payload) -> Result<Self, DecodeError> {
        let (size, Timestamp(modified)) = Decoder::new(&output.into_bytes()).get()?;
        Ok(Self { size, modified })
    }
}

/// Why an operation failed: a positive error number, as Linux on x86 has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Errno(pub i32);

impl Errno {
    /// `EPERM`: the client's capabilities do not allow it.
    pub const NOT_PERMITTED: Self = Self(1);
    /// `EAGAIN`: the client is to send the request again.
    pub const TRY_AGAIN: Self = Self(11);
    /// `ENOENT`: there is no such object.
    pub const NO_ENTRY: Self = Self(2);
    /// `EINVAL`: the request makes no sense.
    pub const INVALID: Self = Self(22);
    /// `EFBIG`: the object or the reply would be too large.
    pub const TOO_LARGE: Self = Self(27);
    /// `ENOSPC`: the store is full.
    pub const NO_SPACE: Self = Self(28);
    /// `EOPNOTSUPP`: this OSD does not do that.
    pub const NOT_SUPPORTED: Self = Self(95);

    /// `EHOSTDOWN`: an OSD that must have a copy cannot be reached.
    pub const HOST_DOWN: Self = Self(112);

    /// Ceph's results are negative for errors.
    pub(super) fn check(result: i32) -> Result<(), Self> {
        if result < 0 { Err(Self(result.saturating_neg())) } else { Ok(()) }
    }

    pub(super) fn to_result(self) -> i32 {
        -self.0.saturating_abs().max(1)
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)
    }
}

impl std::error::Error for Errno {}
