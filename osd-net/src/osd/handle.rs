//! [`OsdHandle`], which exists before its OSD has started.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use osd_net_msgr::clock;
use tokio::sync::futures::Notified;

use super::health::Health;
use super::heartbeat::{Liveness, MapSharing};
use super::peers::{Peer, PeerTable};
use super::pgs::CurrentView;
use super::questions::{Answer, AskError, Questions};
use super::refusal::Refusals;
use super::store::{Overflow, StoreStatus};
use crate::client::Client;
use crate::cluster::{MapSource, MgrClient, MonClient};
use crate::process::network::Network;
use crate::rados::pg::{PgStat, PgState};
use crate::rados::{ClusterError, ClusterErrorKind, OsdMap, PgId};
use crate::{Connection, EntityName, Error, Message};

/// A handle to an OSD, for its own handlers and threads. [`OsdBuilder::handle`](crate::OsdBuilder::handle)
/// gives it before the OSD starts, and [`OsdNetwork::handle`](crate::OsdNetwork::handle) afterwards.
///
/// It is cheap to clone, and does not keep the OSD running. Before the start and after the end, the OSD
/// has no peers and no sessions.
#[derive(Clone)]
pub struct OsdHandle(pub(super) Arc<Shared>);

/// What all parts of an OSD share. It holds none of the embedder's functions, which may hold a handle.
pub(super) struct Shared {
    id: u32,
    pub(super) view: Arc<CurrentView>,
    pub(super) health: Arc<Health>,
    pub(super) liveness: Arc<Liveness>,
    pub(super) refusals: Arc<Refusals>,
    pub(super) store: StoreStatus,
    pub(super) overflow: Overflow,
    pub(super) questions: Arc<Questions>,
    /// This is set once the OSD listens.
    running: OnceLock<Weak<Running>>,
}

/// The parts of an OSD that need its addresses, and end with it.
pub(super) struct Running {
    pub(super) table: Arc<PeerTable>,
    pub(super) map_sharing: Arc<MapSharing>,
    /// A standalone OSD has neither of these.
    pub(super) monitor: Option<MonClient>,
    pub(super) manager: Option<Arc<MgrClient>>,
}

impl OsdHandle {
    pub(super) fn new(id: u32, network: &Network) -> Self {
        let health =
            Health::new(network.workers.views(), network.config().options.osd_op_thread_timeout);
        let (view, health) = (Arc::<CurrentView>::default(), Arc::new(health));
        Self(Arc::new(Shared {
            id,
            liveness: Arc::new(Liveness::new(id, view.clone(), health.clone())),
            view,
            health,
            refusals: Arc::new(Refusals::new(id)),
            store: StoreStatus::default(),
            overflow: Overflow::default(),
            questions: Questions::new(),
            running: OnceLock::new(),
        }))
    }

    /// Lets the handle reach the parts of the OSD, for as long as the caller keeps them.
    pub(super) fn set_running(&self, running: Running) -> Arc<Running> {
        let running = Arc::new(running);
        let is_first = self.0.running.set(Arc::downgrade(&running)).is_ok();
        debug_assert!(is_first, "a builder starts once");
        running
    }

    /// Returns `None` before the OSD listens, and after it has been dropped.
    pub(super) fn running(&self) -> Option<Arc<Running>> {
        self.0.running.get()?.upgrade()
    }

    /// Returns an epoch after ours in which a peer has seen this OSD down.
    #[inline]
    pub(super) fn died_after(&self, our_epoch: u32) -> Option<u32> {
        self.0.liveness.died_after(our_epoch, || self.monitor_session().is_some())
    }

