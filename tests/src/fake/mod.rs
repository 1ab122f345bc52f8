//! A fake RDMA fabric. It does things in an order that a seed picks, can be told to misbehave,
//! and is as strict as a real card. It proves nothing about real verbs: the guest does that.

mod nic;
mod state;

use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

pub use self::nic::Host;
use self::state::State;
pub use self::state::Switches;

#[derive(Clone, Copy)]
pub struct Card {
    pub name: &'static str,
    pub ip: Ipv4Addr,
    pub mtu: u16,
    pub windows: bool,
    /// Registering more than this fails, as under a memlock limit.
    pub pinnable: usize,
}

impl Default for Card {
    fn default() -> Self {
        Self {
            name: "fake0",
            ip: Ipv4Addr::LOCALHOST,
            mtu: 4096,
            windows: true,
            pinnable: usize::MAX,
        }
    }
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_one();
        result
    }
}

/// Carries requests out on a thread of its own, until it is dropped.
pub struct Fabric(Arc<Shared>);

impl Fabric {
    pub fn new(seed: u64) -> Self {
        let shared =
            Arc::new(Shared { state: Mutex::new(State::new(seed)), changed: Condvar::new() });
        let ours = shared.clone();
        std::thread::spawn(move || {
            loop {
                let mut state = ours.state.lock();
                if state.stopped {
                    return;
                } else if !state.step() {
                    ours.changed.wait(&mut state);
                }
            }
        });
        Self(shared)
    }

    pub fn host(&self, cards: impl Into<Vec<Card>>) -> Host {
        Host { shared: self.0.clone(), cards: cards.into() }
    }

    pub fn set(&self, change: impl FnOnce(&mut Switches)) {
        self.0.change(|state| change(&mut state.switches));
    }

    /// Takes a card's port down or up, with the event that a real one sends.
    pub fn set_port(&self, name: &'static str, up: bool) {
        self.0.change(|state| state.set_port(name, up));
    }

    pub fn remove(&self, name: &'static str) {
        self.0.change(|state| state.remove(name));
    }

    pub fn open_devices(&self) -> usize {
        self.0.state.lock().devices.len()
    }

    pub fn bound_windows(&self) -> usize {
        self.0.state.lock().bound_windows()
    }

    pub fn pending_reads(&self) -> usize {
        self.0.state.lock().pending_reads()
    }

    /// The MTU of each queue pair that was ever connected.
    pub fn connected_mtus(&self) -> Vec<u16> {
        self.0.state.lock().connected_mtus.clone()
    }

    /// Fails if the stack ever did what a real card would refuse or punish.
    pub fn expect_no_violation(&self) {
        assert_eq!(self.0.state.lock().violations, [""; 0]);
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.0.change(|state| state.stopped = true);
    }
}
