//! The operations that read an object, or assert something about it.

use std::cmp::Ordering;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::SystemTime;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use osd_net::Payload;
use osd_net::osd::{ChecksumKind, Comparison, Errno, Operation, Output, Truncation};
use twox_hash::{XxHash32, XxHash64};

use super::object::Object;

/// This is the default of Ceph's `osd_max_omap_entries_per_request`.
const MAX_OMAP_ENTRIES: u64 = 1024;

/// One operation gives at most this many checksums.
const MAX_CHECKSUMS: usize = 1 << 20;

/// Performs an operation on an object that may be missing. That happens only within a write.
pub(super) fn perform(found: Option<&Object>, operation: Operation) -> Result<Output, Errno> {
    use Operation::*;
    let missing = Object::default();
    let (object, existing) = (found.unwrap_or(&missing), found.ok_or(Errno::NO_ENTRY));
    let pairs = |(key, value): (&Bytes, &Bytes)| (key.clone(), value.clone());
    let omap = &object.metadata().omap.entries;
    Ok(match operation {
        Read { offset, len, truncation } => {
            Output::data(read(object, offset, if len == 0 { u64::MAX } else { len }, truncation))
        }
        SparseRead { offset, len, truncation } => {
            Output::sparse([(offset, read(object, offset, len, truncation))])
        }
        Stat => Output::stat(osd_net::osd::Stat::new(
            existing?.size(),
            object.modified.unwrap_or(SystemTime::UNIX_EPOCH),
        )),
        Checksum { offset, len, chunk_len, kind, seed } => {
            let data =
                read(object, offset, if (offset, len) == (0, 0) { u64::MAX } else { len }, None)
                    .into_bytes();
            checksums(&data, chunk_len as usize, kind, seed)?
        }
        GetXattr { name } => Output::data(
            existing?.metadata().xattrs.entries.get(&name).ok_or(Errno::NO_DATA)?.clone(),
        ),
        GetXattrs => Output::pairs(existing?.metadata().xattrs.entries.iter().map(pairs).collect()),
        OmapGetKeys { after, max } => {
            let (keys, has_more) =
                first_of(omap.range((Excluded(after), Unbounded)).map(|(key, _)| key.clone()), max);
            Output::omap_keys(keys, has_more)
        }
        OmapGetValues { after, max, prefix } => {
            let start = if prefix > after { Included(prefix.clone()) } else { Excluded(after) };
            let matching =
                omap.range((start, Unbounded)).take_while(|(key, _)| key.starts_with(&prefix));
            let (entries, has_more) = first_of(matching.map(pairs), max);
            Output::omap_values(entries, has_more)
        }
        OmapGetByKeys { mut keys } => {
            keys.sort();
            keys.dedup();
            Output::pairs(
                keys.iter().filter_map(|key| omap.get_key_value(key)).map(pairs).collect(),
            )
        }
        OmapGetHeader => Output::data(object.metadata().omap_header.clone()),
        AssertVersion { version } => match version.cmp(&object.version) {
            _ if version == 0 => return Err(Errno::INVALID),
            Ordering::Less => return Err(Errno::OUT_OF_RANGE),
            Ordering::Greater => return Err(Errno::OVERFLOW),
            Ordering::Equal => Output::default(),
        },
        CompareExtent { offset, data, truncation } => {
            let stored = read(object, offset, data.len() as u64, truncation).to_vec();
            let difference = data
                .chunks()
                .flatten()
                .zip(stored.iter().chain(std::iter::repeat(&0)))
                .position(|(a, b)| a != b);
            difference.map_or(Ok(Output::default()), |at| Err(Errno::mismatch_at(at)))?
        }
        CompareXattr { name, comparison, value, as_number } => {
            let stored =
                existing?.metadata().xattrs.entries.get(&name).cloned().unwrap_or_default();
            let ordering = if as_number {
                compare_numbers(&value, &stored).ok_or(Errno::INVALID)?
            } else {
                value.cmp(&stored)
            };
            require(comparison, ordering)?.with_result(1)
        }
        OmapCompare { assertions } => {
            existing?;
            for (key, comparison, value) in assertions {
                require(comparison, omap.get(&key).unwrap_or(&Bytes::new()).cmp(&value))?;
            }
            Output::default()
        }
        _ => return Err(Errno::NOT_SUPPORTED),
    })
}

fn read(object: &Object, offset: u64, len: u64, truncation: Option<Truncation>) -> Payload {
    let end =
        offset.saturating_add(len).min(object.size_after(truncation).unwrap_or(object.size()));
    object.data.read(offset.min(end) as usize..end as usize)
}

/// Returns up to `max` items, and whether there are more.
fn first_of<T>(mut items: impl Iterator<Item = T>, max: u64) -> (Vec<T>, bool) {
    (items.by_ref().take(max.min(MAX_OMAP_ENTRIES) as usize).collect(), items.next().is_some())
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
    if !data.len().is_multiple_of(chunk_len) || data.len() / chunk_len > MAX_CHECKSUMS {
        return Err(Errno::INVALID);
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
