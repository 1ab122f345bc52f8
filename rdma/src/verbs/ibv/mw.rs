//! The allocation of type 2 memory windows.

use std::io;

use ibverbs_sys as ffi;

use super::context::Context;
use super::object::{Owned, provider_op};

/// Calls `ibv_alloc_mw` for a type 2 window, which must be dropped before `pd`.
pub(super) fn alloc_mw(
    context: &Context,
    pd: &Owned<ffi::ibv_pd>,
) -> io::Result<Owned<ffi::ibv_mw>> {
    let alloc = provider_op(context.ops().alloc_mw)?;
    let dealloc = provider_op(context.ops().dealloc_mw)?;
    // SAFETY: the PD is alive, and belongs to this context.
    unsafe { Owned::new(alloc(pd.as_ptr(), ffi::IBV_MW_TYPE_2), dealloc) }
}
