//! [`Output`]: what one operation gives back, in the encoding that its client expects.

use std::time::SystemTime;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encode, Encoder, UTime};

use super::errno::Errno;
use super::object_id::{CEPH_NOSNAP, ObjectId};
use super::omap_page;
use super::operation::ChecksumKind;
use crate::{DecodeError, Payload};

/// The result and the data of one [`Operation`](super::Operation). The default has neither.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// This is negative for an error.
    pub(super) result: i32,
    pub(super) data: Payload,
    /// This is what [`with_changes`](Self::with_changes) has said.
    pub(super) has_changes: Option<bool>,
}

/// An object's size and time, which answer an [`Operation::Stat`](super::Operation::Stat).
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

    /// Decodes the data of [`Output::stat`].
    ///
    /// # Errors
    /// Fails if the data is too short.
    pub fn decode(data: Payload) -> Result<Self, DecodeError> {
        let (size, UTime(modified)) = Decoder::new(&data.into_bytes()).get()?;
        Ok(Self { size, modified })
    }
}

/// One page of a pool's objects, which answers an [`Operation::List`](super::Operation::List).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The objects of the request's namespace. There may be none, although more follow.
    pub objects: Vec<ListedObject>,
    /// The cursor of the next page, unless this is the pool's last.
    pub next: Option<ObjectId>,
}

/// An object in a [`Listing`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListedObject {
    /// The namespace.
    pub namespace: Bytes,
    /// The name.
    pub name: Bytes,
    /// The locator key, which is empty unless the object was written with one.
    pub key: Bytes,
}

osd_net_msgr::encoded_as_fields!(ListedObject { namespace, name, key });

impl Listing {
    /// Decodes the data of a reply.
    ///
    /// # Errors
    /// Fails if the data is malformed.
    pub fn decode(data: Payload) -> Result<Self, DecodeError> {
        let data = data.into_bytes();
        let (next, objects) = Decoder::new(&data).versioned("a listing", 1)?.1.get()?;
        Ok(Self { objects, next: Some(next).filter(|next: &ObjectId| !next.is_max()) })
    }
}

/// Ceph's `clone_info`: an old state of an object, which is kept for some snapshots.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CloneInfo {
    /// The id of the clone.
    pub id: u64,
    /// The snapshots that it is kept for, oldest first.
    pub snapshots: Vec<u64>,
    /// The offset and the length of each range that it shares with the next newer state.
    pub overlap: Vec<(u64, u64)>,
    /// The clone's size in bytes.
    pub size: u64,
}

impl Output {
    /// Gives these bytes as they are.
    pub fn data(data: impl Into<Payload>) -> Self {
        Self { result: 0, data: data.into(), has_changes: None }
    }

    /// Gives an object's size and time.
    pub fn stat(stat: Stat) -> Self {
        Self::encoding((stat.size, UTime(stat.modified)))
    }

    /// Gives the parts of a range that have data, each with its offset in the object.
    pub fn sparse(extents: impl IntoIterator<Item = (u64, Payload)>) -> Self {
        let (mut ranges, mut data) = (Vec::new(), Payload::new());
        for (offset, extent) in extents.into_iter().filter(|(_, extent)| !extent.is_empty()) {
            ranges.push((offset, extent.len() as u64));
            data.append(extent);
        }
        let mut output = Self::encoding((ranges, data.len() as u32));
        output.data.append(data);
        output
    }

    /// Gives the snapshots of an object that has none, and whose size is this.
    pub fn head_only(size: u64) -> Self {
        Self::snapshots(Vec::new(), Some(size), 0)
    }

    /// Gives an object's clones, oldest first, and the size of its head unless that has been removed.
    /// `sequence` is that of the newest [`SnapContext`](super::SnapContext) that it was written with.
    pub fn snapshots(mut clones: Vec<CloneInfo>, head_size: Option<u64>, sequence: u64) -> Self {
        clones.extend(head_size.map(|size| CloneInfo {
            id: CEPH_NOSNAP,
            size,
            ..Default::default()
        }));
        let mut out = Encoder::default();
        out.versioned(2, 1, |out| {
            out.put(clones.len() as u32);
            for CloneInfo { id, snapshots, overlap, size } in &clones {
                out.versioned(1, 1, |out| _ = out.put(id).put(snapshots).put(overlap).put(size));
            }
            out.put(sequence);
        });
        Self::data(out.finish())
    }

    /// Gives the checksum of each chunk.
    pub fn checksums(kind: ChecksumKind, checksums: &[u64]) -> Self {
        let mut out = Encoder::default();
        out.put(checksums.len() as u32);
        checksums.iter().for_each(|checksum| _ = out.raw(&checksum.to_le_bytes()[..kind.width()]));
        Self::data(out.finish())
    }

    /// Gives names or keys, in order, each with its value.
    pub fn pairs(pairs: Vec<(Bytes, Bytes)>) -> Self {
        Self::encoding(pairs)
    }

    /// Gives keys in order. With `has_more`, the client asks again for those after the last.
    /// Keys that would not fit a reply are left for that next request.
    pub fn omap_keys(keys: Vec<Bytes>, has_more: bool) -> Self {
        Self::data(omap_page::encode(keys.into_iter().map(|key| [key]).collect(), has_more))
    }

    /// Gives keys in order, each with its value. With `has_more`, the client asks again for those after
    /// the last. Entries that would not fit a reply are left for that next request.
    pub fn omap_values(entries: Vec<(Bytes, Bytes)>, has_more: bool) -> Self {
        Self::data(omap_page::encode(entries.into_iter().map(Into::into).collect(), has_more))
    }

    /// Gives the id that the OSD has chosen for a notification.
    pub fn notify_id(id: u64) -> Self {
        Self::encoding(id)
    }

    /// Gives some objects, and the cursor at which the listing goes on.
    pub(crate) fn objects(objects: Vec<ObjectId>, next: &ObjectId) -> Self {
        let listed = |ObjectId { namespace, name, key, .. }| ListedObject { namespace, name, key };
        let entries: Vec<_> = objects.into_iter().map(listed).collect();
        Self::data(
            Encoder::default().versioned(1, 1, |out| _ = out.put(next).put(entries)).finish(),
        )
    }

    fn encoding(value: impl Encode) -> Self {
        Self::data(Encoder::default().put(value).finish())
    }

    /// Gives the operation a positive result.
    #[must_use]
    pub fn with_result(self, result: u16) -> Self {
        Self { result: result.into(), ..self }
    }

    /// Makes the operation fail, although it has data. Some methods of object classes do that.
    #[must_use]
    pub fn with_error(self, errno: Errno) -> Self {
        Self { result: errno.to_result(), ..self }
    }

    /// Says whether the request has anything to commit, up to and including this operation. Without this,
    /// any write that succeeds counts as a change.
    ///
    /// A write may leave nothing, as a truncation of a missing object does. Ceph then keeps the object's
    /// version, and gives the outputs as for a read.
    #[must_use]
    pub fn with_changes(self, has_changes: bool) -> Self {
        Self { has_changes: Some(has_changes), ..self }
    }

    /// Returns the operation's result.
    ///
    /// # Errors
    /// Returns the error number with which it failed.
    pub fn result(&self) -> Result<u32, Errno> {
        Errno::check(self.result).map(|()| self.result as u32)
    }

    /// Returns the data, as it is encoded.
    pub fn payload(&self) -> &Payload {
        &self.data
    }
}
