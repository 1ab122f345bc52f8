//! Asks the monitors what kind of OSD another one is, and asks former members of a PG what they hold.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::member::Member;
use super::metadata::{self, OsdKind};
use crate::EntityType;
use crate::osd::pgs::{News, View};
use crate::rados::pg::{PgMessage, PgQuery, Query};
use crate::rados::{OsdMap, PgId};

/// How soon a question is asked again. A stock OSD drops a query if the PG has changed since.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Runs until it is aborted.
pub(super) async fn run(member: Arc<Member>) {
    tokio::join!(identify(&member), query(&member));
}

/// Looks up the OSDs that share a PG with this one, and those on this machine, which share its vote on failures.
async fn identify(member: &Member) {
    loop {
        let (changed, view) = (member.changed(), member.view());
        let on_this_machine =
            view.map.osds_beside(member.identity.id).map(|(id, it)| (id, it.up_from));
        for (osd, up_from) in view.duties.strangers.iter().copied().chain(on_this_machine) {
            let kind = kind_of(member, osd, up_from).await;
            if let Some(kind) = kind.filter(|_| view.duties.strangers.contains(&(osd, up_from))) {
                let peers = kind != OsdKind::WithoutPeering;
                member.pg_inputs.tell(News::Peers { osd, up_from, peers });
            }
        }
        let _ = timeout(RETRY_INTERVAL, changed).await;
    }
}

async fn kind_of(member: &Member, osd: u32, up_from: u32) -> Option<OsdKind> {
    let known = member.kinds.lock().get(&osd).copied().filter(|it| it.0 == up_from);
    if let Some((_, kind)) = known {
        return Some(kind);
    }
    let kind = metadata::kind_of(&member.monitor, osd).await.ok()?;
    member.kinds.lock().insert(osd, (up_from, kind));
    Some(kind)
}

/// Sends each query once in each epoch, and again after the interval.
async fn query(member: &Member) {
    let (mut asked, mut asked_since) = (BTreeSet::new(), (0, Instant::now()));
    loop {
        let (changed, view) = (member.changed(), member.view());
        let View { map, duties, .. } = &*view;
        if asked_since.0 != map.epoch() || asked_since.1.elapsed() >= RETRY_INTERVAL {
            (asked, asked_since) = (BTreeSet::new(), (map.epoch(), Instant::now()));
        }
        for (osd, pg) in duties.queries.iter().filter(|query| asked.insert(**query)) {
            send_query(member, map, *osd, *pg);
        }
        let _ = timeout(RETRY_INTERVAL, changed).await;
    }
}

/// Only a replicated PG's primary may send a query, because a stock primary aborts on one.
fn send_query(member: &Member, map: &OsdMap, osd: u32, pg: PgId) -> Option<()> {
    let messenger = &member.osd.running()?.table.cluster_messenger;
    let info = map.osd(osd)?;
    let addr = info.cluster_addr_vec().msgr2_towards(messenger.local_addr()?.socket())?;
    let query =
        Query { pgid: pg.into(), query: PgQuery { epoch_sent: map.epoch(), ..PgQuery::default() } };
    messenger
        .connection(EntityType::OSD, addr)
        .try_send(PgMessage::from(query).encode(info.features))
        .ok()
}
