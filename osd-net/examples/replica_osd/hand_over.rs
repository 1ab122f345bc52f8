//! Gives away the PGs whose primary the map has made this OSD.

use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

use osd_net::OsdHandle;
use osd_net::cluster::{MonRequest, PgId, PgMapping};
use tokio::sync::watch;

/// A monitor may lose a request with its session, so it is repeated until the map shows its effect.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Asks for a `pg_temp` of each such PG's stock members. A PG that has none waits until one is up.
pub(crate) async fn run(osd: OsdHandle, mut unwanted: watch::Receiver<Vec<(PgId, PgMapping)>>) {
    loop {
        let (pgs, mut is_stock) = (unwanted.borrow_and_update().clone(), BTreeMap::new());
        for (pg, PgMapping { acting, up, .. }) in pgs {
            for id in [&acting[..], &up[..]].concat() {
                if let Entry::Vacant(unknown) = is_stock.entry(id)
                    && let Some(id) = id
                {
                    unknown.insert(osd.is_stock(id).await.unwrap_or(false));
                }
            }
            let stock = |osds: Vec<Option<u32>>| {
                Vec::from_iter(osds.into_iter().filter(|id| is_stock.get(id) == Some(&true)))
            };
            if let Some(osds) = [stock(acting), stock(up)].into_iter().find(|osds| !osds.is_empty())
            {
                // The epoch 0 leaves our `up_thru` as it is, so that nobody thinks that we have taken writes.
                let _ = osd
                    .monitor_session()
                    .map(|it| it.try_send(MonRequest::PgTemp(pg, osds).encode(0)));
            }
        }
        if let Ok(Err(_)) = tokio::time::timeout(RETRY_INTERVAL, unwanted.changed()).await {
            return;
        }
    }
}
