//! The verbs traits, implemented on the fake fabric. Each call is checked as a real card would
//! check it. A posted WR is only queued here, and the fabric's thread executes it.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use osd_net_rdma::memory::{MemoryRegion, Sge};
use osd_net_rdma::verbs::{
    AsyncEvent, DeviceAttr, Interface, Port, QpConnectAttr, QpInitAttr, RawDevice, RawQp, SendOp,
    SendWr, Verbs, WorkCompletion,
};

use super::card::{Card, Inline};
use super::dma;
use super::memlock::{Memlock, Pinned};
use super::objects::{DeviceState, EventFds, MemoryWindow, PostedSend, QpState, RecvWr};
use super::shared::SharedState;
use super::state::State;
use crate::wait::until;

const CQE_BYTES: usize = 64;

/// The cards of one host, which a dispatcher uses in place of libibverbs.
pub struct FakeHost {
    pub(super) shared: Arc<SharedState>,
    pub(super) cards: Vec<Card>,
    pub(super) memlock: Arc<Memlock>,
}

impl FakeHost {
    /// Limits what all of the host's cards may pin together.
    pub fn with_memlock(self, bytes: usize) -> Self {
        Self { memlock: Arc::new(Memlock::new(bytes)), ..self }
    }
}

impl Verbs for FakeHost {
    fn ports(&self) -> io::Result<Vec<Port>> {
        let state = self.shared.lock();
        let is_listed = |card: &&Card| {
            !state.removed_cards.contains(card.name)
                && state.faults.unlisted_card != Some(card.name)
        };
        Ok(self
            .cards
            .iter()
            .filter(is_listed)
            .map(|it| it.port(!state.down_cards.contains(it.name)))
            .collect())
    }

    fn interface(&self, _: IpAddr) -> Interface {
        Interface::default()
    }

    fn memlock(&self) -> Option<usize> {
        self.memlock.limit
    }

    fn open_device(
        &self,
        name: &str,
        region: Arc<MemoryRegion>,
        attr: DeviceAttr,
    ) -> io::Result<Arc<dyn RawDevice>> {
        let card =
            *self.cards.iter().find(|it| it.name == name && it.opens).ok_or(ErrorKind::NotFound)?;
        let _pinned = self.memlock.pin(region.size() + attr.cqe as usize * CQE_BYTES)?;
        let fds = Arc::new(EventFds::new()?);
        let mut state = self.shared.lock();
        let fits = attr.srq_max_wr <= card.caps.max_srq_wr && attr.cqe <= card.caps.max_cqe;
        require(&mut state, fits, "the SRQ or the CQ is longer than the card allows")?;
        let id = state.next_id();
        state.devices.insert(id, DeviceState::new(card, region, attr, fds.clone()));
        let (shared, memlock) = (self.shared.clone(), self.memlock.clone());
        Ok(Arc::new(FakeDevice { shared, id, card, fds, memlock, _pinned }))
    }
}

/// Records `violation` and returns `EINVAL`'s kind of error, unless `condition` is true.
fn require(state: &mut State, condition: bool, violation: &str) -> io::Result<()> {
    if state.check(condition, violation) { Ok(()) } else { Err(ErrorKind::InvalidInput.into()) }
}

struct FakeDevice {
    shared: Arc<SharedState>,
    /// The device's key in `State::devices`.
    id: u32,
    card: Card,
    fds: Arc<EventFds>,
    memlock: Arc<Memlock>,
    _pinned: Pinned,
}

impl FakeDevice {
    fn require_registered(&self, state: &mut State, sge: Sge) -> io::Result<()> {
        let is_registered = sge.length == 0 || state.device(self.id).region.contains(sge);
        require(state, is_registered, "a WR names memory outside the MR")
    }
}

// SAFETY: `State` touches a WR's memory only between the post and the completion, and executes each
// send queue in order.
unsafe impl RawDevice for FakeDevice {
    fn ports(&self) -> io::Result<Vec<Port>> {
        Ok(vec![self.card.port(!self.shared.lock().down_cards.contains(self.card.name))])
    }

