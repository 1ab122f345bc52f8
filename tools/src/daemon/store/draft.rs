//! [`Draft`]: one request's work on an object, which is kept or undone as a whole.

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Output};

use super::object::{MAX_OBJECT_SIZE, Object};
use super::reads::Reader;
use super::writes::Writer;

/// The most bytes that one request may fill or read through, beyond those that it carries or gets back.
const MAX_WORK: u64 = 4 * MAX_OBJECT_SIZE;

/// The most bytes that the operations of one request may give back, since it can have thousands of
/// reads. This is the default `ms_max_message_size`, which the largest page of an omap needs.
const MAX_OUTPUT: u64 = 256 << 20;

/// Ceph's `CEPH_OSD_OP_FLAG_FAILOK`.
const FAIL_OK: u32 = 2;

struct Draft<F, I> {
    writer: Writer<F>,
    /// The object as it was, if it existed. This is `None` if the request writes in place.
    original: Option<Option<Object>>,
    /// The flags of each operation that is still to come.
    flags: I,
    work_left: u64,
    output_left: u64,
}

/// Runs a request on an object that may be missing. `reserve` makes room for the object to cost this
/// many bytes.
#[inline]
pub(super) fn run(
    op: &OsdOp,
    object: &mut Option<Object>,
    reserve: impl FnMut(u64) -> Result<(), Errno>,
) -> OsdOpReply {
    let existed = object.is_some();
    let mut draft = Draft {
        original: op.may_need_undo(existed).then(|| object.clone()),
        writer: Writer::new(object.take(), reserve),
        flags: op.operation_flags(),
        work_left: MAX_WORK,
        output_left: MAX_OUTPUT,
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

impl<F: FnMut(u64) -> Result<(), Errno>, I: Iterator<Item = u32>> Draft<F, I> {
    #[inline]
    fn perform(&mut self, operation: Operation) -> Result<Output, Errno> {
        let may_fail = self.flags.next().is_some_and(|flags| flags & FAIL_OK != 0);
        spend(&mut self.work_left, work_of(&operation, &self.writer.object))?;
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

fn spend(left: &mut u64, bytes: u64) -> Result<(), Errno> {
    left.checked_sub(bytes).map(|rest| *left = rest).ok_or(Errno::TOO_LARGE)
}

/// Returns at most how many bytes an operation touches that are neither its input nor its output.
fn work_of(operation: &Operation, object: &Object) -> u64 {
    match operation {
        Operation::Checksum { len: 0, .. } => object.size(),
        Operation::Checksum { len, .. } | Operation::Zero { len, .. } => object.size().min(*len),
        Operation::WriteSame { len, .. } => MAX_OBJECT_SIZE.min(*len),
        _ => 0,
    }
}
