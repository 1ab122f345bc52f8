//! Boots an OSD into the cluster, and has it marked down at the end. The CRUSH map is never changed.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::census::CensusThread;
use super::given_up;
use super::lifecycle::{Lifecycle, OsdState};
use super::metadata;
use super::mgr_client::{MgrClient, MgrSession};
use super::mon_reports::MonReporter;
use super::neighbours::{Neighbours, OsdKinds};
use super::store::StoreStatus;
use crate::Messenger;
use crate::messages::ClusterError;
use crate::messages::osd_state::OsdIdentity;
use crate::monitor::{MonSubscription, Monitor};
use crate::network::TaskGuard;
use crate::pgs::Support;

/// How long a stopping OSD waits for the monitors to mark it down.
const MARK_DOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// How soon it asks again.
const MARK_DOWN_INTERVAL: Duration = Duration::from_secs(2);

/// Keeps an OSD up in the map. If it is dropped without [`leave`](Self::leave), the OSD stays up
/// until its peers report it.
pub(crate) struct Membership {
    pub(crate) view: MembershipView,
    monitor: Monitor,
    tasks: [TaskGuard; 4],
    _census: Option<CensusThread>,
}

/// Shows the membership, without keeping it alive.
#[derive(Clone)]
pub(crate) struct MembershipView {
    pub(crate) osd: OsdIdentity,
    pub(crate) support: Support,
    pub(crate) kinds: OsdKinds,
    pub(crate) monitor: MonSubscription,
    pub(crate) state: watch::Receiver<OsdState>,
}

impl Membership {
    /// Begins to boot. `ceph osd new` must have made the OSD with this UUID, and each address should
    /// have a nonce that differs from the last run's. No `MOSDBoot` is sent while `is_healthy`
    /// returns false.
    ///
    /// # Errors
    /// Fails if the id is a stock OSD's, or if a thread cannot be started.
    pub(crate) async fn start(
        monitor: &Monitor,
        osd: OsdIdentity,
        store: Arc<StoreStatus>,
        manager: Arc<MgrSession>,
        cluster_messenger: Weak<dyn Messenger>,
        is_healthy: impl Fn() -> bool + Send + 'static,
    ) -> Result<Self, ClusterError> {
        metadata::check_id(monitor, &osd).await?;
        given_up::load(monitor, osd.id).await;
        let save_given_up = given_up::save_changes(monitor.clone(), osd.id);
        let (network, support, kinds) = (monitor.network(), store.support(), OsdKinds::default());
        let census = store
            .service()
            .map(|_| CensusThread::start(osd.clone(), monitor.clone(), store.clone()));
        let census = census
            .transpose()
            .map_err(|error| ClusterError(format!("cannot start a thread: {error}")))?;
        let neighbours = Neighbours {
            whoami: osd.id,
            monitor: monitor.clone(),
            cluster_messenger,
            kinds: kinds.clone(),
        };
        let (sender, state) = watch::channel(OsdState::Booting);
        let reporter = MonReporter {
            lifecycle: Lifecycle::new(osd.clone()),
            metadata: metadata::collect(monitor, &osd).await,
            config: network.live_config.clone(),
            store: store.clone(),
            support,
            complaints: Default::default(),
            is_healthy,
            state: sender,
        };
        let mgr_client = MgrClient::new(network, monitor.subscribe(), osd.clone(), store, manager);
        Ok(Self {
            view: MembershipView { osd, support, kinds, monitor: monitor.subscribe(), state },
            monitor: monitor.clone(),
            tasks: [
                network.spawn(reporter.run(monitor.subscribe())),
                network.spawn(mgr_client.run()),
                network.spawn(neighbours.run()),
                network.spawn(save_given_up),
            ],
            _census: census,
        })
    }

    /// Waits until the map shows the OSD up. The time limit does not hold under `noup` or while the OSD
    /// is misplaced, since only an operator ends those.
    pub(crate) async fn booted(&self) -> Result<(), ClusterError> {
        loop {
            let mut states = self.view.state.clone();
            let is_settled =
                |state: &OsdState| matches!(state, OsdState::Active | OsdState::Stopping(_));
            let settled = async move { _ = states.wait_for(is_settled).await };
            let outcome = self.monitor.with_timeout("the OSD to be marked up", settled).await;
            let state = self.view.state.borrow().clone();
            return match (outcome, &state) {
                (_, OsdState::Stopping(why)) => Err(ClusterError(why.clone())),
                (Ok(()), _) | (_, OsdState::Active) => Ok(()),
                (Err(_), OsdState::HeldByNoup | OsdState::Misplaced(_)) => continue,
                (Err(error), _) => {
                    Err(ClusterError(format!("{error}; {}", state.reason().unwrap_or_default())))
                }
            };
        }
    }

    /// Asks to be marked down, and waits until the map shows that. Clients then turn to other OSDs
    /// at once, and need not wait for a failure report.
    pub(crate) async fn leave(self) -> Result<(), ClusterError> {
        drop(self.tasks);
        let id = self.view.osd.id;
        let marked_down = async { timeout(MARK_DOWN_TIMEOUT, self.view.ask_until_down()).await };
        match self.monitor.network().workers.spawn(marked_down).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(ClusterError(format!(
                "no monitor has marked osd.{id} down within {MARK_DOWN_TIMEOUT:?}"
            ))),
        }
    }
}

impl MembershipView {
    /// Waits until the OSD must stop, and returns why. After `leave` it waits for ever.
    pub(crate) async fn must_stop(&self) -> ClusterError {
        let mut states = self.state.clone();
        loop {
            if let OsdState::Stopping(why) = &*states.borrow_and_update() {
                return ClusterError(why.clone());
            }
            if states.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn ask_until_down(mut self) {
        // A boot that is on its way would leave a dead process marked up.
        if *self.state.borrow() == OsdState::Booting {
            let marked_up = async {
                while !self.osd.is_up_in(&self.monitor.osd_map()) {
                    self.monitor.changed().await;
                }
            };
            let _ = timeout(MARK_DOWN_INTERVAL, marked_up).await;
        }
        loop {
            let map = self.monitor.osd_map();
            if !self.osd.is_up_in(&map) {
                return;
            }
            if let Some(session) = self.monitor.session() {
                let _ = session.try_send(self.osd.mark_me_down(&map));
            }
            let _ = timeout(MARK_DOWN_INTERVAL, self.monitor.changed()).await;
        }
    }
}
