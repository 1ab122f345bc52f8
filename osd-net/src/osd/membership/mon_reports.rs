//! Sends the monitors what an OSD's state calls for.
//!
//! | State | Message | When |
//! | --- | --- | --- |
//! | Booting | `MOSDBoot` | At once, and then ever more rarely |
//! | Active | `MOSDBeacon` | When the served PGs change, and every `osd_beacon_report_interval` |
//! | Active | `MOSDAlive` | While `up_thru` is from before a served PG became ours |
//! | Active | `MOSDPGCreated` | For each served PG of a pool that is being created |
//! | Active | `MOSDFull` | While the map does not show how full the store is |
//! | Active | `MOSDPGTemp` | While a PG is not where its objects are |
//! | Active | `MMonSubscribe` | Once, to hear of `force-create-pg` |
//! | Misplaced | `MOSDPGTemp`, `MOSDMarkMeDown` | While the map shows the OSD up |
//! | No longer active | `MOSDMarkMeDead` | Once |
//!
//! A monitor may lose a message with its session, so a new session gets each again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::complaints::Complaints;
use super::lifecycle::{Lifecycle, OsdState};
use super::member::Member;
use super::metadata::Metadata;
use crate::Connection;
use crate::osd::pgs::{PgRole, View};
use crate::rados::osd_state::{self, BACKFILL_FULL, FULL, NEAR_FULL};
use crate::rados::{ClusterErrorKind, MonRequest, OsdInfo, OsdMap, PgId, Pool};

/// The state is also checked this often, since the peers' health changes without notice.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The monitors may write a line to the cluster's log for each boot that they refuse, so the wait
/// after a boot doubles from the first of these to the second.
const BOOT_INTERVALS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));

/// After this many boots without an effect, the log says what to check.
const BOOTS_BEFORE_WARNING: u32 = 3;

/// How soon a message is sent again if the map does not show its effect.
const RESEND_INTERVAL: Duration = Duration::from_secs(5);
const PG_CREATED_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct MonReporter {
    member: Arc<Member>,
    lifecycle: Lifecycle,
    metadata: Metadata,
    complaints: Complaints,
}

/// What has been sent in one session since the OSD entered its state.
#[derive(Default)]
struct Sent {
    session_id: Option<u64>,
    /// The session in which the latest `MOSDMarkMeDead` was sent, and the last epoch up that it was for. Unlike
    /// the other fields, this is kept when the state changes.
    dead: Option<(u64, u32)>,
    boot: Repeated<()>,
    boots: u32,
    beacon: Repeated<BTreeSet<PgId>>,
    alive: Repeated<Option<u32>>,
    fullness: Repeated<u32>,
    pg_created: Repeated<Vec<PgId>>,
    pg_temps: Repeated<BTreeMap<PgId, Option<u32>>>,
    mark_down: Repeated<()>,
    has_subscribed: bool,
}

/// The content of a message that is repeated, and when it was last sent.
#[derive(Default)]
struct Repeated<T>(T, Option<Instant>);

impl<T: Clone + PartialEq> Repeated<T> {
    /// Returns whether the content has changed or the interval is over. If so, it counts as sent.
    fn is_due(&mut self, content: &T, interval: Duration) -> bool {
        let is_due = self.0 != *content || self.1.is_none_or(|sent| sent.elapsed() >= interval);
        if is_due {
            *self = Self(content.clone(), Some(Instant::now()));
        }
        is_due
    }
}

impl MonReporter {
    pub(super) fn new(member: Arc<Member>, metadata: Metadata) -> Self {
        let lifecycle = Lifecycle::new(member.identity.clone());
        Self { member, lifecycle, metadata, complaints: Complaints::default() }
    }

    /// Runs until the OSD must stop. After a panic it also has the OSD marked down, since the embedder may
    /// never get as far as a shutdown.
    pub(super) async fn run(mut self) {
        let (member, mut sent) = (self.member.clone(), Sent::default());
        while !matches!(member.state.get(), OsdState::Stopping(_)) {
            let changed = member.changed();
            self.step(&mut sent);
            let _ = timeout(CHECK_INTERVAL, changed).await;
        }
        if member.osd.0.health.has_panicked() {
            member.ask_until_down().await;
        }
    }

