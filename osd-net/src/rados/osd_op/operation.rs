//! [`Operation`]: each operation that Ceph's clients commonly send, with typed arguments.

use std::cmp::Ordering;

use bytes::Bytes;

use super::object_id::ObjectId;
use crate::Payload;

/// One operation of an [`OsdOp`](super::OsdOp). Each variant names the function of
/// [`Output`](super::Output) that answers it. If it names none, answer it with `Output::default()`.
///
/// Unless a variant says otherwise, a read of a missing object fails with `ENOENT`, and a write
/// creates it. Names, keys and values are slices of the request, so copy those that you keep.
///
/// Ceph applies a request's writes at its end. A later operation of the same request sees whether the
/// object exists and its new size, but the data, attributes and omap from before the request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Operation {
    /// Reads the part of a range that lies within the object. A `len` of 0 reads to the end. Answer it
    /// with `Output::data`.
    Read { offset: u64, len: u64, truncation: Option<Truncation> },
    /// Reads the allocated extents in a range. A `len` of 0 reads nothing. Answer it with `Output::sparse`.
    SparseRead { offset: u64, len: u64, truncation: Option<Truncation> },
    /// Asks for the size and the time. Answer it with `Output::stat`. It also asserts that the object exists.
    Stat,
    /// Asks for a checksum of each `chunk_len` bytes of a range, or of all of it if that is 0. A
    /// range of 0 and 0 is the whole object. Answer it with `Output::checksums`, or with no output if any other
    /// range starts at or past the end. A range is cut at the end, and fails with `EINVAL` if that
    /// leaves a part of a chunk.
    Checksum { offset: u64, len: u64, chunk_len: u32, kind: ChecksumKind, seed: u64 },
    /// Asks for the object's clones and its head. Answer it with `Output::head_only` or `Output::snapshots`. `rbd diff`
    /// and `rbd du` need it even for an image that has no snapshots.
    ListSnapshots,

    /// Creates the object. If it exists and this is `exclusive`, that fails with `EEXIST`.
    Create { exclusive: bool },
    /// Writes at an offset. Even an empty write extends the object to that offset.
    Write { offset: u64, data: Payload, truncation: Option<Truncation> },
    /// Replaces the object's data, and keeps its attributes and omap.
    WriteFull { data: Payload },
    /// Fills a range with copies of `pattern`, whose length divides `len`. A `len` of 0 does nothing.
    WriteSame { offset: u64, len: u64, pattern: Payload },
    /// Writes at the end.
    Append { data: Payload },
    /// Sets the size. For a missing object it does nothing.
    Truncate { size: u64, truncation: Option<Truncation> },
    /// Sets the size to that of a CephFS truncation, unless the object has had that one or a later one.
    /// For a missing object it does nothing.
    TrimTruncate { truncation: Truncation },
    /// Clears a range. One that reaches the end shortens the object to `offset` instead. For a missing
    /// object, or past the end, it does nothing.
    Zero { offset: u64, len: u64 },
    /// Removes the object, or fails with `ENOENT` if it is missing.
    Delete,
    /// Says how the object will be used, which a store may ignore. It still creates the object.
    AllocationHint { object_size: u64, write_size: u64, flags: u32 },

    /// Reads an attribute, or fails with `ENODATA`. Answer it with `Output::data`.
    GetXattr { name: Bytes },
    /// Reads all attributes. Answer it with `Output::pairs`.
    GetXattrs,
    /// Sets an attribute.
    SetXattr { name: Bytes, value: Bytes },
    /// Removes an attribute. The object must exist.
    RemoveXattr { name: Bytes },

    /// Reads up to `max` keys after `after`. Answer it with `Output::omap_keys`.
    OmapGetKeys { after: Bytes, max: u64 },
    /// Reads up to `max` keys after `after` that have a prefix, with their values. Answer it with `Output::omap_values`.
    OmapGetValues { after: Bytes, max: u64, prefix: Bytes },
    /// Reads those of `keys` that exist. Answer it with `Output::pairs`.
    OmapGetByKeys { keys: Vec<Bytes> },
    /// Reads the omap's header. Answer it with `Output::data`.
    OmapGetHeader,
    /// Sets keys to values.
    OmapSet { entries: Vec<(Bytes, Bytes)> },
    /// Sets the omap's header.
    OmapSetHeader { header: Bytes },
    /// Removes keys. The object must exist.
    OmapRemove { keys: Vec<Bytes> },
    /// Removes the keys from `start` up to, but without, `end`. The object must exist.
    OmapRemoveRange { start: Bytes, end: Bytes },
    /// Removes all keys and the header. The object must exist.
    OmapClear,

    /// Fails with `ERANGE` if the object's version is above this one, and with `EOVERFLOW` if it is
    /// below.
    AssertVersion { version: u64 },
    /// Compares a range with `data`. Bytes past the end count as zeros, and so do those of a missing
    /// object. It fails with [`Errno::mismatch_at`](super::Errno::mismatch_at).
    CompareExtent { offset: u64, data: Payload, truncation: Option<Truncation> },
    /// Compares `value` with an attribute, which is empty if it is missing. With `as_number`, `value`
    /// is a little-endian `u64` and the attribute is decimal text. It fails with `ECANCELED`, or has
    /// the result 1.
    CompareXattr { name: Bytes, comparison: Comparison, value: Bytes, as_number: bool },
    /// Compares each key's stored value, which is empty if it is missing, with the given one. It
    /// fails with `ECANCELED`. Only `Equal`, `Less` and `Greater` are valid. Ceph orders these
    /// bytes as signed numbers.
    OmapCompare { assertions: Vec<(Bytes, Comparison, Bytes)> },

    /// Lists up to `max` objects of the request's placement group, from `cursor` on. Answer it with
    /// [`Request::listing`](crate::osd::Request::listing). A client begins at the start of [`ObjectId::all_in`], and
    /// reads a [`Listing`](super::Listing).
    List { cursor: ObjectId, max: u64, first_epoch: u32 },
    /// Calls a method of an object class. Answer it with `Output::data`.
    Call { class: Bytes, method: Bytes, input: Payload },

    /// Changes or renews the client's watch with this `cookie`. `timeout` is in seconds.
    Watch { action: WatchAction, cookie: u64, generation: u32, timeout: u32 },
    /// Sends `payload` to each watcher. `timeout` is in seconds. Answer it with `Output::notify_id`.
    Notify { cookie: u64, timeout: u32, payload: Bytes },
    /// Answers a notification.
    NotifyAck { notify_id: u64, cookie: u64, reply: Bytes },

    /// Any other operation, or one whose input is malformed, as it came. A later release may have a
    /// variant for it. A store should refuse it with `EOPNOTSUPP`.
    Other { code: u16, arguments: [u8; 28], data: Payload },
}