    /// Returns the OSD's id.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// Returns the OSD map that is in effect. It is empty before the boot, and for a standalone OSD.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.0.view.map()
    }

    /// Waits until an OSD map of at least this epoch is in effect, and returns the newest. It has no time
    /// limit. Returns `None` before the start, and for a standalone OSD.
    pub async fn wait_for_epoch(&self, epoch: u32) -> Option<Arc<OsdMap>> {
        self.running()?.monitor.as_ref()?;
        Some(self.0.view.wait_for_epoch(epoch).await)
    }

    /// Returns the peers that the OSD sends heartbeats to, in the order of their ids.
    pub fn peers(&self) -> Vec<Peer> {
        self.running().map(|running| running.table.all()).unwrap_or_default()
    }

    /// Returns the peer with this id, if there is one.
    ///
    /// In a cluster, `id` may be any other OSD of the map. That OSD gets heartbeats from then on,
    /// in addition to those that `osd_heartbeat_min_peers` selects.
    pub fn peer(&self, id: u32) -> Option<Peer> {
        let Running { table, monitor, .. } = &*self.running()?;
        if monitor.is_some() { table.request_from_map(id) } else { table.get(id) }
    }

    /// Returns the first `count` peers whose ids follow `id`, wrapping around after the highest.
    /// The peer `id` itself is left out, and the list is shorter if there are too few peers.
    ///
    /// Unlike [`peers`](Self::peers), this does not copy the whole table, so it suits a choice of
    /// replicas that is made for every request.
    pub fn peers_after(&self, id: u32, count: usize) -> Vec<Peer> {
        self.running().map(|running| running.table.after(id, count)).unwrap_or_default()
    }

    /// Sends a message on a session of the cluster messenger, and returns the future of its answer.
    /// Messages leave in the order in which this call returns, so await it before you ask again.
    ///
    /// The message gets a new transaction id. Its answer is the peer's next message with that id, and
    /// does not reach the handler, even if it is late. `timeout` also covers the wait for room in the send queue.
    ///
    /// # Errors
    /// This call and the answer both fail if the session ends, or if the time is up.
    pub async fn ask(
        &self,
        peer: &Connection,
        message: Message,
        timeout: Duration,
    ) -> Result<Answer, AskError> {
        let network = self.running().map(|running| running.table.context.network.clone());
        let network = network.ok_or(AskError::Closed(Error::Shutdown))?;
        self.0.questions.clone().ask(&network, peer, message, timeout).await
    }

    /// Returns the OSD's session with a monitor, if it has one now. Send on it with `try_send`.
    pub fn monitor_session(&self) -> Option<Connection> {
        self.running()?.monitor.as_ref()?.session()
    }

    /// Runs a monitor command with the OSD's key, as [`Monitor::command`](crate::cluster::Monitor::command)
    /// does for a client.
    ///
    /// # Errors
    /// Fails as that does, and if the OSD is not running in a cluster.
    pub async fn monitor_command(&self, json: &str) -> Result<Bytes, ClusterError> {
        self.joined_mon_client()?.command(json).await
    }

    pub(super) fn joined_mon_client(&self) -> Result<MonClient, ClusterError> {
        self.mon_client()
            .ok_or_else(|| ClusterErrorKind::Config.because("the OSD is not running in a cluster"))
    }

    /// Makes a client that sends requests under this OSD's name and key, as for a copy from another pool. It follows
    /// the OSD's own map, and has connections of its own, so keep it.
    ///
    /// Returns `None` before the start, and for a standalone OSD.
    pub fn new_client(&self) -> Option<Client> {
        Some(Client::start(&self.mon_client()?, EntityName::osd(self.id()), Arc::new(self.clone())))
    }

    /// Returns the OSD's session with the manager, if it has one now.
    pub fn manager_session(&self) -> Option<Connection> {
        self.running()?.manager.as_ref()?.session()
    }

    /// Gives the state of a PG whose primary this OSD is. The monitors keep every map from `last_epoch_clean` on, so
    /// call this again as that advances.
    ///
    /// Only an OSD [with its own peering](crate::OsdBuilder::with_own_peering) needs this.
    pub fn report_pg(&self, pg: PgId, state: impl Into<PgState>, last_epoch_clean: u32) {
        self.0.store.report(pg, |report| {
            (report.state, report.whole) = (Some((state.into(), last_epoch_clean)), None)
        });
    }

    /// Gives all statistics of a PG whose primary this OSD is. They replace the service's counts, and what the other
    /// `report_` calls have given. The OSD fills in the PG's OSDs, and the epoch, number and time of each report.
    pub fn report_pg_stat(&self, pg: PgId, stat: PgStat) {
        let state = Some((stat.state, stat.last_epoch_clean));
        self.0.store.report(pg, |report| (report.state, report.whole) = (state, Some(stat.into())));
    }

    /// Names the OSDs that lack no object of a PG. While the PG is degraded, `ceph osd ok-to-stop` counts
    /// only those. Until this is called, it counts only this OSD.
    pub fn report_complete_copies(&self, pg: PgId, osds: Vec<u32>) {
        self.0.store.report(pg, |report| report.complete_copies = Some(osds));
    }

    /// Says when all of a PG's objects were last read and checked. Until this is called, the PG counts as
    /// unscrubbed since its pool was made, and Ceph warns of that in time.
    pub fn report_scrub(&self, pg: PgId, time: SystemTime) {
        self.0.store.report(pg, |report| report.scrubbed = Some(time));
    }

    /// Says whether the OSD can serve. While it cannot, as when its disk hangs, it answers no
    /// heartbeats, so that its peers have it marked down. It does not boot again either.
    ///
    /// The same happens by itself while a handler has blocked a worker for `osd_op_thread_timeout`.
    pub fn set_healthy(&self, is_healthy: bool) {
        self.0.health.set_healthy(is_healthy);
    }

    /// Returns how often the OSD has refused a request or dropped a connection for this reason, such as
    /// `blocklisted`. The reasons are the counters of the section `Refusals` in `perf dump`. An unknown one
    /// gives `None`.
    pub fn refusals(&self, reason: &str) -> Option<u64> {
        self.0.refusals.counts().find(|(name, _)| *name == reason).map(|(_, count)| count)
    }

    /// Returns the monotonic clock that this OSD's heartbeats carry.
    pub fn clock(&self) -> Duration {
        clock::uptime()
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

impl MapSource for OsdHandle {
    fn osd_map(&self) -> Arc<OsdMap> {
        self.0.view.map()
    }

    fn changed(&self) -> Notified<'_> {
        self.0.view.changed()
    }

    fn mon_client(&self) -> Option<MonClient> {
        self.running()?.monitor.clone()
    }
}

impl fmt::Debug for OsdHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdHandle(osd.{})", self.id())
    }
}