    fn next_state(&mut self, view: &View) -> OsdState {
        let (osd, config) =
            (self.member.osd.clone(), self.member.monitor.network.live_config.current());
        if let Some(why) = osd.0.health.reason_to_stop() {
            return OsdState::Stopping(why.to_string());
        }
        // An OSD that has never been up boots whatever its peers do, since they may all be dead.
        let has_peers = self.lifecycle.history.boot_epoch == 0
            || osd.running().is_some_and(|running| running.table.is_healthy());
        let state = self.lifecycle.advance(view, &config, osd.0.health.is_healthy() && has_peers);
        // The maps that showed the OSD up may have passed unseen, so its address tells.
        let is_ours = |info: &OsdInfo| *info.cluster_addr_vec() == self.lifecycle.osd.addr_vecs[1];
        if view.map.osd(osd.id()).is_some_and(|info| !info.up && is_ours(info)) {
            self.rebind();
        }
        if let OsdState::Stopping(why) = &state {
            osd.0.health.stop(ClusterErrorKind::Dismissed.because(why));
        }
        state
    }

    /// Takes a new cluster address for the next boot. Each peer ends its session with the old one when it sees the OSD
    /// down, which may be long after we are up again. If the address stayed, that would end a new session, and lose its messages.
    fn rebind(&mut self) {
        let Some(running) = self.member.osd.running() else { return };
        let cluster = running.table.cluster_messenger.rebind();
        self.metadata
            .iter_mut()
            .filter(|it| it.0 == "back_addr")
            .for_each(|it| it.1 = cluster.to_string());
        self.lifecycle.osd.addr_vecs[1] = cluster;
    }

    /// Measures the store, and lets the writes that have not fit go on accordingly. Returns the bits that
    /// the map should have for the store's fullness, if that is known.
    fn check_fullness(&self, map: &OsdMap) -> Option<u32> {
        let (usage, osd) = (self.member.total_and_used(), &self.member.osd.0);
        let (total, used) = usage.unwrap_or_default();
        let [near_full, full, backfill_full] =
            map.full_ratios.map(|ratio| ratio > 0.0 && used as f32 > ratio * total as f32);
        if !osd.health.has_panicked() {
            osd.overflow.handle_usage(used, near_full, &osd.refusals);
        }
        let levels = [(full, FULL), (backfill_full, BACKFILL_FULL), (near_full, NEAR_FULL)];
        let bit = levels.into_iter().find(|(is_reached, _)| *is_reached).map_or(0, |(_, bit)| bit);
        usage.map(|_| bit)
    }

    fn step(&mut self, sent: &mut Sent) {
        let (view, session) = (self.member.view(), self.member.monitor.session());
        let (map, fullness) = (&view.map, self.check_fullness(&view.map));
        self.complaints.update((&self.lifecycle.osd, self.member.support), &view, session.as_ref());
        let (state, previous) = (self.next_state(&view), self.member.state.get());
        let session_id = session.as_ref().map(Connection::id);
        if state != previous || session_id != sent.session_id {
            *sent = Sent { session_id, dead: sent.dead, ..Sent::default() };
        }
        if let Some(session) = &session {
            let osd = &self.lifecycle.osd;
            let last_up_epoch = self.lifecycle.history.last_up_epoch;
            if last_up_epoch > 0
                && map.osd(osd.id).is_some_and(|info| !info.up)
                && sent.dead.replace((session.id(), last_up_epoch))
                    != Some((session.id(), last_up_epoch))
            {
                let _ = session.try_send(osd.mark_me_dead(map));
            }
            match state {
                // Whether a boot would block a PG depends on what its other OSDs are.
                OsdState::Booting if view.duties.strangers.is_empty() => {
                    self.send_boot(session, map, sent)
                }
                OsdState::Active => {
                    send_pg_temps(session, &view, sent);
                    self.send_pgs(session, &view, sent);
                    self.send_beacon(session, &view, sent);
                    self.send_fullness(session, map, fullness, sent);
                }
                OsdState::Misplaced(_) if osd.is_up_in(map) => {
                    send_pg_temps(session, &view, sent);
                    if sent.mark_down.is_due(&(), RESEND_INTERVAL) {
                        let _ = session.try_send(osd.mark_me_down(map));
                    }
                }
                _ => {}
            }
        }
        if state != previous {
            match (&state, state.reason()) {
                (OsdState::Booting, _) if previous == OsdState::Active => {
                    tracing::warn!("the monitors have marked this OSD down, so it boots again")
                }
                (
                    OsdState::HeldByNoup | OsdState::WaitingForHealthy | OsdState::Misplaced(_),
                    Some(reason),
                ) => {
                    tracing::warn!("{reason}")
                }
                _ => {}
            }
            self.member.state.set(state);
        }
    }