    fn create_rc_qp(self: Arc<Self>, attr: QpInitAttr) -> io::Result<Box<dyn RawQp>> {
        let mut state = self.shared.lock();
        if state.faults.fail_create_qp {
            return Err(ErrorKind::OutOfMemory.into());
        }
        let max_inline_data = match self.card.inline {
            Inline::RefusesAbove(limit) if attr.max_inline_data > limit => {
                return Err(ErrorKind::InvalidInput.into());
            }
            Inline::RefusesAbove(limit) => limit,
            Inline::ClampsTo(limit) => attr.max_inline_data.min(limit),
            Inline::Ignores => 0,
        } as usize;
        let _pinned = self.memlock.pin(self.card.qp_bytes)?;
        let has_queue = attr.max_recv_wr > 0 || state.device(self.id).attr.srq_max_wr > 0;
        require(&mut state, has_queue, "a QP needs an SRQ, and the device has none")?;
        let fits = attr.max_send_wr.max(attr.max_recv_wr) <= self.card.caps.max_qp_wr;
        require(&mut state, fits, "a QP's queue is longer than the card allows")?;
        let has_mws = self.card.caps.memory_windows || attr.mw_count == 0;
        require(&mut state, has_mws, "this card has no memory windows")?;
        // The low 8 bits of an rkey are left for each bind to change.
        let mws = (0..attr.mw_count)
            .map(|_| MemoryWindow { rkey: state.next_id() << 8, range: None })
            .collect();
        let qpn = state.next_id();
        state.qps.insert(qpn, QpState::new(self.id, attr, mws));
        drop(state);
        Ok(Box::new(FakeQp { device: self, qpn, max_inline_data, _pinned }))
    }

    unsafe fn post_srq_recv(&self, wr_id: u64, sge: Sge) -> io::Result<()> {
        self.shared.update(|state| {
            self.require_registered(state, sge)?;
            let device = state.device(self.id);
            device.srq.push_back(RecvWr { wr_id, sge });
            let fits = device.srq.len() <= device.attr.srq_max_wr as usize;
            require(state, fits, "the SRQ overflowed")
        })
    }

    fn poll_cq(&self, out: &mut Vec<WorkCompletion>, max: usize) -> io::Result<()> {
        if self.card.hides_flushes {
            self.shared.update(|state| {
                state
                    .qps
                    .values_mut()
                    .filter(|qp| qp.device_id == self.id)
                    .for_each(|qp| qp.is_polled = true);
            });
        }
        let mut state = self.shared.lock();
        for _ in 0..max {
            let Some(cqe) = state.device(self.id).cq.pop_front() else { break };
            state.qp(cqe.wc.qpn).sq_entries_used -= cqe.sq_entries_freed;
            out.push(cqe.wc);
        }
        Ok(())
    }

    fn req_notify_cq(&self) -> io::Result<()> {
        self.shared.lock().device(self.id).is_armed = true;
        Ok(())
    }

    fn comp_channel_fd(&self) -> BorrowedFd<'_> {
        self.fds.comp_channel.as_fd()
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        self.fds.async_fd.as_fd()
    }

    fn get_cq_event(&self) {
        let _ = rustix::io::read(&self.fds.comp_channel, &mut [0; 8]);
    }

    fn get_async_event(&self) -> Option<AsyncEvent> {
        let mut state = self.shared.lock();
        let _ = rustix::io::read(&self.fds.async_fd, &mut [0; 8]);
        state.device(self.id).async_events.pop_front()
    }

    fn is_present(&self) -> bool {
        !self.shared.lock().removed_cards.contains(self.card.name)
    }
}

impl Drop for FakeDevice {
    fn drop(&mut self) {
        self.shared.lock().devices.remove(&self.id);
    }
}

struct FakeQp {
    device: Arc<FakeDevice>,
    qpn: u32,
    max_inline_data: usize,
    _pinned: Pinned,
}

