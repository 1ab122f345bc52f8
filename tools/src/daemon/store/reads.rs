//! The operations that read an object, or assert something about it.

use std::cmp::Ordering;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::SystemTime;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use osd_net::Payload;
use osd_net::osd::{ChecksumKind, Comparison, Errno, Operation, Output};
use twox_hash::{XxHash32, XxHash64};

use super::object::{Data, Metadata, NO_METADATA, Object};

/// This is the default of Ceph's `osd_max_omap_entries_per_request`.
pub(super) const MAX_OMAP_ENTRIES: u64 = 1024;

/// One operation gives at most this many checksums.
const MAX_CHECKSUMS: usize = 1 << 20;

/// What an operation sees. As in Ceph, a request's own writes show in the object's size and in whether
/// it exists, but not in its content.
pub(super) struct Reader<'a, D> {
    /// The object after the request's writes so far.
    pub(super) object: &'a Object<D>,
    pub(super) exists: bool,
    /// The object before the request. It can be missing only within a write.
    pub(super) stored: Option<&'a Object<D>>,
    /// Whether the client has allowed the operation to fail.
    pub(super) may_fail: bool,
}

impl<D: Data> Reader<'_, D> {
    #[inline]
    pub(super) fn perform(&self, operation: Operation) -> Result<Output, Errno> {
        use Operation::*;
        let existing = self.exists.then_some(self.object).ok_or(Errno::NO_ENTRY);
        let xattrs = || self.stored().map(|it| &it.metadata().xattrs.entries);
        let omap = || self.omap().unwrap_or(&NO_METADATA);
        let pairs = |(key, value): (&Bytes, &Bytes)| (key.clone(), value.clone());
        Ok(match operation {
            Read { offset, len, truncation } => {
                let size = self.object.size_for(offset.saturating_add(len), truncation);
                Output::data(self.read(offset, if len == 0 { size } else { len }, size)?)
            }
            SparseRead { offset, len, truncation } => {
                let size = self.object.size_for(offset.saturating_add(len), truncation);
                Output::sparse([(offset, self.stored().and(self.read(offset, len, size))?)])
            }
            Stat => Output::stat(osd_net::osd::Stat::new(
                existing?.size(),
                self.object.modified.unwrap_or(SystemTime::UNIX_EPOCH),
            )),
            ListSnapshots => Output::head_only(existing?.size()),
            Checksum { offset, len, chunk_len, kind, seed } => {
                self.checksum(offset, len, chunk_len, kind, seed)?
            }
            GetXattr { name } => Output::data(xattrs()?.get(&name).ok_or(Errno::NO_DATA)?.clone()),
            GetXattrs => match xattrs() {
                Ok(xattrs) => Output::pairs(xattrs.iter().map(pairs).collect()),
                Err(errno) => Output::pairs(Vec::new()).with_error(errno),
            },
            OmapGetKeys { after, max } => {
                let keys = omap().omap.entries.range((Excluded(after), Unbounded));
                let (keys, has_more) = first_of(keys.map(|(key, _)| key.clone()), max);
                Output::omap_keys(keys, has_more)
            }
            OmapGetValues { after, max, prefix } => {
                let start = if prefix > after { Included(prefix.clone()) } else { Excluded(after) };
                let entries = omap().omap.entries.range((start, Unbounded));
                let matching = entries.take_while(|(key, _)| key.starts_with(&prefix));
                let (entries, has_more) = first_of(matching.map(pairs), max);
                Output::omap_values(entries, has_more)
            }
            OmapGetByKeys { mut keys } => {
                keys.sort();
                keys.dedup();
                let omap = &omap().omap.entries;
                Output::pairs(
                    keys.iter().filter_map(|key| omap.get_key_value(key)).map(pairs).collect(),
                )
            }
            OmapGetHeader => Output::data(omap().omap_header.clone()),
            AssertVersion { version } => match version.cmp(&self.object.version) {
                Ordering::Less => return Err(Errno::OUT_OF_RANGE),
                Ordering::Greater => return Err(Errno::OVERFLOW),
                Ordering::Equal => Output::default(),
            },
            CompareExtent { offset, data, truncation } => {
                let len = data.len() as u64;
                let size = self.object.size_for(offset.saturating_add(len), truncation);
                let stored = self.read(offset, len, size).unwrap_or_default().to_vec();
                let difference = data
                    .chunks()
                    .flatten()
                    .zip(stored.iter().chain(std::iter::repeat(&0)))
                    .position(|(a, b)| a != b);
                difference.map_or(Ok(Output::default()), |at| Err(Errno::mismatch_at(at)))?
            }
            CompareXattr { name, comparison, value, as_number } => {
                let stored = xattrs()?.get(&name).cloned().unwrap_or_default();
                let ordering = if as_number {
                    compare_numbers(&value, &stored).ok_or(Errno::INVALID)?
                } else {
                    value.cmp(&stored)
                };
                require(comparison, ordering)?.with_result(1)
            }
            OmapCompare { assertions } => {
                let omap = &existing.and(self.omap())?.omap.entries;
                for (key, comparison, value) in assertions {
                    require(
                        comparison,
                        signed(omap.get(&key).map_or(&[], |it| it)).cmp(signed(&value)),
                    )?;
                }
                Output::default()
            }
            _ => return Err(Errno::NOT_SUPPORTED),
        })
    }

    fn stored(&self) -> Result<&Object<D>, Errno> {
        self.stored.ok_or(Errno::NO_ENTRY)
    }

    /// Returns the tables from which the omap is read.
    fn omap(&self) -> Result<&Metadata, Errno> {
        if self.object.has_omap { self.stored().map(Object::metadata) } else { Ok(&NO_METADATA) }
    }

    /// Reads the part of a range that lies below `size`.
    fn read(&self, offset: u64, len: u64, size: u64) -> Result<Payload, Errno> {
        let end = offset.saturating_add(len).min(size);
        if offset >= end {
            return Ok(Payload::new());
        }
        self.stored()?.data.read(offset as usize..end as usize)
    }

    fn checksum(
        &self,
        offset: u64,
        len: u64,
        chunk_len: u32,
        kind: ChecksumKind,
        seed: u64,
    ) -> Result<Output, Errno> {
        let size = self.object.size();
        let len = match (offset, len) {
            (0, 0) => size,
            _ if offset >= size => return Ok(Output::default()),
            _ => len.min(size - offset),
        };
        if chunk_len > 0 && !len.is_multiple_of(chunk_len.into()) {
            return Err(Errno::INVALID);
        }
        // An earlier write of the request may have created or extended the object. Ceph lets the read
        // fail if the checksum may, and then finds it too short.
        let data = self.read(offset, len, size);
        let data = if self.may_fail { data.unwrap_or_default() } else { data? }.into_bytes();
        if data.len() as u64 != len {
            return Err(Errno::INVALID);
        }
        checksums(&data, chunk_len as usize, kind, seed)
    }
}

