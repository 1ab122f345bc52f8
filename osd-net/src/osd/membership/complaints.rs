//! Tells the log and the cluster's log why PGs are not served, once for each pool and reason.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::Connection;
use crate::osd::pgs::{PgRole, Support, View};
use crate::rados::osd_state::OsdIdentity;

/// A PG that moves is unserved for an epoch or two, which is no cause for a warning.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Complaints {
    /// These are by the pool and the reason.
    open: BTreeMap<(i64, String), Complaint>,
    sequence: u64,
}

struct Complaint {
    due: Instant,
    is_logged: bool,
    is_sent: bool,
}

impl Complaints {
    pub(super) fn update(
        &mut self,
        (osd, support): (&OsdIdentity, Support),
        View { map, pgs, .. }: &View,
        session: Option<&Connection>,
    ) {
        // Each reason gets its first PG, that PG's role, and the number of the others.
        let mut reasons = BTreeMap::new();
        for (id, pg) in &pgs.by_id {
            if let Some(reason) = map.pool(id.pool).and_then(|it| pg.role.reason(it, support)) {
                reasons.entry((id.pool, reason)).or_insert((id, pg.role, -1)).2 += 1;
            }
        }
        self.open.retain(|key, _| reasons.contains_key(key));
        for (key, (pg, role, others)) in reasons {
            let text = match others {
                0 => format!("PG {pg} is {}", key.1),
                _ => format!("PG {pg}, like {others} more of its pool, is {}", key.1),
            };
            let may_pass = matches!(role, PgRole::SharedWith(_) | PgRole::Peering | PgRole::Stray);
            let due = Instant::now() + if may_pass { PATIENCE } else { Duration::ZERO };
            let complaint =
                self.open.entry(key).or_insert(Complaint { due, is_logged: false, is_sent: false });
            // If such a PG is not served at all, its primary says why.
            if role == PgRole::Replica || Instant::now() < complaint.due {
                continue;
            }
            if !std::mem::replace(&mut complaint.is_logged, true) {
                tracing::warn!("{text}");
            }
            if let Some(session) = session.filter(|_| !complaint.is_sent) {
                self.sequence += 1;
                complaint.is_sent =
                    session.try_send(osd.warning(map, self.sequence, &text)).is_ok();
            }
        }
    }
}
