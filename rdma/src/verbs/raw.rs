//! The traits that libibverbs and the tests' fake device implement.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::ah::{AddressHandle, AhAttr};
use super::attr::{DeviceAttr, QpConnectAttr, QpInitAttr, Retries};
use super::cm::{CmId, CmStep};
use super::port::{Interface, Port};
use super::wr::{SendWr, WorkCompletion};
use crate::memory::{MemoryRegion, Sge};

/// The RDMA devices of a host.
pub trait Verbs: Send + Sync + 'static {
    /// Lists every port of every device. This opens each device, and so is slow.
    ///
    /// # Errors
    /// Fails if the devices cannot be listed, or if there are some and none can be queried.
    /// `Unsupported` means that the kernel has no RDMA support.
    fn ports(&self) -> io::Result<Vec<Port>>;

    /// Describes the network interface that has this local address.
    fn interface(&self, ip: IpAddr) -> Interface;

    /// Returns how many bytes this process may pin in all, or `None` if it has no limit.
    fn memlock(&self) -> Option<usize>;

    /// Opens a device, registers `region` for local access, and creates the CQ and any SRQ.
    ///
    /// # Errors
    /// `OutOfMemory` means that a smaller region may succeed. Any other error means that the device
    /// cannot be used.
    fn open_device(
        &self,
        name: &str,
        region: Arc<MemoryRegion>,
        attr: DeviceAttr,
    ) -> io::Result<Arc<dyn RawDevice>>;
}

/// An open device with its PD, MR, CQ and SRQ.
///
/// # Safety
/// The safe wrappers rely on an implementation for all of these:
/// - The device touches memory only as posted WRs ask.
/// - Each WR completes at most once, with its own `wr_id`, and only when the device has finished
///   with its memory.
/// - The WRs of a QP's send queue, and of its receive queue, finish in the order of their posts.
/// - Each QP takes the SRQ's buffers in the order of their posts, and completes them in that order.
/// - The `byte_len` of a receive is no more than the length that was posted.
pub unsafe trait RawDevice: Send + Sync {
    /// Describes the device's ports, through the context that is already open.
    ///
    /// # Errors
    /// Fails if a query does, which says nothing about the ports.
    fn ports(&self) -> io::Result<Vec<Port>>;

    /// Creates a reliable connection (RC) QP with its memory windows, and moves it to INIT.
    ///
    /// # Errors
    /// Fails if `attr` exceeds the device's limits, or if the QP's queues exceed memlock.
    fn create_rc_qp(self: Arc<Self>, attr: QpInitAttr) -> io::Result<Box<dyn RawQp>>;

    /// Creates an unreliable datagram (UD) QP, and moves it to RTS.
    ///
    /// # Errors
    /// Fails like [`create_rc_qp`](Self::create_rc_qp), or with `Unsupported`.
    fn create_ud_qp(self: Arc<Self>, _attr: QpInitAttr) -> io::Result<Box<dyn RawQp>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Calls `ibv_create_ah`. On RoCE this resolves the peer's MAC address, and so can block.
    ///
    /// # Errors
    /// Fails if there is no path to the peer, or with `Unsupported`.
    fn create_ah(self: Arc<Self>, _attr: &AhAttr) -> io::Result<Arc<dyn AddressHandle>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Posts one buffer with `ibv_post_srq_recv`.
    ///
    /// # Errors
    /// Fails if the SRQ is full or the device has failed.
    ///
    /// # Safety
    /// Nothing else may touch `sge` until the WR completes or the device is dropped.
    unsafe fn post_srq_recv(&self, wr_id: u64, sge: Sge) -> io::Result<()>;

    /// Appends up to `max` completions to `out`, with `ibv_poll_cq`.
    ///
    /// # Errors
    /// An error means that the CQ can no longer be used.
    fn poll_cq(&self, out: &mut Vec<WorkCompletion>, max: usize) -> io::Result<()>;

    /// Arms the CQ with `ibv_req_notify_cq`, so that the next new completion raises one CQ event.
    ///
    /// # Errors
    /// An error means that the CQ can no longer be used.
    fn req_notify_cq(&self) -> io::Result<()>;

