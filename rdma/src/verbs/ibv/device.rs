//! [`RawDevice`] on libibverbs: posting to the SRQ, polling the CQ, and reading events.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{self as ffi, ibv_wc_status};

use super::ah::IbvAh;
use super::context::Context;
use super::object::{check, provider_op};
use super::ports::query_ports;
use super::qp::IbvQp;
use super::resources::DeviceResources;
use crate::memory::{MemoryRegion, Sge};
use crate::verbs::{
    AddressHandle, AhAttr, AsyncEvent, DeviceAttr, Port, QpInitAttr, RawDevice, RawQp, WcError,
    WorkCompletion,
};

/// The length of the array on the stack that one `ibv_poll_cq` fills.
const MAX_POLL_ENTRIES: usize = 64;

pub(super) struct IbvDevice {
    resources: Arc<DeviceResources>,
}

impl IbvDevice {
    pub(super) fn new(
        context: Context,
        region: Arc<MemoryRegion>,
        attr: DeviceAttr,
    ) -> io::Result<Self> {
        let device = Self { resources: Arc::new(DeviceResources::new(context, region, attr)?) };
        // One thread serves several devices, so reading an event must never block.
        for fd in [device.comp_channel_fd(), device.async_fd()] {
            rustix::io::ioctl_fionbio(fd, true)?;
        }
        Ok(device)
    }
}

// SAFETY: the verbs specification promises all that the trait asks.
unsafe impl RawDevice for IbvDevice {
    fn ports(&self) -> io::Result<Vec<Port>> {
        query_ports(&self.resources.context)
    }

    fn create_rc_qp(self: Arc<Self>, attr: QpInitAttr) -> io::Result<Box<dyn RawQp>> {
        Ok(Box::new(IbvQp::new_rc(self.resources.clone(), attr)?))
    }

    fn create_ud_qp(self: Arc<Self>, attr: QpInitAttr) -> io::Result<Box<dyn RawQp>> {
        Ok(Box::new(IbvQp::new_ud(self.resources.clone(), attr)?))
    }

    fn create_ah(self: Arc<Self>, attr: &AhAttr) -> io::Result<Arc<dyn AddressHandle>> {
        Ok(Arc::new(IbvAh::new(self.resources.clone(), attr)?))
    }

    unsafe fn post_srq_recv(&self, wr_id: u64, sge: Sge) -> io::Result<()> {
        let mut sge = self.resources.ibv_sge(sge);
        let mut wr = ffi::ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        let post_srq_recv = provider_op(self.resources.context.ops().post_srq_recv)?;
        // SAFETY: the provider copies the WR, and the caller guarantees the buffer.
        check(unsafe { post_srq_recv(self.resources.srq()?, &mut wr, &mut null_mut()) })
    }

    fn poll_cq(&self, out: &mut Vec<WorkCompletion>, max: usize) -> io::Result<()> {
        // The array is zeroed, because a provider fills only some fields of a failed completion.
        let mut wcs = [ffi::ibv_wc::default(); MAX_POLL_ENTRIES];
        let poll_cq = provider_op(self.resources.context.ops().poll_cq)?;
        let num_entries = max.min(MAX_POLL_ENTRIES) as i32;
        // SAFETY: the array has room for `num_entries` completions.
        let count = unsafe { poll_cq(self.resources.cq.as_ptr(), num_entries, wcs.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("ibv_poll_cq failed"))?;
        out.extend(wcs.iter().take(count).map(to_work_completion));
        Ok(())
    }

    fn req_notify_cq(&self) -> io::Result<()> {
        let req_notify_cq = provider_op(self.resources.context.ops().req_notify_cq)?;
        // SAFETY: the CQ is alive.
        check(unsafe { req_notify_cq(self.resources.cq.as_ptr(), 0) })
    }

    fn comp_channel_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed, which the borrow prevents.
        unsafe { BorrowedFd::borrow_raw((*self.resources.comp_channel.as_ptr()).fd) }
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the context is closed, which the borrow prevents.
        unsafe { BorrowedFd::borrow_raw((*self.resources.context.as_ptr()).async_fd) }
    }

