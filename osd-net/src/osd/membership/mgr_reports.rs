//! Tells the manager the state of the OSD's store and PGs. `ceph status`, `ceph df` and
//! `ceph osd ok-to-stop` depend on that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use osd_net_msgr::clock;

use super::member::Member;
use super::mgr_figures::{Figures, ping_times};
use super::pg_stat::Place;
use crate::Message;
use crate::osd::pgs::{OwnPg, OwnPgs, View};
use crate::osd::store::PgReport;
use crate::rados::mgr::{self, MgrWishes, OsdStat};
use crate::rados::pg::PgStat;
use crate::rados::{OsdMap, PgId};

pub(super) struct MgrReporter {
    member: Arc<Member>,
    figures: Figures,
    /// Each PG as it was last reported, with the epoch and the time since which it has been so.
    unchanged_since: BTreeMap<PgId, (OwnPg, (u32, SystemTime))>,
    /// The bytes that the store holds of each pool. The manager keeps a pool's figure until it is replaced.
    pool_bytes: BTreeMap<i64, u64>,
}

impl MgrReporter {
    pub(super) fn new(member: Arc<Member>) -> Self {
        Self {
            member,
            figures: Figures::default(),
            unchanged_since: BTreeMap::new(),
            pool_bytes: BTreeMap::new(),
        }
    }

    /// Encodes the next reports. There are none while the OSD is down, since its PGs are then another's to report.
    pub(super) fn encode(&mut self, wishes: MgrWishes) -> Vec<Message> {
        let Some(stats) = self.encode_stats(wishes) else { return Vec::new() };
        vec![stats, self.figures.encode_report(&self.member, wishes)]
    }

    /// Encodes an `MPGStats`.
    fn encode_stats(&mut self, wishes: MgrWishes) -> Option<Message> {
        let member = self.member.clone();
        // The number is taken first, so that a report which `flush_pg_stats` has promised has nothing older.
        let sequence = member.reports.fetch_add(1, Ordering::SeqCst).wrapping_add(1);
        let (View { map, pgs, .. }, whoami) = (&*member.view(), member.identity.id);
        let up_from = map.osd(whoami).filter(|_| member.identity.is_up_in(map))?.up_from;
        // The manager compares the times with its own clock, which is that of the monitors.
        let now = member
            .monitor
            .network
            .auth
            .connect_with
            .as_ref()
            .map_or_else(clock::system_time, |it| it.now());
        self.record_changes(map, pgs, now);

        let (reports, no_report) =
            (member.osd.0.store.pg_reports.lock().clone(), PgReport::default());
        self.pool_bytes.retain(|pool, _| map.pool(*pool).is_some());
        self.pool_bytes.values_mut().for_each(|bytes| *bytes = 0);
        for (pg, usage) in reports.iter().filter_map(|(pg, report)| Some((pg, report.usage?))) {
            let bytes = self.pool_bytes.entry(pg.pool).or_default();
            *bytes = bytes.saturating_add(usage.bytes);
        }

        let pg_stats = self.unchanged_since.iter().filter_map(|(id, (pg, since))| {
            let report = reports.get(id).unwrap_or(&no_report);
            let place = Place { whoami, map, pool: map.pool(id.pool)?, pg, since: *since, now };
            Some((*id, PgStat { reported_seq: sequence.into(), ..place.stat(report)? }))
        });
        let (total_bytes, used_bytes) = member.total_and_used().unwrap_or_default();
        // A store whose count has panicked must not pass for an empty one.
        if member.osd.0.health.has_panicked() {
            return None;
        }
        let osd_stat = OsdStat {
            total_bytes,
            used_bytes,
            up_from,
            sequence,
            pg_count: pgs.by_id.len() as u32,
            commit_latency: self.figures.commit_latency(&member, wishes.stats_period),
            ping_times: ping_times(&member.osd.peers(), now),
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