    fn send_boot(&self, session: &Connection, map: &OsdMap, sent: &mut Sent) {
        let (first, longest) = BOOT_INTERVALS;
        let interval =
            first.saturating_mul(2u32.saturating_pow(sent.boots.saturating_sub(1))).min(longest);
        if sent.boot.is_due(&(), interval) {
            if sent.boots == BOOTS_BEFORE_WARNING {
                tracing::warn!("{}", OsdState::Booting.reason().unwrap_or_default());
            }
            sent.boots += 1;
            let _ = session.try_send(self.lifecycle.osd.boot(
                map,
                self.lifecycle.history,
                &self.metadata,
            ));
        }
    }

    /// Sends what the monitors must hear about PGs: `MOSDAlive` and `MOSDPGCreated`. An embedder that peers
    /// does that by itself.
    fn send_pgs(
        &self,
        session: &Connection,
        View { map, pgs, duties, .. }: &View,
        sent: &mut Sent,
    ) {
        if self.lifecycle.osd.has_own_peering {
            return;
        }
        let send = |request: MonRequest| _ = session.try_send(request.encode(map.epoch()));
        if !std::mem::replace(&mut sent.has_subscribed, true) {
            send(MonRequest::Subscribe("osd_pg_creates".into(), 0));
        }
        // Each `MOSDAlive` costs the cluster an epoch, so none is sent that the map does not need.
        let up_thru = map.osd(self.lifecycle.osd.id).map_or(0, |info| info.up_thru);
        let needed =
            pgs.by_id.values().filter(|pg| pg.role == PgRole::Sole).map(|pg| pg.resend_epoch).max();
        if needed > Some(up_thru)
            && !duties.is_contested
            && sent.alive.is_due(&needed, RESEND_INTERVAL)
        {
            send(MonRequest::Alive(map.epoch()));
        }
        let creating =
            pgs.complete().filter(|pg| map.pool(pg.pool).is_some_and(Pool::is_creating)).collect();
        if sent.pg_created.is_due(&creating, PG_CREATED_INTERVAL) {
            creating.into_iter().for_each(|pg| send(MonRequest::PgCreated(pg)));
        }
    }

    /// Sends the beacon, which lists the clean PGs. One that is declined counts as clean here, since it needs
    /// no old map and must not keep the monitors from trimming them.
    fn send_beacon(&self, session: &Connection, View { map, pgs, .. }: &View, sent: &mut Sent) {
        let (osd, mut clean_epoch) = (&self.lifecycle.osd, map.epoch());
        let mut listed: BTreeSet<_> = pgs.complete().filter(|_| !osd.has_own_peering).collect();
        self.member.osd.0.store.pg_reports.lock().retain(|id, report| {
            let Some(pg) = pgs.by_id.get(id) else { return false };
            report.state.take_if(|_| pg.mapping.acting_primary != Some(osd.id));
            if let Some((_, last_clean)) = report.state {
                clean_epoch = clean_epoch.min(last_clean);
                listed.insert(*id);
            }
            true
        });
        let interval =
            self.member.monitor.network.live_config.current().options.osd_beacon_report_interval;
        if sent.beacon.is_due(&listed, interval) {
            let _ = session.try_send(osd_state::beacon(
                map.epoch(),
                Vec::from_iter(listed),
                clean_epoch,
                interval,
            ));
        }
    }

    fn send_fullness(
        &self,
        session: &Connection,
        map: &OsdMap,
        fullness: Option<u32>,
        sent: &mut Sent,
    ) {
        let in_map = map
            .osd(self.lifecycle.osd.id)
            .map(|info| info.state() & (FULL | NEAR_FULL | BACKFILL_FULL));
        if let Some(fullness) = fullness.filter(|bits| Some(*bits) != in_map)
            && sent.fullness.is_due(&fullness, RESEND_INTERVAL)
        {
            let _ = session.try_send(osd_state::full(map.epoch(), fullness));
        }
    }
}

fn send_pg_temps(session: &Connection, View { duties, .. }: &View, sent: &mut Sent) {
    if sent.pg_temps.is_due(&duties.pg_temps, RESEND_INTERVAL) && !duties.pg_temps.is_empty() {
        let acting_sets = duties.pg_temps.iter().map(|(pg, osd)| (*pg, Vec::from_iter(*osd)));
        // The epoch 0 leaves our `up_thru` as it is.
        let _ = session.try_send(osd_state::pg_temp(0, acting_sets.collect(), true));
    }
}
