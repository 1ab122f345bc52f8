//! The handle through which a test controls and inspects the fake fabric.

use std::sync::Arc;

use osd_net_rdma::verbs::{DeviceAttr, SendOp};

use super::card::Card;
use super::faults::Faults;
use super::shared::SharedState;
use super::verbs::FakeHost;

/// A fake fabric, whose thread executes WRs until this handle is dropped.
pub struct FakeFabric(Arc<SharedState>);

impl FakeFabric {
    /// Starts a fabric. `seed` decides how the WRs and completions of different QPs interleave.
    pub fn new(seed: u64) -> Self {
        let shared = Arc::new(SharedState::new(seed));
        let for_thread = shared.clone();
        std::thread::spawn(move || for_thread.run());
        Self(shared)
    }

    /// Returns a host on this fabric that has these cards.
    pub fn host(&self, cards: impl Into<Vec<Card>>) -> FakeHost {
        FakeHost { shared: self.0.clone(), cards: cards.into(), memlock: Arc::default() }
    }

    /// Turns faults on or off.
    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        self.0.update(|state| change(&mut state.faults));
    }

    /// Takes a card's port down or brings it up, and raises the asynchronous event for that.
    pub fn set_port_active(&self, card: &'static str, is_active: bool) {
        self.0.update(|state| state.set_port_active(card, is_active));
    }

    /// Removes a card from its hosts, and raises `IBV_EVENT_DEVICE_FATAL`.
    pub fn remove_card(&self, card: &'static str) {
        self.0.update(|state| state.remove_card(card));
    }

    /// Returns how many devices are open, on all hosts.
    pub fn open_devices(&self) -> usize {
        self.0.lock().devices.len()
    }

    /// Returns how each open device was created, and the address of its region.
    pub fn device_attrs(&self) -> Vec<(DeviceAttr, usize)> {
        self.0.lock().devices.values().map(|it| (it.attr, it.region.base().addr())).collect()
    }

    /// Returns how many memory windows are bound, on all QPs.
    pub fn bound_mws(&self) -> usize {
        self.0.lock().qps.values().flat_map(|qp| &qp.mws).filter(|mw| mw.range.is_some()).count()
    }

    /// Returns how many RDMA READs have been posted and not yet executed, on all QPs.
    pub fn pending_reads(&self) -> usize {
        let state = self.0.lock();
        let posted = state.qps.values().flat_map(|qp| &qp.send_queue);
        posted.filter(|posted| matches!(posted.wr.op, SendOp::RdmaRead { .. })).count()
    }

    /// Returns the path MTU of each QP that has ever been connected.
    pub fn path_mtus(&self) -> Vec<u16> {
        self.0.lock().path_mtus.clone()
    }

    /// Panics if the stack has ever done something that a real card would reject or fail on.
    pub fn expect_no_violation(&self) {
        assert_eq!(self.0.lock().violations, [""; 0]);
    }
}

impl Drop for FakeFabric {
    fn drop(&mut self) {
        self.0.update(|state| state.is_stopped = true);
    }
}
