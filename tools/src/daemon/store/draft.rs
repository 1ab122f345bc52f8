//! [`Draft`]: one request's work on an object, which is kept or undone as a whole.

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Output};

use super::object::{Data, MAX_OBJECT_SIZE, Metadata, Object};
use super::object_data::BLOCK_SIZE;
use super::reads::{MAX_OMAP_ENTRIES, Reader};
use super::writes::Writer;

/// The most bytes that one request may fill or read through, beyond those that it carries or gets back.
pub(super) const MAX_WORK: u64 = 4 * MAX_OBJECT_SIZE;

/// The most bytes that the operations of one request may give back, since it can have thousands of
/// reads. This is the default `ms_max_message_size`, which the largest page of an omap needs.
const MAX_OUTPUT: u64 = 256 << 20;

/// Visiting one entry of a table takes about as long as copying this many bytes.
const ENTRY_WORK: u64 = 256;

/// Ceph's `CEPH_OSD_OP_FLAG_FAILOK`.
const FAIL_OK: u32 = 2;

struct Draft<D, F, I> {
    writer: Writer<D, F>,
    /// The object as it was, if it existed. This is `None` if the request writes in place.
    original: Option<Option<Object<D>>>,
    /// The flags of each operation that is still to come.
    flags: I,
    /// Each of these is `None` once it has run out. All later operations then fail before they do any work, even if
    /// the earlier one was allowed to fail.
    work_left: Option<u64>,
    output_left: Option<u64>,
}

/// Runs a request on an object that may be missing. `reserve` makes room for the object to cost this
/// many bytes.
#[inline]
pub(super) fn run(
    op: &OsdOp,
    object: &mut Option<Object<impl Data>>,
    reserve: impl FnMut(u64) -> Result<(), Errno>,
) -> OsdOpReply {
    let existed = object.is_some();
    let mut draft = Draft {
        original: op.may_need_undo(existed).then(|| object.clone()),
        writer: Writer::new(object.take(), reserve),
        flags: op.operation_flags(),
        work_left: Some(MAX_WORK),
        output_left: Some(MAX_OUTPUT),
    };
    let reply = OsdOpReply::performing(op, |operation| {
        // An operation that is allowed to fail may have written too.
        let output = draft.perform(operation).unwrap_or_else(|it| Output::default().with_error(it));
        Ok(output.with_changes(draft.has_changes()))
    });
    *object = match draft.original {
        Some(original) if !reply.has_changes() => original,
        _ => draft.writer.exists.then_some(draft.writer.object),
    };
    reply
}

impl<D: Data, F: FnMut(u64) -> Result<(), Errno>, I: Iterator<Item = u32>> Draft<D, F, I> {
    #[inline]
    fn perform(&mut self, operation: Operation) -> Result<Output, Errno> {
        let may_fail = self.flags.next().is_some_and(|flags| flags & FAIL_OK != 0);
        spend(&mut self.output_left, 0)?;
        let (object, original) =
            (&self.writer.object, self.original.as_ref().and_then(Option::as_ref));
        spend(&mut self.work_left, work_of(&operation, object, original.unwrap_or(object)))?;
        let Some(read) = self.writer.perform(operation, may_fail)? else {
            return Ok(Output::default());
        };
        let Writer { object, exists, .. } = &self.writer;
        let stored = self.original.as_ref().map_or(exists.then_some(object), Option::as_ref);
        let output = Reader { object, exists: *exists, stored, may_fail }.perform(read)?;
        spend(&mut self.output_left, output.payload().len() as u64)?;
        Ok(output)
    }

    fn has_changes(&self) -> bool {
        // Creating an object and removing it again leaves nothing.
        self.writer.has_written && (self.writer.exists || !matches!(self.original, Some(None)))
    }
}

fn spend(left: &mut Option<u64>, bytes: u64) -> Result<(), Errno> {
    *left = left.and_then(|left| left.checked_sub(bytes));
    left.map(drop).ok_or(Errno::TOO_LARGE)
}

/// Returns at most how many bytes an operation touches that are neither its input nor its output. A read sees the
/// tables of `stored`, which is the object before the request's writes.
#[inline]
fn work_of<D: Data>(operation: &Operation, object: &Object<D>, stored: &Object<D>) -> u64 {
    use Operation::*;
    let (size, Metadata { xattrs, omap, .. }) = (object.size(), stored.metadata());
    match operation {
        Checksum { len: 0, .. } => size,
        Checksum { len, .. } => size.min(*len),
        Write { truncation: Some(it), .. } if it.sequence > object.truncations.max(1) => {
            2 * BLOCK_SIZE as u64
        }
        Write { offset, .. } => object.data.work_at(*offset),
        Append { .. } => object.data.work_at(size),
        Zero { offset, len } => size.min(*len) + object.data.work_at(*offset),
        WriteSame { offset, len, .. } => MAX_OBJECT_SIZE.min(*len) + object.data.work_at(*offset),
        Truncate { .. } | TrimTruncate { .. } => BLOCK_SIZE as u64,
        CompareXattr { .. } => xattrs.cost_of_any(1),
        GetXattrs => ENTRY_WORK * xattrs.entries.size() as u64,
        OmapGetKeys { max, .. } | OmapGetValues { max, .. } => {
            ENTRY_WORK * MAX_OMAP_ENTRIES.min(*max).min(omap.entries.size() as u64)
        }
        _ => 0,
    }
}
