//! The parts of the encoding that `MOSDOp` and `MOSDOpReply` share.

use crate::{DecodeError, Message};

/// The version that Ceph has used for both messages since release 12, and the one that is sent.
pub(super) const VERSION: u16 = 8;

// These are Ceph's `CEPH_OSD_FLAG_*`.
pub(super) const FLAG_ACK: u32 = 0x01;
pub(super) const FLAG_ON_DISK: u32 = 0x04;
pub(super) const FLAG_READ: u32 = 0x10;
pub(super) const FLAG_WRITE: u32 = 0x20;
pub(super) const FLAG_BALANCE_READS: u32 = 0x100;
pub(super) const FLAG_PARALLEL_EXEC: u32 = 0x200;
pub(super) const FLAG_LOCALIZE_READS: u32 = 0x2000;
pub(super) const FLAG_PG_OP: u32 = 0x400;
pub(super) const FLAG_SKIP_RW_LOCKS: u32 = 0x1_0000;
pub(super) const FLAG_FLUSH: u32 = 0x4_0000;
pub(super) const FLAG_FULL_TRY: u32 = 0x80_0000;
pub(super) const FLAG_FULL_FORCE: u32 = 0x100_0000;
pub(super) const FLAG_RETURN_VEC: u32 = 0x400_0000;

/// A tracing context that says "not traced".
pub(super) const NO_TRACE: [u8; 24] = [0; 24];

/// Checks that a message has the type `kind`, and a version that can be read as [`VERSION`].
pub(super) fn check_header(
    message: &Message,
    kind: u16,
    what: &'static str,
) -> Result<(), DecodeError> {
    if message.kind != kind {
        Err(DecodeError::Invalid("the message is of another type"))
    } else if message.version < VERSION || message.compat_version > VERSION {
        Err(DecodeError::Version(what, message.version))
    } else {
        Ok(())
    }
}