impl Operation {
    /// Makes an [`Operation::Read`] of an object that is no part of a CephFS file.
    pub fn read(offset: u64, len: u64) -> Self {
        Self::Read { offset, len, truncation: None }
    }

    /// Makes an [`Operation::Write`] to an object that is no part of a CephFS file.
    pub fn write(offset: u64, data: impl Into<Payload>) -> Self {
        Self::Write { offset, data: data.into(), truncation: None }
    }

    /// Makes an [`Operation::WriteFull`].
    pub fn write_full(data: impl Into<Payload>) -> Self {
        Self::WriteFull { data: data.into() }
    }
}

/// CephFS's latest truncation of the file that an object is a part of. A store that does not
/// serve CephFS can refuse an operation that has one with `EOPNOTSUPP`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Truncation {
    /// The number of the truncation.
    pub sequence: u32,
    /// The size that it gave this object. `u64::MAX` stands for a file that was never truncated.
    pub size: u64,
}

/// How two values must relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Comparison {
    Equal = 1,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
}

impl Comparison {
    pub(super) const ALL: [Self; 6] = [
        Self::Equal,
        Self::NotEqual,
        Self::Greater,
        Self::GreaterOrEqual,
        Self::Less,
        Self::LessOrEqual,
    ];

    /// Returns whether two values that are ordered in this way relate as they must.
    pub fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Equal => ordering.is_eq(),
            Self::NotEqual => ordering.is_ne(),
            Self::Greater => ordering.is_gt(),
            Self::GreaterOrEqual => ordering.is_ge(),
            Self::Less => ordering.is_lt(),
            Self::LessOrEqual => ordering.is_le(),
        }
    }
}

/// The algorithm of an [`Operation::Checksum`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChecksumKind {
    /// XXH32.
    XxHash32,
    /// XXH64.
    XxHash64,
    /// CRC-32C, without its final inversion.
    Crc32c,
}

impl ChecksumKind {
    pub(super) const ALL: [Self; 3] = [Self::XxHash32, Self::XxHash64, Self::Crc32c];

    /// Returns the bytes of a seed or of a checksum.
    pub(super) fn width(self) -> usize {
        if self == Self::XxHash64 { 8 } else { 4 }
    }
}

/// What an [`Operation::Watch`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WatchAction {
    /// Ends the watch.
    Unwatch = 0,
    /// Begins the watch.
    Watch = 3,
    /// Moves the watch to a new connection, or fails with `ENOTCONN` if it has expired.
    Reconnect = 5,
    /// Keeps the watch from expiring.
    Ping = 7,
}

impl WatchAction {
    pub(super) const ALL: [Self; 4] = [Self::Unwatch, Self::Watch, Self::Reconnect, Self::Ping];
}
