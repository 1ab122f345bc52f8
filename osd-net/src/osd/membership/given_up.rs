//! Remembers which PGs' lost objects an operator has given up with `force-create-pg`.
//!
//! The maps show a loss for as long as the monitors keep them, but not that command. Without this record,
//! each restart would report the same loss again. It lies in the OSD's own part of the monitors' key-value
//! store, which `ceph osd purge` clears.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::member::Member;
use crate::osd::pgs::News;
use crate::rados::PgId;

/// How soon the record is saved again if the monitors have refused it.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// The pool, the seed and the epoch of each PG.
type Record = Vec<(i64, u32, u32)>;

fn key(osd: u32) -> String {
    format!("daemon-private/osd.{osd}/osd-net-given-up")
}

/// Gives the tracker the record. If it cannot be read, a loss is at worst reported again.
pub(super) async fn load(Member { monitor, identity, pg_inputs, .. }: &Member) {
    let command = json!({ "prefix": "config-key get", "key": key(identity.id) });
    let stored = monitor.command(&command.to_string()).await.unwrap_or_default();
    let record: Record = serde_json::from_slice(&stored).unwrap_or_default();
    let pgs = record.into_iter().map(|(pool, seed, epoch)| (PgId::new(pool, seed), epoch));
    pg_inputs.tell(News::Created(pgs.collect()));
}

/// Saves the record whenever it changes, until the task is aborted.
pub(super) async fn save_changes(member: Arc<Member>) {
    let (monitor, osd, mut saved) = (&member.monitor, member.identity.id, BTreeMap::new());
    loop {
        let changed = member.changed();
        // The view lists no PGs while the OSD is down, and that must not erase the record.
        let given_up = member.view().duties.given_up.clone();
        if given_up.is_empty() || given_up == saved {
            changed.await;
            continue;
        }
        let record: Record =
            given_up.iter().map(|(pg, epoch)| (pg.pool, pg.seed, *epoch)).collect();
        let command = json!({ "prefix": "config-key set", "key": key(osd), "val": json!(record).to_string() });
        match monitor.command(&command.to_string()).await {
            Ok(_) => saved = given_up,
            Err(error) => {
                tracing::warn!("cannot record which PGs have been given up: {error}");
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }
}
