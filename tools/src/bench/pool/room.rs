//! [`Room`], which says how large a job may be without filling its pool.

use anyhow::ensure;
use osd_net::client::Wait;
use serde_json::Value;

use super::access::PoolAccess;
use crate::output::print_note;
use crate::table;

/// A job may take this share of the free space. Ceph warns of an OSD a tenth before it is full, and no pool fills
/// its OSDs evenly.
const SHARE_OF_FREE_SPACE: f64 = 0.8;

/// What a job may add to a pool.
pub(in crate::bench) struct Room {
    bytes: u64,
    objects: u64,
}

impl Room {
    /// Takes the quotas from the map, and the usage from `ceph df`. That has nothing before the manager's first
    /// report, and the run then ends once the pool is full. With `osds`, all objects go to those OSDs.
    ///
    /// # Errors
    ///
    /// Fails if the pool is full already.
    pub(in crate::bench) async fn measure(
        access: &PoolAccess,
        osds: &[u32],
    ) -> anyhow::Result<Self> {
        let pool = &access.pool;
        ensure!(!pool.is_full(), Wait::Room);
        let df = access.monitor.command(r#"{"prefix": "df", "format": "json"}"#).await;
        let df = df.inspect_err(|why| {
            print_note(format_args!("bench-osd: cannot check the pool's free space: {why}"))
        });
        let df: Value = serde_json::from_slice(&df.unwrap_or_default()).unwrap_or_default();
        let entry = df["pools"].as_array().into_iter().flatten().find(|it| it["id"] == pool.id);
        let stat = |key: &str| entry.and_then(|it| it["stats"][key].as_u64()).unwrap_or(0);
        // A pool counts as full as soon as it has reached a quota.
        let below = |quota: u64, used| {
            quota.checked_sub(1).map_or(u64::MAX, |most| most.saturating_sub(used))
        };

        // `max_avail` assumes that the objects spread over all PGs, and an OSD is in only some.
        let pgs =
            Vec::from_iter((0..pool.pg_num).filter_map(|seed| access.placements.of_hash(seed)));
        let has_target =
            |members: &[u32]| osds.is_empty() || osds.iter().any(|osd| members.contains(osd));
        let spread = pgs.iter().filter(|pg| has_target(&pg.members.write)).count() as f64
            / pgs.len().max(1) as f64;
        let free = match stat("max_avail") {
            0 => u64::MAX,
            bytes => (bytes as f64 * spread * SHARE_OF_FREE_SPACE) as u64,
        };
        Ok(Self {
            bytes: free.min(below(pool.quota_max_bytes, stat("stored"))),
            objects: below(pool.quota_max_objects, stat("objects")),
        })
    }

    /// Returns how often these objects and bytes fit.
    pub(in crate::bench) fn times(&self, objects: u64, bytes: u64) -> u64 {
        (self.objects / objects).min(self.bytes / bytes)
    }

    pub(in crate::bench) fn check(&self, objects: u64, bytes: u64) -> anyhow::Result<()> {
        let advice = "lower --objects, --size or --depth, and see `ceph df detail`";
        let [needed, room] = [bytes, self.bytes].map(table::rounded_size);
        ensure!(
            bytes <= self.bytes,
            "the job would fill the pool, since it needs {needed} and may take {room}: {advice}"
        );
        ensure!(
            objects <= self.objects,
            "the job would fill the pool, since it needs {objects} objects and the quota leaves {}: {advice}",
            self.objects
        );
        Ok(())
    }
}
