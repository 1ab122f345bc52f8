//! The objects that all QPs of a device share: the PD, MR, completion channel, CQ and SRQ.

use std::io;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use ibverbs_sys::{self as ffi, ibv_access_flags};
use parking_lot::Mutex;

use super::context::Context;
use super::mr::Mr;
use super::object::Owned;
use crate::memory::{MemoryRegion, Sge};
use crate::verbs::DeviceAttr;

/// The shared objects of one open device. Each QP and AH holds an `Arc` of this, and so is
/// destroyed first. The fields are declared in the order in which they must be destroyed.
pub(super) struct DeviceResources {
    srq: Option<Owned<ffi::ibv_srq>>,
    pub(super) cq: Owned<ffi::ibv_cq>,
    pub(super) comp_channel: Owned<ffi::ibv_comp_channel>,
    pub(super) mr: Arc<Mr>,
    /// The registrations of other devices' regions, each of which ends with its last QP.
    other_mrs: Mutex<Vec<Weak<Mr>>>,
    pub(super) pd: Owned<ffi::ibv_pd>,
    pub(super) context: Context,
    access: ibv_access_flags,
    lkey: u32,
}

impl DeviceResources {
    pub(super) fn new(
        context: Context,
        region: Arc<MemoryRegion>,
        attr: DeviceAttr,
    ) -> io::Result<Self> {
        let mut access = ibv_access_flags(0);
        if attr.memory_windows {
            access |= ibv_access_flags::IBV_ACCESS_MW_BIND;
        }
        if attr.relaxed_ordering {
            access |= ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING;
        }
        let pd = context.alloc_pd()?;
        let mr = Arc::new(Mr::new(&pd, region, access)?);
        let mut srq_attr = ffi::ibv_srq_init_attr {
            srq_context: null_mut(),
            attr: ffi::ibv_srq_attr { max_wr: attr.srq_max_wr, max_sge: 1, srq_limit: 0 },
        };

        // SAFETY: each call gets live objects of this context, and is paired with its own
        // destructor. Locals drop in reverse order, so an early return also destroys them in a
        // valid order.
        unsafe {
            let comp_channel = ffi::ibv_create_comp_channel(context.as_ptr());
            let comp_channel = Owned::new(comp_channel, ffi::ibv_destroy_comp_channel)?;
            let vector = attr.comp_vector % (*context.as_ptr()).num_comp_vectors.max(1) as u32;
            let (cqe, channel) = (attr.cqe as i32, comp_channel.as_ptr());
            let cq = ffi::ibv_create_cq(context.as_ptr(), cqe, null_mut(), channel, vector as i32);
            let cq = Owned::new(cq, ffi::ibv_destroy_cq)?;
            let create_srq = || {
                Owned::new(ffi::ibv_create_srq(pd.as_ptr(), &mut srq_attr), ffi::ibv_destroy_srq)
            };
            let srq = (attr.srq_max_wr > 0).then(create_srq).transpose()?;
            let (lkey, other_mrs) = ((*mr.raw.as_ptr()).lkey, Mutex::default());
            Ok(Self { srq, cq, comp_channel, mr, other_mrs, pd, context, access, lkey })
        }
    }

    pub(super) fn srq(&self) -> io::Result<*mut ffi::ibv_srq> {
        self.srq.as_ref().map(Owned::as_ptr).ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Returns this device's registration of `region`, and makes one if there is none.
    pub(super) fn mr_of(&self, region: &Arc<MemoryRegion>) -> io::Result<Arc<Mr>> {
        let mut others = self.other_mrs.lock();
        others.retain(|mr| mr.strong_count() > 0);
        let mut all = others.iter().filter_map(Weak::upgrade).chain([self.mr.clone()]);
        if let Some(mr) = all.find(|mr| Arc::ptr_eq(&mr.region, region)) {
            return Ok(mr);
        }
        let mr = Arc::new(Mr::new(&self.pd, region.clone(), self.access)?);
        others.push(Arc::downgrade(&mr));
        Ok(mr)
    }

    /// Adds the MR's lkey to `sge`.
    pub(super) fn ibv_sge(&self, sge: Sge) -> ffi::ibv_sge {
        ffi::ibv_sge { addr: sge.addr, length: sge.length, lkey: self.lkey }
    }
}
