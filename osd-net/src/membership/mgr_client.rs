//! Keeps a session with the active manager, and sends it the state of the OSD's store and PGs, as
//! Ceph's `MgrClient` does. `ceph status`, `ceph df` and `ceph osd ok-to-stop` depend on that.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::store::{PgReport, StoreStatus};
use crate::messages::mgr::{self, OsdStat, PG_REMAPPED, PgStat};
use crate::messages::osd_state::OsdIdentity;
use crate::messages::{OsdMap, PgId};
use crate::monitor::{MonSubscription, View};
use crate::network::Network;
use crate::pgs::{OwnPg, OwnPgs};
use crate::{Connection, EntityAddr, EntityName, EntityType, Event, Handler, Message, Messenger};

/// This is the default of `mgr_stats_period`, which holds until the manager has given its own.
const DEFAULT_STATS_PERIOD: Duration = Duration::from_secs(5);

/// The delay before a new session. A manager ends the first one while it fetches our metadata.
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

pub(super) struct MgrClient {
    network: Network,
    messenger: Arc<dyn Messenger>,
    session: Arc<MgrSession>,
    monitor: MonSubscription,
    osd: OsdIdentity,
    store: Arc<StoreStatus>,
    reports: u32,
    /// Each PG as it was last reported, with the epoch and the time since which it has been so.
    unchanged_since: BTreeMap<PgId, (OwnPg, (u32, SystemTime))>,
    /// The bytes that the store holds of each pool. The manager keeps a pool's figure until it is replaced.
    pool_bytes: BTreeMap<i64, u64>,
}

/// The session with the manager, and the handler of its messages.
#[derive(Default)]
pub(crate) struct MgrSession {
    /// This is set once the session has been opened with `MMgrOpen`.
    pub(crate) connection: Mutex<Option<Connection>>,
    pub(crate) embedder: OnceLock<Box<dyn Handler>>,
    stats_period: Mutex<Option<Duration>>,
}

impl Handler for MgrSession {
    fn message(&self, connection: &Connection, message: Message) {
        if let Some(period) = mgr::stats_period(&message) {
            *self.stats_period.lock() = Some(period);
        }
        if let Some(embedder) = self.embedder.get() {
            embedder.message(connection, message);
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        // The manager drops a session whose first message is not `MMgrOpen`, so the embedder learns
        // of a new one only after that.
        if let Some(embedder) = self.embedder.get().filter(|_| event.is_final()) {
            embedder.event(connection, event);
        }
    }
}

impl MgrClient {
    pub(super) fn new(
        network: &Network,
        monitor: MonSubscription,
        osd: OsdIdentity,
        store: Arc<StoreStatus>,
        session: Arc<MgrSession>,
    ) -> Self {
        let builder =
            network.messenger(EntityName::osd(osd.id)).for_monitors(Some(osd.addr_vecs[0].clone()));
        let messenger = builder.label("manager").build(session.clone());
        let unchanged_since = BTreeMap::new();
        Self {
            network: network.clone(),
            messenger,
            session,
            monitor,
            osd,
            store,
            reports: 0,
            unchanged_since,
            pool_bytes: BTreeMap::new(),
        }
    }

    /// Runs until it is aborted.
    pub(super) async fn run(mut self) {
        loop {
            let Some(addr) = self.active_manager() else {
                self.monitor.changed().await;
                continue;
            };
            match self.messenger.connect(EntityType::MGR, addr).await {
                Ok(session) => {
                    self.use_session(&session).await;
                    *self.session.connection.lock() = None;
                    session.mark_down();
                }
                Err(error) => tracing::info!("the manager at {addr}: {error}"),
            }
            sleep(RECONNECT_DELAY).await;
        }
    }

    fn active_manager(&self) -> Option<EntityAddr> {
        let ours = self.messenger.local_addr()?.socket();
        self.monitor.read(|state| state.manager.msgr2_towards(ours))
    }

