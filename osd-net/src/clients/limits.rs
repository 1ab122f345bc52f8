//! Refuses a request that no OSD would take, or that needs what the service lacks.

use osd_net_msgr::log_limited;

use crate::config::Config;
use crate::messages::{Errno, Operation, OsdOp};
use crate::pgs::Support;

/// Checks the names, in the order of Ceph's `do_op`.
#[inline]
pub(super) fn check_names(op: &OsdOp, Config { options, .. }: &Config) -> Result<(), Errno> {
    let name_len = op.object().len().max(op.locator_key().len()) as u64;
    let is_too_long = name_len > options.osd_max_object_name_len.0
        || op.namespace().len() as u64 > options.osd_max_object_namespace_len.0;
    match (is_too_long, op.object().is_empty()) {
        (false, false) => Ok(()),
        _ if op.is_listing() => Ok(()),
        (true, _) => Err(Errno::NAME_TOO_LONG),
        (false, true) => Err(Errno::INVALID),
    }
}

#[inline]
pub(super) fn check_write_size(op: &OsdOp, config: &Config) -> Result<(), Errno> {
    let limit = config.options.osd_max_write_size.0 << 20;
    let is_too_large = op.is_admitted_as_write && limit > 0 && op.data_len() as u64 > limit;
    if is_too_large { Err(Errno::MESSAGE_TOO_LONG) } else { Ok(()) }
}

/// A snapshot that a client manages belongs to one image, and shows only in that image's requests. Those
/// fail, which rbd survives, and the rest of the pool goes on.
#[inline]
pub(super) fn check_snapshots(op: &OsdOp, support: Support) -> Result<(), Errno> {
    let keeps_old_state = op.is_admitted_as_write && !op.snap_context().snapshots.is_empty();
    if support.snapshots || !(keeps_old_state || op.snapshot().is_some()) {
        return Ok(());
    }
    log_limited!(
        WARN,
        "a request in pool {} needs snapshots, which this OSD does not support",
        op.pool()
    );
    Err(Errno::NOT_SUPPORTED)
}

/// Returns whether the request may make its object's data longer. Attributes and omaps do not count
/// towards a full pool, so that rbd and RGW can keep their books while they free it.
pub(super) fn writes_data(op: &OsdOp) -> bool {
    op.operations().any(|operation| match operation {
        Operation::Write { data, .. }
        | Operation::WriteFull { data }
        | Operation::Append { data } => !data.is_empty(),
        Operation::WriteSame { len, .. } => len > 0,
        _ => false,
    })
}

/// Returns whether the request reads or writes a CephFS file, and so names the file's latest truncation.
pub(super) fn is_file_io(op: &OsdOp) -> bool {
    op.operations().any(|operation| match operation {
        Operation::Read { truncation, .. }
        | Operation::SparseRead { truncation, .. }
        | Operation::Write { truncation, .. } => truncation.is_some(),
        _ => false,
    })
}

/// Returns whether the request removes its object, or all of its data. A write that waits for room
/// then has no effect that could last.
pub(super) fn frees_room(op: &OsdOp) -> bool {
    op.operations().any(|it| matches!(it, Operation::Delete | Operation::Truncate { size: 0, .. }))
}
