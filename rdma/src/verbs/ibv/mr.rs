//! The registration of a [`MemoryRegion`].

use std::io;
use std::sync::Arc;

use ibverbs_sys::{self as ffi, ibv_access_flags};

use super::object::Owned;
use crate::memory::MemoryRegion;

/// An `ibv_mr`, which allows no remote access. A peer gets that only through a window, for one payload.
pub(super) struct Mr {
    pub(super) raw: Owned<ffi::ibv_mr>,
    pub(super) region: Arc<MemoryRegion>,
}

impl Mr {
    /// Registers `region` for local writes and `access`. The result must be dropped before `pd`.
    pub(super) fn new(
        pd: &Owned<ffi::ibv_pd>,
        region: Arc<MemoryRegion>,
        access: ibv_access_flags,
    ) -> io::Result<Self> {
        let access = (access | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).0;
        let (addr, length) = (region.base(), region.size());
        // Unlike `ibv_reg_mr`, this call drops relaxed ordering on a kernel that lacks it.
        // SAFETY: the PD is alive, and `region` keeps the mapping for as long as it is registered.
        let raw = unsafe {
            let mr =
                ffi::ibv_reg_mr_iova2(pd.as_ptr(), addr.cast(), length, addr.addr() as u64, access);
            Owned::new(mr, ffi::ibv_dereg_mr)
        }?;
        Ok(Self { raw, region })
    }
}