    /// Reports until the session ends or the manager changes. It also returns when the options
    /// change, since the manager learns those at the start of a session.
    async fn use_session(&mut self, session: &Connection) {
        let config = self.network.live_config.current();
        let _ = session.try_send(mgr::open(self.osd.id, &config));
        *self.session.connection.lock() = Some(session.clone());
        if let Some(embedder) = self.session.embedder.get() {
            let _ = catch_unwind(AssertUnwindSafe(|| embedder.event(session, Event::Connected)));
        }
        while self.active_manager() == Some(session.peer_addr())
            && Arc::ptr_eq(&config, &self.network.live_config.current())
        {
            if let Some(stats) = self.encode_stats() {
                let _ = session.try_send(stats);
            }
            let period = self.session.stats_period.lock().unwrap_or(DEFAULT_STATS_PERIOD);
            tokio::select! {
                _ = session.closed() => return,
                _ = timeout(period, self.monitor.changed()) => {}
            }
        }
    }

    /// Returns `None` while the OSD is down, since its PGs are then another's to report.
    fn encode_stats(&mut self) -> Option<Message> {
        let View { map, pgs, .. } = &*self.monitor.view();
        let up_from = map.osd(self.osd.id).filter(|_| self.osd.is_up_in(map))?.up_from;
        // The manager compares the times with its own clock, which is that of the monitors.
        let now =
            self.network.auth.connect_with.as_ref().map_or_else(SystemTime::now, |it| it.now());
        self.record_changes(map, pgs, now);
        self.reports = self.reports.wrapping_add(1);

        let (reports, no_report) = (self.store.pg_reports.lock().clone(), PgReport::default());
        self.pool_bytes.retain(|pool, _| map.pool(*pool).is_some());
        self.pool_bytes.values_mut().for_each(|bytes| *bytes = 0);
        for (pg, usage) in reports.iter().filter_map(|(pg, report)| Some((pg, report.usage?))) {
            let bytes = self.pool_bytes.entry(pg.pool).or_default();
            *bytes = bytes.saturating_add(usage.bytes);
        }

        let (reported, only_ours) = ((map.epoch(), self.reports), [self.osd.id]);
        let pg_stats =
            self.unchanged_since.iter().filter_map(|(id, (OwnPg { role, mapping, .. }, since))| {
                let report = reports.get(id).unwrap_or(&no_report);
                let of_embedder =
                    report.state.filter(|_| mapping.acting_primary == Some(self.osd.id));
                let remapped = if mapping.up == mapping.acting { 0 } else { PG_REMAPPED };
                // The monitors prune nothing of a pool that reports a snapshot which they have pruned.
                let purged = report
                    .purged_snaps
                    .as_ref()
                    .filter(|it| Some(*it) == map.removed_snaps(id.pool));
                let stat = PgStat {
                    state: role
                        .state()
                        .map(|state| state | remapped)
                        .or(of_embedder.map(|(state, _)| state))?,
                    mapping,
                    reported,
                    since: *since,
                    now,
                    scrubbed: report.scrubbed.unwrap_or(map.pool(id.pool)?.created),
                    usage: report.usage,
                    purged_snaps: purged.map(Arc::as_ref),
                    complete_copies: report.complete_copies.as_deref().unwrap_or(&only_ours),
                };
                Some((*id, stat))
            });
        let (total_bytes, used_bytes) = self.store.total_and_used().unwrap_or_default();
        let osd_stat = OsdStat {
            total_bytes,
            used_bytes,
            up_from,
            sequence: self.reports,
            pg_count: pgs.by_id.len() as u32,
        };
        Some(mgr::pg_stats(map, osd_stat, pg_stats.collect(), &self.pool_bytes))
    }

    fn record_changes(&mut self, map: &OsdMap, pgs: &OwnPgs, now: SystemTime) {
        self.unchanged_since.retain(|id, (reported, _)| pgs.by_id.get(id) == Some(reported));
        for (id, pg) in &pgs.by_id {
            self.unchanged_since.entry(*id).or_insert_with(|| (pg.clone(), (map.epoch(), now)));
        }
    }
}
