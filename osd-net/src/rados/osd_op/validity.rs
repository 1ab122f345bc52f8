//! What makes a request or an operation invalid, whatever the store holds.

use bytes::Bytes;

use super::codes::*;
use super::common::FLAG_PARALLEL_EXEC;
use super::decode_operation::{checksum_of_range, omap_assertions};
use super::encoded_operation::OpHeader;
use super::errno::Errno;
use super::object_id::{CEPH_NOSNAP, CEPH_SNAPDIR};
use super::operation::{ChecksumKind, Comparison, Operation};
use super::output::Output;
use super::request::OsdOp;

impl OsdOp {
    /// Makes the checks of Ceph's `do_op` that need nothing but the request.
    ///
    /// # Errors
    /// Fails with [`Errno::INVALID`] if the request:
    ///
    /// - has the flag `PARALLELEXEC`, which Ceph has never implemented;
    /// - neither reads nor writes;
    /// - mixes operations on a placement group with those on an object;
    /// - writes to a snapshot, or lists the objects of one;
    /// - has [`Operation::ListSnapshots`] anywhere but on `CEPH_SNAPDIR`, or anything else there.
    pub(crate) fn check_flags(&self) -> Result<(), Errno> {
        let codes = || self.headers().map(|header| header.code);
        let (is_listing, is_snapdir) = (self.is_listing(), self.snapshot == CEPH_SNAPDIR);
        let is_in_place = |code| {
            (code & TYPE_MASK == TYPE_PG) == is_listing && (code == LIST_SNAPS) == is_snapdir
        };
        let needs_head = || self.reads_and_writes().1 || codes().any(|code| code == PG_NLS);
        let is_valid = self.flags & FLAG_PARALLEL_EXEC == 0
            && codes().any(|code| code & MODE_MASK != 0)
            && codes().all(is_in_place)
            && (self.snapshot == CEPH_NOSNAP || !needs_head());
        if is_valid { Ok(()) } else { Err(Errno::INVALID) }
    }
}

/// Passes a valid operation to `perform`, and fails an invalid one with `EINVAL`.
///
/// Ceph often looks at the object before it looks at the arguments, so that another error wins. To
/// give the same answer, `perform` gets a valid operation that takes only that first look.
#[inline]
pub(super) fn perform_if_valid(
    header: &OpHeader,
    operation: Operation,
    perform: impl FnOnce(Operation) -> Result<Output, Errno>,
) -> Result<Output, Errno> {
    if is_valid(&operation) { perform(operation) } else { refuse(header, operation, perform) }
}

#[inline]
fn is_valid(operation: &Operation) -> bool {
    match operation {
        Operation::Checksum { len, chunk_len, .. } => has_whole_chunks(*len, *chunk_len),
        Operation::WriteSame { len, pattern, .. } => len.is_multiple_of(pattern.len() as u64),
        Operation::AssertVersion { version } => *version != 0,
        Operation::OmapCompare { assertions } => assertions.iter().all(|it| suits_omap(it.1)),
        Operation::Other { code, .. } => !REFUSED_IF_MALFORMED.contains(code),
        _ => true,
    }
}

/// An [`Operation::Other`] with one of these codes is malformed, and not just unknown.
const REFUSED_IF_MALFORMED: [u16; 19] = [
    CHECKSUM,
    CREATE,
    WRITE,
    WRITE_FULL,
    WRITE_SAME,
    APPEND,
    GET_XATTR,
    SET_XATTR,
    RM_XATTR,
    CMP_XATTR,
    OMAP_GET_KEYS,
    OMAP_GET_VALS,
    OMAP_GET_VALS_BY_KEYS,
    OMAP_SET_VALS,
    OMAP_RM_KEYS,
    OMAP_RM_KEY_RANGE,
    OMAP_CMP,
    CMP_EXT,
    PG_NLS,
];

fn has_whole_chunks(len: u64, chunk_len: u32) -> bool {
    chunk_len == 0 || (len > 0 && len.is_multiple_of(chunk_len.into()))
}

fn suits_omap(comparison: Comparison) -> bool {
    matches!(comparison, Comparison::Equal | Comparison::Less | Comparison::Greater)
}

#[cold]
fn refuse(
    header: &OpHeader,
    operation: Operation,
    perform: impl FnOnce(Operation) -> Result<Output, Errno>,
) -> Result<Output, Errno> {
    let checksum = checksum_of_range(header, ChecksumKind::Crc32c, 0);
    // Each arm gives the error of the first look, if that is one which wins.
    let earlier_error = match header.code {
        // A range past the end is answered before the algorithm and its seed are read.
        CHECKSUM if is_valid(&checksum) => match perform(checksum) {
            Ok(output) if output.data.is_empty() => return Ok(output),
            _ => None,
        },
        CREATE if header.flags & FLAG_EXCLUSIVE != 0 => {
            perform(Operation::Stat).ok().map(|_| Errno::EXISTS)
        }
        // The object is created first, and stays if the operation may fail.
        OMAP_SET_VALS if header.flags & FLAG_FAIL_OK != 0 => {
            perform(Operation::Create { exclusive: true }).err().filter(|it| *it != Errno::EXISTS)
        }
        OMAP_CMP => perform(valid_assertions(operation)).err(),
        OMAP_RM_KEYS | OMAP_RM_KEY_RANGE => perform(Operation::Stat).err(),
        CMP_XATTR => perform(Operation::GetXattr { name: Bytes::new() })
            .err()
            .filter(|errno| *errno == Errno::NO_ENTRY),
        // A store may count its calls to find each operation's flags, so it gets one here too.
        _ => perform(Operation::Stat).ok().and(None),
    };
    Err(earlier_error.unwrap_or(Errno::INVALID))
}

/// Returns the part of an `OMAP_CMP` that Ceph checks, in the order of the keys, before it comes to
/// a comparison that it does not have.
fn valid_assertions(operation: Operation) -> Operation {
    let input = operation.encode().input;
    let Ok(mut all) = omap_assertions(&input) else { return Operation::Stat };
    all.sort_by(|a, b| a.0.cmp(&b.0));
    let valid = all.into_iter().map_while(|(key, comparison, value)| {
        Some((key, comparison.filter(|it| suits_omap(*it))?, value))
    });
    Operation::OmapCompare { assertions: valid.collect() }
}