    /// Returns the completion channel's descriptor, which is readable while a CQ event waits.
    fn comp_channel_fd(&self) -> BorrowedFd<'_>;

    /// Returns the context's `async_fd`, which is readable while an asynchronous event waits.
    fn async_fd(&self) -> BorrowedFd<'_>;

    /// Takes and acknowledges one CQ event, if there is one. This never blocks.
    fn get_cq_event(&self);

    /// Takes and acknowledges the next asynchronous event, if there is one. This never blocks.
    fn get_async_event(&self) -> Option<AsyncEvent>;

    /// Returns whether the host still lists the device. Some drivers raise no event on removal.
    fn is_present(&self) -> bool;
}

/// A QP with its memory windows, all of which are destroyed on drop.
///
/// # Safety
/// An implementation must keep the promises of [`RawDevice`]. After the drop, none of the QP's WRs
/// or windows may touch memory.
pub unsafe trait RawQp: Send {
    /// Returns the QP number, which is unique among the device's live QPs.
    fn qpn(&self) -> u32;

    /// Returns the inline size that the device has granted.
    fn max_inline_data(&self) -> usize;

    /// Returns the initial rkey of each memory window.
    fn mw_rkeys(&self) -> Vec<u32>;

    /// Moves an RC QP from INIT through RTR to RTS. On RoCE this resolves the peer's MAC address,
    /// and so can block.
    ///
    /// # Errors
    /// Fails if there is no path to the peer, or if the device rejects an attribute.
    fn modify_to_rts(&mut self, attr: &QpConnectAttr) -> io::Result<()>;

    /// Gives the QP the attributes that rdma_cm has for this step. It can block like
    /// [`modify_to_rts`](Self::modify_to_rts).
    ///
    /// # Errors
    /// Fails if `id` is not ready for the step, or if the device rejects an attribute.
    fn modify_by_cm(&mut self, _id: &CmId, _step: CmStep, _retries: Retries) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes the QP's memory windows cover another device's region instead of its own. The QPs of a
    /// device share one registration of that region, which is charged to memlock again.
    ///
    /// # Errors
    /// Fails if the region cannot be registered.
    fn bind_windows_to(&mut self, region: &Arc<MemoryRegion>) -> io::Result<()>;

    /// Moves the QP to the error state, where every WR completes with `IBV_WC_WR_FLUSH_ERR`.
    ///
    /// # Errors
    /// Fails if the device has failed or has been removed.
    fn modify_to_error(&mut self) -> io::Result<()>;

    /// Posts a list of WRs with one `ibv_post_send`, and so with one doorbell.
    ///
    /// # Errors
    /// Fails if the send queue is full or a WR is invalid. Part of the list may have been posted.
    ///
    /// # Safety
    /// - Until a SEND has finished, nothing may write its bytes. An inline SEND needs its bytes
    ///   only during this call.
    /// - Until a READ has finished, nothing may touch its buffer.
    /// - Until a window's invalidation has finished, nothing may write the range that it covers.
    /// - The AH of a UD SEND must belong to this device, and must outlive the WR.
    unsafe fn post_send(&mut self, wrs: &[SendWr]) -> io::Result<()>;

    /// Posts one buffer to the QP's own receive queue, with `ibv_post_recv`.
    ///
    /// # Errors
    /// Fails if the receive queue is full, or if the QP uses the SRQ.
    ///
    /// # Safety
    /// Nothing else may touch `sge` until the WR completes or the QP is dropped.
    unsafe fn post_recv(&mut self, wr_id: u64, sge: Sge) -> io::Result<()>;
}

/// The kinds of `ibv_async_event` that the stack acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// A port went up or down, or its LID, one of its GIDs or its P_Key table changed.
    PortChanged,
    /// The QP with this number has had an error that no completion reports.
    QpFatal(u32),
    /// The QP with this number is in the error state, and will take no more buffers from the SRQ.
    QpLastWqeReached(u32),
    /// The device, its CQ or its SRQ has failed permanently.
    DeviceFatal,
}