impl FakeQp {
    /// Checks one WR, and adds it to the send queue.
    ///
    /// # Safety
    /// The bytes of an inline SEND must be readable during the call.
    unsafe fn enqueue(&self, state: &mut State, wr: SendWr) -> io::Result<()> {
        let qp = state.qp(self.qpn);
        let has_left_init = qp.connect_attr.is_some() || qp.is_in_error;
        let has_space = qp.sq_entries_used < qp.init_attr.max_send_wr as usize;
        require(state, has_left_init, "a WR was posted to a QP in the INIT state")?;
        require(state, has_space, "a send queue overflowed")?;
        let mut inline_data = None;
        match wr.op {
            SendOp::Send { sge, inline: true, .. } => {
                let fits = sge.length as usize <= self.max_inline_data;
                require(state, fits, "an inline SEND exceeds max_inline_data")?;
                // SAFETY: the caller guarantees the bytes.
                inline_data = Some(unsafe { dma::to_vec(sge) });
            }
            SendOp::BindMw { range, .. } if state.qp(self.qpn).window_region.is_some() => {
                let is_registered =
                    state.qp(self.qpn).window_region.iter().all(|it| it.contains(range));
                require(state, is_registered, "a window is bound outside its MR")?;
            }
            SendOp::Send { sge, .. }
            | SendOp::RdmaRead { sge, .. }
            | SendOp::BindMw { range: sge, .. } => self.device.require_registered(state, sge)?,
            SendOp::LocalInv { .. } => {}
            SendOp::UdSend { .. } => panic!("a UD SEND was posted to an RC QP"),
        }
        let qp = state.qp(self.qpn);
        qp.sq_entries_used += 1;
        qp.is_polled = false;
        qp.send_queue.push_back(PostedSend { wr, inline_data });
        Ok(())
    }
}

// SAFETY: as for `FakeDevice`. The drop removes the QP with its WRs and memory windows.
unsafe impl RawQp for FakeQp {
    fn qpn(&self) -> u32 {
        self.qpn
    }

    fn max_inline_data(&self) -> usize {
        self.max_inline_data
    }

    fn mw_rkeys(&self) -> Vec<u32> {
        self.device.shared.lock().qp(self.qpn).mws.iter().map(|mw| mw.rkey).collect()
    }

    fn modify_to_rts(&mut self, attr: &QpConnectAttr) -> io::Result<()> {
        let shared = &self.device.shared;
        if let Some(peer_ip) = attr.ah_attr.dgid.to_ipv4_mapped() {
            until("the dead host is back", || shared.lock().faults.dead_host != Some(peer_ip));
        }
        if attr.ah_attr.dgid.is_multicast() && !self.device.card.takes_multicast_gid {
            return Err(ErrorKind::InvalidInput.into());
        }
        shared.update(|state| {
            let mtu_fits = attr.path_mtu <= self.device.card.mtu;
            require(state, mtu_fits, "a path MTU exceeds the port's")?;
            let was_in_init = state.qp(self.qpn).connect_attr.replace(*attr).is_none();
            state.path_mtus.push(attr.path_mtu);
            require(state, was_in_init, "a QP was connected twice")
        })
    }

    fn bind_windows_to(&mut self, region: &Arc<MemoryRegion>) -> io::Result<()> {
        self.device.shared.lock().qp(self.qpn).window_region = Some(region.clone());
        Ok(())
    }

    fn modify_to_error(&mut self) -> io::Result<()> {
        self.device.shared.update(|state| state.enter_error_state(self.qpn));
        Ok(())
    }

    unsafe fn post_send(&mut self, wrs: &[SendWr]) -> io::Result<()> {
        self.device.shared.update(|state| {
            // SAFETY: the caller guarantees the bytes of each inline SEND during this call.
            wrs.iter().try_for_each(|wr| unsafe { self.enqueue(state, *wr) })
        })
    }

    unsafe fn post_recv(&mut self, wr_id: u64, sge: Sge) -> io::Result<()> {
        self.device.shared.update(|state| {
            self.device.require_registered(state, sge)?;
            let qp = state.qp(self.qpn);
            qp.recv_queue.push_back(RecvWr { wr_id, sge });
            let fits = qp.recv_queue.len() <= qp.init_attr.max_recv_wr as usize;
            require(state, fits, "a receive queue overflowed")
        })
    }
}

impl Drop for FakeQp {
    /// Like `ibv_destroy_qp`, this discards the QP's unpolled completions. Any SRQ buffers among
    /// them are lost, which is a violation unless the card has been removed.
    fn drop(&mut self) {
        self.device.shared.update(|state| {
            let used_srq = state.qps.remove(&self.qpn).is_some_and(|qp| qp.uses_srq());
            let cq = &mut state.device(self.device.id).cq;
            let has_recvs = cq.iter().any(|cqe| cqe.wc.qpn == self.qpn && cqe.is_recv());
            cq.retain(|cqe| cqe.wc.qpn != self.qpn);
            let loses_buffers = used_srq && has_recvs;
            let is_harmless = !loses_buffers || state.removed_cards.contains(self.device.card.name);
            state.check(is_harmless, "a QP was destroyed before its SRQ receives were polled");
        });
    }
}
