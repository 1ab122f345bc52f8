//! Asks the monitors what kind of OSD another one is, and asks former members of a PG what they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::metadata::{self, OsdKind};
use crate::messages::{OsdMap, PgId, PgQuery};
use crate::monitor::{Monitor, View};
use crate::pgs::News;
use crate::{EntityType, Messenger};

/// How soon a question is asked again. A stock OSD drops a query if the PG has changed since.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The kinds of other OSDs, each with the `up_from` of the process that it holds for.
#[derive(Clone, Default)]
pub(crate) struct OsdKinds(Arc<Mutex<BTreeMap<u32, (u32, OsdKind)>>>);

impl OsdKinds {
    /// Returns whether an OSD on this machine is known to be Ceph's own.
    pub(crate) fn is_stock(&self, osd: u32) -> bool {
        self.0.lock().get(&osd).is_some_and(|(_, kind)| *kind == OsdKind::Stock)
    }
}

pub(super) struct Neighbours {
    pub(super) whoami: u32,
    pub(super) monitor: Monitor,
    pub(super) cluster_messenger: Weak<dyn Messenger>,
    pub(super) kinds: OsdKinds,
}

impl Neighbours {
    /// Runs until it is aborted.
    pub(super) async fn run(self) {
        tokio::join!(self.identify(), self.query());
    }

    async fn identify(&self) {
        let mut monitor = self.monitor.subscribe();
        loop {
            let view = monitor.view();
            let on_this_machine =
                view.map.osds_beside(self.whoami).map(|(id, it)| (id, it.up_from));
            for (osd, up_from) in view.duties.strangers.iter().copied().chain(on_this_machine) {
                let kind = self.kind_of(osd, up_from).await;
                if let Some(kind) = kind.filter(|_| view.duties.strangers.contains(&(osd, up_from)))
                {
                    let peers = kind != OsdKind::WithoutPeering;
                    self.monitor.tell_tracker(News::Peers { osd, up_from, peers });
                }
            }
            let _ = timeout(RETRY_INTERVAL, monitor.changed()).await;
        }
    }

    async fn kind_of(&self, osd: u32, up_from: u32) -> Option<OsdKind> {
        let known = self.kinds.0.lock().get(&osd).copied().filter(|it| it.0 == up_from);
        if let Some((_, kind)) = known {
            return Some(kind);
        }
        let kind = metadata::kind_of(&self.monitor, osd).await.ok()?;
        self.kinds.0.lock().insert(osd, (up_from, kind));
        Some(kind)
    }

    async fn query(&self) {
        let (mut monitor, mut asked) = (self.monitor.subscribe(), BTreeSet::new());
        let mut round = (0, Instant::now());
        loop {
            let View { map, duties, .. } = &*monitor.view();
            if round.0 != map.epoch() || round.1.elapsed() >= RETRY_INTERVAL {
                (round, asked) = ((map.epoch(), Instant::now()), BTreeSet::new());
            }
            for (osd, pg) in duties.queries.iter().filter(|query| asked.insert(**query)) {
                self.send_query(map, *osd, *pg);
            }
            let _ = timeout(RETRY_INTERVAL, monitor.changed()).await;
        }
    }

    fn send_query(&self, map: &OsdMap, osd: u32, pg: PgId) -> Option<()> {
        let messenger = self.cluster_messenger.upgrade()?;
        let addr =
            map.osd(osd)?.cluster_addr_vec().msgr2_towards(messenger.local_addr()?.socket())?;
        messenger.connection(EntityType::OSD, addr).try_send(PgQuery::encode(pg, map.epoch())).ok()
    }
}
