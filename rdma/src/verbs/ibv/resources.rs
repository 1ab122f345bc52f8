//! The objects that all QPs of a device share: the PD, MR, completion channel, CQ and SRQ.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{self as ffi, ibv_access_flags};

use super::context::Context;
use super::mw::alloc_mw;
use super::object::Owned;
use crate::memory::{MemoryRegion, Sge};
use crate::verbs::{DeviceCaps, QueueSizes};

/// More outstanding READs than this gain nothing, and each takes memory on the card.
const MAX_RD_ATOMIC: i32 = 16;

const MW_TYPE_2_FLAGS: u32 =
    ffi::IBV_DEVICE_MEM_WINDOW_TYPE_2A | ffi::IBV_DEVICE_MEM_WINDOW_TYPE_2B;

/// The shared objects of one open device. Each QP and AH holds an `Arc` of this, and so is
/// destroyed first. The fields are declared in the order in which they must be destroyed.
pub(super) struct DeviceResources {
    pub(super) srq: Owned<ffi::ibv_srq>,
    pub(super) cq: Owned<ffi::ibv_cq>,
    pub(super) comp_channel: Owned<ffi::ibv_comp_channel>,
    pub(super) mr: Owned<ffi::ibv_mr>,
    pub(super) pd: Owned<ffi::ibv_pd>,
    pub(super) context: Context,
    _region: Arc<MemoryRegion>,
    lkey: u32,
    pub(super) caps: DeviceCaps,
}

impl DeviceResources {
    pub(super) fn new(
        context: Context,
        region: Arc<MemoryRegion>,
        sizes: QueueSizes,
    ) -> io::Result<Self> {
        let attr = context.query_device()?;
        if attr.max_srq == 0 {
            return Err(io::Error::other("it has no shared receive queues: use another card"));
        }
        if sizes.srq_max_wr > attr.max_srq_wr as u32 || sizes.cqe > attr.max_cqe as u32 {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        // SAFETY: the context is open, and the PD is dropped before it.
        let pd = unsafe { Owned::new(ffi::ibv_alloc_pd(context.as_ptr()), ffi::ibv_dealloc_pd) }?;
        let caps = probe_caps(&context, &pd, &attr);
        // The MR allows no remote access. A peer gets that only through a window, for one payload.
        let mut access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        if caps.memory_windows {
            access |= ibv_access_flags::IBV_ACCESS_MW_BIND;
        }
        let mut srq_attr = ffi::ibv_srq_init_attr {
            srq_context: null_mut(),
            attr: ffi::ibv_srq_attr { max_wr: sizes.srq_max_wr, max_sge: 1, srq_limit: 0 },
        };

        // SAFETY: each call gets live objects of this context, and is paired with its own
        // destructor. Locals drop in reverse order, so an early return also destroys them in a
        // valid order. `_region` keeps the mapping for as long as it is registered.
        unsafe {
            let (addr, length) = (region.base().cast(), region.size());
            let mr = ffi::ibv_reg_mr(pd.as_ptr(), addr, length, access.0 as i32);
            let mr = Owned::new(mr, ffi::ibv_dereg_mr)?;
            let comp_channel = ffi::ibv_create_comp_channel(context.as_ptr());
            let comp_channel = Owned::new(comp_channel, ffi::ibv_destroy_comp_channel)?;
            let (cqe, channel) = (sizes.cqe as i32, comp_channel.as_ptr());
            let cq = ffi::ibv_create_cq(context.as_ptr(), cqe, null_mut(), channel, 0);
            let cq = Owned::new(cq, ffi::ibv_destroy_cq)?;
            let srq = ffi::ibv_create_srq(pd.as_ptr(), &mut srq_attr);
            let srq = Owned::new(srq, ffi::ibv_destroy_srq)?;
            let lkey = (*mr.as_ptr()).lkey;
            Ok(Self { srq, cq, comp_channel, mr, pd, context, _region: region, lkey, caps })
        }
    }

    /// Adds the MR's lkey to `sge`.
    pub(super) fn ibv_sge(&self, sge: Sge) -> ffi::ibv_sge {
        ffi::ibv_sge { addr: sge.addr, length: sge.length, lkey: self.lkey }
    }
}

/// Finds out which optional features work on this device.
fn probe_caps(
    context: &Context,
    pd: &Owned<ffi::ibv_pd>,
    attr: &ffi::ibv_device_attr,
) -> DeviceCaps {
    let max_rd_atomic = attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom);
    DeviceCaps {
        // Some kernel drivers report windows that their provider cannot allocate, so one is tried.
        memory_windows: attr.device_cap_flags & MW_TYPE_2_FLAGS != 0
            && alloc_mw(context, pd).is_ok(),
        max_rd_atomic: max_rd_atomic.clamp(0, MAX_RD_ATOMIC) as u8,
    }
}