    fn get_cq_event(&self) {
        let (channel, mut cq) = (self.resources.comp_channel.as_ptr(), null_mut());
        // SAFETY: the channel is alive, and a successful call sets `cq`.
        unsafe {
            if ffi::ibv_get_cq_event(channel, &mut cq, &mut null_mut()) == 0 {
                // `ibv_destroy_cq` waits for unacknowledged events, so none is left pending.
                ffi::ibv_ack_cq_events(cq, 1);
            }
        }
    }

    fn get_async_event(&self) -> Option<AsyncEvent> {
        let context = self.resources.context.as_ptr();
        // The loop skips the kinds of event that the stack does not act on.
        loop {
            let mut raw = MaybeUninit::zeroed();
            // SAFETY: a successful call fills the event. The object that the event names cannot be
            // destroyed until the acknowledgement, which comes last.
            let event = unsafe {
                if ffi::ibv_get_async_event(context, raw.as_mut_ptr()) != 0 {
                    let is_empty = io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
                    return (!is_empty).then_some(AsyncEvent::DeviceFatal);
                }
                let event = to_async_event(raw.assume_init_ref());
                ffi::ibv_ack_async_event(raw.as_mut_ptr());
                event
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn is_present(&self) -> bool {
        // A container may hide sysfs altogether, which says nothing about the device.
        let path = self.resources.context.sysfs_path();
        path.exists() || !path.parent().is_some_and(|class| class.exists())
    }
}

fn to_work_completion(wc: &ffi::ibv_wc) -> WorkCompletion {
    let has_imm_data = wc.wc_flags.0 & ffi::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
    WorkCompletion {
        wr_id: wc.wr_id(),
        qpn: wc.qp_num,
        byte_len: wc.len() as u32,
        imm_data: has_imm_data.then(|| u32::from_be(wc.imm_data)),
        error: wc.error().map(|(status, _vendor_err)| match status {
            ibv_wc_status::IBV_WC_WR_FLUSH_ERR => WcError::WrFlush,
            ibv_wc_status::IBV_WC_RETRY_EXC_ERR => WcError::RetryExceeded,
            ibv_wc_status::IBV_WC_RNR_RETRY_EXC_ERR => WcError::RnrRetryExceeded,
            ibv_wc_status::IBV_WC_REM_ACCESS_ERR => WcError::RemoteAccess,
            ibv_wc_status::IBV_WC_LOC_LEN_ERR => WcError::LocalLength,
            other => WcError::Other(other),
        }),
    }
}

/// # Safety
/// The event must not have been acknowledged yet.
unsafe fn to_async_event(raw: &ffi::ibv_async_event) -> Option<AsyncEvent> {
    // SAFETY: the closure is called only for the events whose element is a QP.
    let qpn = || unsafe { (*raw.element.qp).qp_num };
    Some(match raw.event_type {
        ffi::IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::QpLastWqeReached(qpn()),
        ffi::IBV_EVENT_QP_FATAL | ffi::IBV_EVENT_QP_REQ_ERR | ffi::IBV_EVENT_QP_ACCESS_ERR => {
            AsyncEvent::QpFatal(qpn())
        }
        ffi::IBV_EVENT_PORT_ACTIVE
        | ffi::IBV_EVENT_PORT_ERR
        | ffi::IBV_EVENT_GID_CHANGE
        | ffi::IBV_EVENT_PKEY_CHANGE
        | ffi::IBV_EVENT_LID_CHANGE => AsyncEvent::PortChanged,
        ffi::IBV_EVENT_DEVICE_FATAL | ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_SRQ_ERR => {
            AsyncEvent::DeviceFatal
        }
        _ => return None,
    })
}
