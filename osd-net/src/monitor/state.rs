//! What the monitor client knows, and how other tasks follow that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use osd_net_msgr::wire::codec::AddrVec;
use tokio::sync::watch;

use crate::Connection;
use crate::messages::{MonMap, OsdMap};
use crate::pgs::{Duties, OwnPgs};

/// What the monitor client knows at present.
#[derive(Default)]
pub(crate) struct MonState {
    /// The session with a monitor, which is `None` while the client is hunting.
    pub(crate) connection: Option<Connection>,
    pub(super) mon_map: Option<MonMap>,
    /// This has the empty map until the client has caught up with the monitors.
    pub(crate) view: Arc<View>,
    /// The oldest epoch that the monitors still have.
    pub(crate) oldest_epoch: u32,
    /// The active manager's addresses.
    pub(crate) manager: AddrVec,
    /// The options that the monitors keep for this entity.
    pub(super) config: Option<BTreeMap<String, String>>,
    pub(super) has_rotating_keys: bool,
    /// The address and error of the latest monitor that failed. A new session clears it.
    pub(super) last_error: Option<String>,
    /// Whether every monitor refused our key in the latest round of hunting.
    pub(super) auth_refused: bool,
}

/// An OSD map, and an OSD's PGs in it. Each request is admitted by one of these.
#[derive(Default)]
pub(crate) struct View {
    pub(crate) map: Arc<OsdMap>,
    pub(crate) pgs: Arc<OwnPgs>,
    pub(crate) duties: Duties,
    pub(super) is_replaced: AtomicBool,
}

impl View {
    /// Returns whether this is still the newest. It takes no lock, since each request asks.
    pub(crate) fn is_current(&self) -> bool {
        !self.is_replaced.load(Ordering::SeqCst)
    }
}

/// Follows the state, without keeping the monitor client alive.
#[derive(Clone)]
pub(crate) struct MonSubscription(pub(super) watch::Receiver<MonState>);

impl MonSubscription {
    /// Looks at the state. `look` must be quick, since the state cannot change meanwhile.
    pub(crate) fn read<T>(&self, look: impl FnOnce(&MonState) -> T) -> T {
        look(&self.0.borrow())
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.read(|state| state.view.clone())
    }

    pub(crate) fn osd_map(&self) -> Arc<OsdMap> {
        self.read(|state| state.view.map.clone())
    }

    pub(crate) fn session(&self) -> Option<Connection> {
        self.read(|state| state.connection.clone())
    }

    pub(crate) async fn wait_for_epoch(mut self, epoch: u32) -> Arc<OsdMap> {
        loop {
            let map = self.osd_map();
            if map.epoch() >= epoch {
                return map;
            }
            self.changed().await;
        }
    }

    /// Waits for a change since the last call. Once the monitor client has been dropped, this waits
    /// for ever.
    pub(crate) async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}
