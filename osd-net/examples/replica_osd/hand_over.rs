//! Gives away the PGs whose primary the map has made this OSD.

use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

use osd_net::OsdHandle;
use osd_net::cluster::{MonRequest, PgId, PgMapping};
use tokio::sync::watch;

/// A monitor may lose a request with its session, so it is repeated until the map shows its effect.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Unwanted {
    pub(crate) pg: PgId,
    pub(crate) mapping: PgMapping,
    pub(crate) has_copy: bool,
}

/// Asks for a `pg_temp` of each such PG's stock members. If it has none, any stock OSDs will do for a PG that is not here.
pub(crate) async fn run(osd: OsdHandle, mut unwanted: watch::Receiver<Vec<Unwanted>>) {
    loop {
        let (pgs, mut is_stock) = (unwanted.borrow_and_update().clone(), BTreeMap::new());
        for Unwanted { pg, mapping, has_copy } in pgs {
            let map = osd.osd_map();
            let size = map.pool(pg.pool).map_or(0, |pool| pool.size.into());
            let anywhere = map.up_osds().filter(|_| !has_copy).map(Some).collect();
            let mut stock = Vec::new();
            for candidates in [mapping.acting, mapping.up, anywhere] {
                for id in candidates.into_iter().flatten() {
                    if stock.len() == size {
                        break;
                    } else if let Entry::Vacant(unknown) = is_stock.entry(id) {
                        unknown.insert(osd.is_stock(id).await.unwrap_or(false));
                    }
                    stock.extend(is_stock[&id].then_some(Some(id)));
                }
                if !stock.is_empty() {
                    // The epoch 0 leaves our `up_thru` as it is, so that nobody thinks that we have taken writes.
                    let request = MonRequest::PgTemp(pg, stock).encode(0);
                    let _ = osd.monitor_session().map(|it| it.try_send(request));
                    break;
                }
            }
        }
        if let Ok(Err(_)) = tokio::time::timeout(RETRY_INTERVAL, unwanted.changed()).await {
            return;
        }
    }
}
