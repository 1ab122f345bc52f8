//! What the monitor client knows, and how other tasks follow that.

use std::collections::BTreeMap;
use std::sync::Arc;

use osd_net_msgr::wire::codec::AddrVec;
use tokio::sync::watch;

use crate::Connection;
use crate::messages::{MonMap, OsdMap};
use crate::pgs::OwnPgs;

/// What the monitor client knows at present.
#[derive(Default)]
pub(crate) struct MonState {
    /// The session with a monitor, which is `None` while the client is hunting.
    pub(crate) connection: Option<Connection>,
    pub(super) mon_map: Option<MonMap>,
    /// This is the empty map until the client has caught up with the monitors.
    pub(crate) osd_map: Arc<OsdMap>,
    /// An OSD's PGs in that map.
    pub(crate) pgs: Arc<OwnPgs>,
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

/// Follows the state, without keeping the monitor client alive.
#[derive(Clone)]
pub(crate) struct MonSubscription(pub(super) watch::Receiver<MonState>);

impl MonSubscription {
    /// Looks at the state. `look` must be quick, since the state cannot change meanwhile.
    pub(crate) fn read<T>(&self, look: impl FnOnce(&MonState) -> T) -> T {
        look(&self.0.borrow())
    }

    /// Returns the newest OSD map, and the OSD's PGs in it.
    pub(crate) fn map_and_pgs(&self) -> (Arc<OsdMap>, Arc<OwnPgs>) {
        self.read(|state| (state.osd_map.clone(), state.pgs.clone()))
    }

    pub(crate) fn session(&self) -> Option<Connection> {
        self.read(|state| state.connection.clone())
    }

    pub(crate) async fn wait_for_epoch(mut self, epoch: u32) -> Arc<OsdMap> {
        loop {
            match self.map_and_pgs() {
                (map, _) if map.epoch() >= epoch => return map,
                _ => {}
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
