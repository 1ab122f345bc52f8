//! The error numbers that an `MOSDOpReply` carries.

use std::{fmt, io};

/// The reason why an operation failed: a positive error number, with the values of Linux on x86.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Errno(pub i32);

impl Errno {
    /// `EPERM`: the client's capabilities do not allow the request.
    pub const NOT_PERMITTED: Self = Self(1);
    /// `ENOENT`: there is no such object or pool.
    pub const NO_ENTRY: Self = Self(2);
    /// `EIO`: the store has failed, or the pool has the flag `eio`.
    pub const IO: Self = Self(5);
    /// `EAGAIN`: the client should send the request again.
    pub const TRY_AGAIN: Self = Self(11);
    /// `EBUSY`: too many commands are waiting.
    pub(crate) const BUSY: Self = Self(16);
    /// `EEXIST`: the object exists already.
    pub const EXISTS: Self = Self(17);
    /// `EINVAL`: the request makes no sense.
    pub const INVALID: Self = Self(22);
    /// `EFBIG`: the object or the reply would be too large.
    pub const TOO_LARGE: Self = Self(27);
    /// `ENOSPC`: the store is full.
    pub const NO_SPACE: Self = Self(28);
    /// `ERANGE`: the object's version is above the asserted one.
    pub const OUT_OF_RANGE: Self = Self(34);
    /// `ENAMETOOLONG`: a name is longer than the store takes.
    pub const NAME_TOO_LONG: Self = Self(36);
    /// `ENODATA`: the object has no such attribute.
    pub const NO_DATA: Self = Self(61);
    /// `EOVERFLOW`: the object's version is below the asserted one, or a write has too much output.
    pub const OVERFLOW: Self = Self(75);
    /// `EMSGSIZE`: the request has more data than the OSD takes at once.
    pub const MESSAGE_TOO_LONG: Self = Self(90);
    /// `EOPNOTSUPP`: this OSD does not implement the operation.
    pub const NOT_SUPPORTED: Self = Self(95);
    /// `ESHUTDOWN`, which Ceph calls `EBLOCKLISTED`: the OSD map has the client on its blocklist.
    pub const BLOCKLISTED: Self = Self(108);
    /// `ETIMEDOUT`: a request has had no reply by its deadline, or a watcher has not answered.
    pub const TIMED_OUT: Self = Self(110);
    /// `EHOSTDOWN`: an OSD that must have a copy cannot be reached.
    pub const HOST_DOWN: Self = Self(112);
    /// `EDQUOT`: the pool has reached its quota.
    pub const OVER_QUOTA: Self = Self(122);
    /// `ECANCELED`: a comparison does not hold.
    pub const CANCELED: Self = Self(125);

    /// Returns the error of a comparison of data whose first difference is this far into the range.
    pub fn mismatch_at(offset: usize) -> Self {
        // Ceph adds the offset to the highest error number that Linux allows.
        Self(i32::try_from(offset).unwrap_or(i32::MAX).saturating_add(4095))
    }

    /// Converts a result from the wire, where errors are negative.
    pub(super) fn check(result: i32) -> Result<(), Self> {
        if result < 0 { Err(Self(result.saturating_neg())) } else { Ok(()) }
    }

    /// Converts to a result for the wire. That is negative even if the number is 0 or below.
    pub(crate) fn to_result(self) -> i32 {
        -self.0.saturating_abs().max(1)
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Errno({self})")
    }
}

impl std::error::Error for Errno {}