/// Returns at most how many bytes an operation gives back. An entry's bookkeeping covers its encoding.
pub(super) fn largest_output(operation: &Operation, object: &Object<impl Data>) -> u64 {
    use Operation::*;
    let Metadata { xattrs, omap, omap_header } = object.metadata();
    match operation {
        Read { offset, len: 0, .. } => object.size().saturating_sub(*offset),
        Read { offset, len, .. } | SparseRead { offset, len, .. } => {
            object.size().saturating_sub(*offset).min(*len)
        }
        Checksum { chunk_len: chunk_len @ 1.., .. } => {
            8 * (object.size() / u64::from(*chunk_len)).min(MAX_CHECKSUMS as u64)
        }
        GetXattr { .. } => xattrs.cost_of_any(1),
        GetXattrs => xattrs.cost_of_any(u64::MAX),
        OmapGetKeys { max, .. } | OmapGetValues { max, .. } => {
            omap.cost_of_any(MAX_OMAP_ENTRIES.min(*max))
        }
        OmapGetByKeys { keys } => omap.cost_of_any(keys.len() as u64),
        OmapGetHeader => omap_header.len() as u64,
        _ => 0,
    }
}

/// Returns up to `max` items, and whether there are more.
fn first_of<T>(mut items: impl Iterator<Item = T>, max: u64) -> (Vec<T>, bool) {
    (items.by_ref().take(max.min(MAX_OMAP_ENTRIES) as usize).collect(), items.next().is_some())
}

/// Yields the bytes as Ceph's `bufferlist` orders them on x86.
fn signed(bytes: &[u8]) -> impl Iterator<Item = i8> {
    bytes.iter().map(|byte| *byte as i8)
}

fn require(comparison: Comparison, ordering: Ordering) -> Result<Output, Errno> {
    comparison.holds(ordering).then(Output::default).ok_or(Errno::CANCELED)
}

/// As in Ceph, the stored number is the digits that the attribute begins with, or 0 if it is empty.
fn compare_numbers(given: &[u8], stored: &[u8]) -> Option<Ordering> {
    let digits = &stored[..stored.iter().take_while(|byte| byte.is_ascii_digit()).count()];
    let stored = if stored.is_empty() { 0 } else { str::from_utf8(digits).ok()?.parse().ok()? };
    Some(u64::from_le_bytes(*given.first_chunk()?).cmp(&stored))
}

fn checksums(
    data: &[u8],
    chunk_len: usize,
    kind: ChecksumKind,
    seed: u64,
) -> Result<Output, Errno> {
    let chunk_len = if chunk_len == 0 { data.len().max(1) } else { chunk_len };
    if data.len() / chunk_len > MAX_CHECKSUMS {
        return Err(Errno::TOO_LARGE);
    }
    let checksum = |chunk| match kind {
        ChecksumKind::XxHash32 => Ok(XxHash32::oneshot(seed as u32, chunk).into()),
        ChecksumKind::XxHash64 => Ok(XxHash64::oneshot(seed, chunk)),
        ChecksumKind::Crc32c => {
            let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, seed);
            digest.update(chunk);
            Ok(digest.get_state())
        }
        _ => Err(Errno::NOT_SUPPORTED),
    };
    Ok(Output::checksums(
        kind,
        &data.chunks(chunk_len).map(checksum).collect::<Result<Vec<_>, _>>()?,
    ))
}
