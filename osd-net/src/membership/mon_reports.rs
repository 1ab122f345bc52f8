//! Sends the monitors what an OSD's state calls for.
//!
//! | State | Message | When |
//! | --- | --- | --- |
//! | Booting | `MOSDBoot` | At once, and then ever more rarely |
//! | Active | `MOSDBeacon` | When the served PGs change, and every `osd_beacon_report_interval` |
//! | Active | `MOSDAlive` | While `up_thru` is from before a served PG became ours |
//! | Active | `MOSDPGCreated` | For each served PG of a pool that is being created |
//! | Active | `MOSDFull` | While the map does not show how full the store is |
//! | No longer active | `MOSDMarkMeDead` | Once |
//!
//! A monitor may lose a message with its session, so a new session gets each again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::lifecycle::{Lifecycle, OsdState};
use super::metadata::Metadata;
use super::store::{FULLNESS_BITS, StoreStatus};
use crate::Connection;
use crate::config::LiveConfig;
use crate::messages::{MonRequest, OsdMap, PgId, Pool, osd_state};
use crate::monitor::MonSubscription;
use crate::pgs::{OwnPgs, PgRole};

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

pub(super) struct MonReporter<F> {
    pub(super) lifecycle: Lifecycle,
    pub(super) metadata: Metadata,
    pub(super) config: Arc<LiveConfig>,
    pub(super) store: Arc<StoreStatus>,
    pub(super) is_healthy: F,
    pub(super) state: watch::Sender<OsdState>,
}

/// What has been sent in one session since the OSD entered its state.
#[derive(Default)]
struct Sent {
    session_id: Option<u64>,
    /// The session and the last epoch up of the latest `MOSDMarkMeDead`. This outlasts the state.
    dead: Option<(u64, u32)>,
    boot: Repeated<()>,
    boots: u32,
    beacon: Repeated<BTreeSet<PgId>>,
    alive: Repeated<Option<u32>>,
    fullness: Repeated<u32>,
    pg_created: Repeated<Vec<PgId>>,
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

impl<F: Fn() -> bool> MonReporter<F> {
    /// Runs until the OSD must stop.
    pub(super) async fn run(mut self, mut monitor: MonSubscription) {
        let mut sent = Sent::default();
        while !matches!(*self.state.borrow(), OsdState::Stopping(_)) {
            self.step(&monitor, &mut sent);
            let _ = tokio::time::timeout(CHECK_INTERVAL, monitor.changed()).await;
        }
    }

    fn step(&mut self, monitor: &MonSubscription, sent: &mut Sent) {
        let ((map, pgs), session) = (monitor.map_and_pgs(), monitor.session());
        let state = self.lifecycle.advance(&map, &self.config.current(), (self.is_healthy)());
        let previous = self.state.borrow().clone();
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
                let _ = session.try_send(osd.mark_me_dead(&map));
            }
            match state {
                OsdState::Booting => self.send_boot(session, &map, sent),
                OsdState::Active => {
                    self.send_pgs(session, &map, &pgs, sent);
                    self.send_fullness(session, &map, sent);
                }
                _ => {}
            }
        }
        if state != previous {
            match (&state, state.reason()) {
                (OsdState::Booting, _) if previous == OsdState::Active => {
                    tracing::warn!("the monitors have marked this OSD down, so it boots again")
                }
                (OsdState::HeldByNoup | OsdState::WaitingForHealthy, Some(reason)) => {
                    tracing::warn!("{reason}")
                }
                _ => {}
            }
            self.state.send_replace(state);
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

    fn send_pgs(&self, session: &Connection, map: &OsdMap, pgs: &OwnPgs, sent: &mut Sent) {
        let served: BTreeSet<_> = pgs.with_role(PgRole::Sole).collect();
        // Each `MOSDAlive` costs the cluster an epoch, so none is sent that the map does not need.
        let up_thru = map.osd(self.lifecycle.osd.id).map_or(0, |info| info.up_thru);
        let needed =
            pgs.by_id.values().filter(|pg| pg.role == PgRole::Sole).map(|pg| pg.resend_epoch).max();
        if needed > Some(up_thru) && sent.alive.is_due(&needed, RESEND_INTERVAL) {
            let _ = session.try_send(MonRequest::Alive(map.epoch()).encode(map.epoch()));
        }
        let creating = served
            .iter()
            .copied()
            .filter(|pg| map.pool(pg.pool).is_some_and(Pool::is_creating))
            .collect();
        if sent.pg_created.is_due(&creating, PG_CREATED_INTERVAL) {
            creating
                .into_iter()
                .for_each(|pg| _ = session.try_send(MonRequest::PgCreated(pg).encode(map.epoch())));
        }

        let mut peered = self.store.pg_reports.lock();
        peered.retain(|pg, _| {
            pgs.by_id
                .get(pg)
                .is_some_and(|pg| pg.mapping.acting_primary == Some(self.lifecycle.osd.id))
        });
        let clean_epoch =
            peered.values().map(|(_, clean_epoch)| *clean_epoch).fold(map.epoch(), u32::min);
        let listed: BTreeSet<_> = served.into_iter().chain(peered.keys().copied()).collect();
        let interval = self.config.current().options.osd_beacon_report_interval;
        if sent.beacon.is_due(&listed, interval) {
            let _ = session.try_send(osd_state::beacon(
                map.epoch(),
                Vec::from_iter(listed),
                clean_epoch,
                interval,
            ));
        }
    }

    fn send_fullness(&self, session: &Connection, map: &OsdMap, sent: &mut Sent) {
        let in_map = map.osd(self.lifecycle.osd.id).map(|info| info.state() & FULLNESS_BITS);
        if let Some(fullness) = self.store.fullness(map).filter(|bits| Some(*bits) != in_map)
            && sent.fullness.is_due(&fullness, RESEND_INTERVAL)
        {
            let _ = session.try_send(osd_state::full(map.epoch(), fullness));
        }
    }
}
