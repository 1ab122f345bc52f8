//! [`OsdHandle`], which exists before its OSD has started.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use super::questions::{Answer, AskError, Questions};
use crate::heartbeat::Liveness;
use crate::membership::{MgrSession, StoreStatus};
use crate::messages::{OsdMap, PgId, mono_now};
use crate::monitor::MonSubscription;
use crate::peers::{Peer, PeerTableSlot};
use crate::{Config, Connection, Error, Message};

/// A handle to an OSD, for its own handlers and threads. [`OsdBuilder::handle`](crate::OsdBuilder::handle)
/// gives it before the OSD starts.
///
/// It is cheap to clone, and does not keep the OSD running. Before the start and after the end, the OSD
/// has no peers and no sessions.
#[derive(Clone)]
pub struct OsdHandle(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    id: u32,
    pub(crate) table: PeerTableSlot,
    /// These two are set before the OSD listens.
    pub(crate) is_in_cluster: OnceLock<bool>,
    pub(crate) config: OnceLock<Config>,
    /// This is set before the OSD boots.
    pub(crate) monitor: OnceLock<MonSubscription>,
    pub(crate) manager: Arc<MgrSession>,
    pub(crate) store: Arc<StoreStatus>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) questions: Arc<Questions>,
}

impl OsdHandle {
    pub(crate) fn new(id: u32) -> Self {
        Self(Arc::new(Shared {
            id,
            table: PeerTableSlot::default(),
            is_in_cluster: OnceLock::new(),
            config: OnceLock::new(),
            monitor: OnceLock::new(),
            manager: Arc::default(),
            store: Arc::default(),
            liveness: Arc::new(Liveness::new(id)),
            questions: Questions::new(),
        }))
    }

    /// Returns an epoch after ours in which a peer has seen this OSD down.
    pub(crate) fn died_after(&self, our_epoch: u32) -> Option<u32> {
        self.0.liveness.died_after(our_epoch, || self.monitor_session().is_some())
    }

    /// Returns the OSD's id.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// Returns the newest OSD map. It is empty before the boot, and for a standalone OSD.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.0.monitor.get().map(MonSubscription::osd_map).unwrap_or_default()
    }

    /// Waits for an OSD map of at least this epoch, and returns the newest. It has no time limit.
    /// Returns `None` before the boot, and for a standalone OSD.
    pub async fn wait_for_epoch(&self, epoch: u32) -> Option<Arc<OsdMap>> {
        Some(self.0.monitor.get()?.clone().wait_for_epoch(epoch).await)
    }

    /// Returns the peer with this id, if there is one.
    ///
    /// In a cluster, `id` may be any other OSD of the map. That OSD gets heartbeats from then on,
    /// in addition to those that `osd_heartbeat_min_peers` selects.
    pub fn peer(&self, id: u32) -> Option<Peer> {
        let table = self.0.table.get()?;
        let Some(monitor) = self.0.monitor.get() else { return table.get(id) };
        // The caller may have seen a map that the table has not.
        table.apply_osd_map(&monitor.osd_map());
        table.request_from_map(id)
    }

    /// Does the same as [`OsdNetwork::peers_after`](crate::OsdNetwork::peers_after).
    pub fn peers_after(&self, id: u32, count: usize) -> Vec<Peer> {
        self.0.table.get().map(|table| table.after(id, count)).unwrap_or_default()
    }

    /// Sends a message on a session of the cluster messenger, and returns the future of its answer.
    /// Messages leave in the order in which this call returns, so await it before you ask again.
    ///
    /// The message gets a new transaction id. Its answer is the peer's next message with that id, and
    /// does not reach the handler. `timeout` also covers the wait for room in the send queue.
    ///
    /// # Errors
    /// This call and the answer both fail if the session ends, or if the time is up.
    pub async fn ask(
        &self,
        peer: &Connection,
        message: Message,
        timeout: Duration,
    ) -> Result<Answer, AskError> {
        let network =
            self.0.table.get().ok_or(AskError::Closed(Error::Shutdown))?.context.network.clone();
        self.0.questions.clone().ask(&network, peer, message, timeout).await
    }

    /// Returns the OSD's session with a monitor, if it has one now. Send on it with `try_send`.
    pub fn monitor_session(&self) -> Option<Connection> {
        self.0.monitor.get()?.session()
    }

    /// Returns the OSD's session with the manager, if it has one now.
    pub fn manager_session(&self) -> Option<Connection> {
        self.0.manager.connection.lock().clone()
    }

    /// Gives the state of a PG whose primary this OSD is, as Ceph's `PG_STATE_*` bits. The monitors
    /// keep every map from `last_epoch_clean` on, so call this again as that advances.
    ///
    /// Only an OSD [with its own peering](crate::OsdBuilder::with_own_peering) needs this.
    pub fn report_pg(&self, pg: PgId, state: u32, last_epoch_clean: u32) {
        self.0.store.pg_reports.lock().entry(pg).or_default().state =
            Some((state, last_epoch_clean));
    }

    /// Names the OSDs that lack no object of a PG. While the PG is degraded, `ceph osd ok-to-stop` counts
    /// only those. Until this is called, it counts only this OSD.
    pub fn report_complete_copies(&self, pg: PgId, osds: Vec<u32>) {
        self.0.store.pg_reports.lock().entry(pg).or_default().complete_copies = Some(osds);
    }

    /// Says when all of a PG's objects were last read and checked. Until this is called, the PG counts as
    /// unscrubbed since its pool was made, and Ceph warns of that in time.
    pub fn report_scrub(&self, pg: PgId, time: SystemTime) {
        self.0.store.pg_reports.lock().entry(pg).or_default().scrubbed = Some(time);
    }

    /// Says whether the OSD can serve. While it cannot, as when its disk hangs, it answers no
    /// heartbeats, so that its peers have it marked down. It does not boot again either.
    pub fn set_healthy(&self, is_healthy: bool) {
        self.0.liveness.is_healthy.store(is_healthy, Ordering::Relaxed);
    }

    /// Returns the monotonic clock that this OSD's heartbeats carry.
    pub fn clock(&self) -> Duration {
        mono_now()
    }

    /// Returns the bounds on what another OSD's [`clock`](Self::clock) shows when ours shows `time`, as
    /// read leases need them. They are known once that OSD's process and ours have exchanged pings.
    pub fn peer_clock_at(&self, osd: u32, time: Duration) -> Option<RangeInclusive<Duration>> {
        let bounds = self.0.liveness.clock_of(osd)?;
        let shifted = |ahead: i64| {
            Duration::from_nanos((time.as_nanos() as u64).saturating_add_signed(ahead))
        };
        Some(shifted(bounds.lower)..=shifted(bounds.upper?))
    }
}

impl fmt::Debug for OsdHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdHandle(osd.{})", self.id())
    }
}
