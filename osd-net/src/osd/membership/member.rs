//! [`Member`]: an OSD in a cluster, as the tasks that keep it there see it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use osd_net_msgr::Watched;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::lifecycle::OsdState;
use super::metadata::OsdKind;
use crate::cluster::MonClient;
use crate::osd::epochs::PgInputs;
use crate::osd::handle::OsdHandle;
use crate::osd::ops::OpTracker;
use crate::osd::pgs::{Support, View};
use crate::rados::osd_state::OsdIdentity;

/// How soon a stopping OSD asks again to be marked down.
const MARK_DOWN_INTERVAL: Duration = Duration::from_secs(2);

/// The size of the embedder's store, and the function that says how much of it is used.
pub(crate) struct StoreUsage {
    pub(crate) total_bytes: u64,
    pub(crate) used_bytes: Box<dyn Fn() -> u64 + Send + Sync>,
}

pub(crate) struct Member {
    pub(super) osd: OsdHandle,
    pub(crate) identity: OsdIdentity,
    pub(crate) support: Support,
    pub(crate) monitor: MonClient,
    pub(crate) state: Watched<OsdState>,
    pub(super) pg_inputs: PgInputs,
    pub(super) ops: Arc<OpTracker>,
    /// The number of the latest report to the manager.
    pub(super) reports: AtomicU32,
    usage: Option<StoreUsage>,
    /// The kinds of other OSDs, each with the `up_from` of the process that it holds for.
    pub(super) kinds: Mutex<BTreeMap<u32, (u32, OsdKind)>>,
}

impl Member {
    pub(in crate::osd) fn new(
        (osd, identity): (OsdHandle, OsdIdentity),
        (support, usage): (Support, Option<StoreUsage>),
        monitor: MonClient,
        (pg_inputs, ops): (PgInputs, Arc<OpTracker>),
    ) -> Arc<Self> {
        let (state, kinds, reports) = (Watched::new(OsdState::Booting), Mutex::default(), 0.into());
        Arc::new(Self {
            osd,
            identity,
            support,
            monitor,
            state,
            pg_inputs,
            ops,
            reports,
            usage,
            kinds,
        })
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.osd.0.view.get()
    }

    /// Returns a future that ends at the next view or monitor session after this call.
    pub(super) fn changed(&self) -> impl Future<Output = ()> {
        let (view, session) = (self.osd.0.view.changed(), self.monitor.state().changed());
        async {
            tokio::select! {
                biased;
                () = view => {}
                () = session => {}
            }
        }
    }

    /// Returns the store's size and use, unless the embedder has not given them or has panicked.
    pub(super) fn total_and_used(&self) -> Option<(u64, u64)> {
        let StoreUsage { total_bytes, used_bytes } = self.usage.as_ref()?;
        Some((*total_bytes, self.osd.0.health.guard("with_store_usage", used_bytes)?))
    }

    /// Has a report sent to the manager now. Returns the number that `ceph osd last-stat-seq` reaches with it.
    pub(crate) fn flush_stats(&self) -> u64 {
        let next = self.reports.load(Ordering::SeqCst).wrapping_add(1);
        self.osd
            .running()
            .and_then(|it| it.manager.clone())
            .inspect(|manager| manager.flush.notify_one());
        let up_from = self.osd.osd_map().osd(self.identity.id).map_or(0, |it| it.up_from);
        u64::from(up_from) << 32 | u64::from(next)
    }

    /// Returns whether another OSD is known to be Ceph's own.
    pub(super) fn is_stock(&self, osd: u32) -> bool {
        self.kinds.lock().get(&osd).is_some_and(|(_, kind)| *kind == OsdKind::Stock)
    }

    /// Asks the monitors to mark the OSD down, until the map shows that they have.
    pub(super) async fn ask_until_down(&self) {
        let is_up = || self.identity.is_up_in(&self.osd.osd_map());
        // A boot that is on its way would leave a dead process marked up.
        if self.state.get() == OsdState::Booting {
            let marked_up = async {
                while let (changed, false) = (self.changed(), is_up()) {
                    changed.await;
                }
            };
            let _ = timeout(MARK_DOWN_INTERVAL, marked_up).await;
        }
        while let (changed, true) = (self.changed(), is_up()) {
            if let Some(session) = self.monitor.session() {
                let _ = session.try_send(self.identity.mark_me_down(&self.osd.osd_map()));
            }
            let _ = timeout(MARK_DOWN_INTERVAL, changed).await;
        }
    }
}
