//! Reports failed peers to the monitors with `MOSDFailure`.
//!
//! A peer that does not answer may be dead, or this host may be cut off. So a failure begins as a
//! *suspicion*, and all other peers are pinged at once. It is reported only while a third of them
//! answer on the same network. Otherwise this OSD blames itself, and only writes to its own log.
//!
//! A report is cancelled when the peer answers again, is marked down or leaves the table. A new
//! monitor session gets every report again.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net_msgr::clock;
use osd_net_msgr::wire::codec::AddrVec;

use super::lifecycle::OsdState;
use super::member::Member;
use crate::Connection;
use crate::osd::heartbeat::{Cause, Interface};
use crate::osd::peers::{Peer, PeerContext, PeerTable};
use crate::rados::OsdMap;
use crate::rados::osd_state::{self, FailureReport};

/// The reports are also checked this often, because replies and causes change without an event.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A new suspicion is checked this often, so that it is reported as soon as the other peers have answered.
const QUICK_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Runs from the OSD's first boot until it is aborted.
pub(super) async fn run(member: Arc<Member>) {
    member.state.wait_for(|state| (*state == OsdState::Active).then_some(())).await;
    let mut suspicions = Suspicions::default();
    while let Some(table) = member.osd.running().map(|running| running.table.clone()) {
        let changed = member.changed();
        if let Some(session) = member.monitor.session() {
            suspicions.update(&table, (&member.osd.osd_map(), &member), &session);
        }
        // The task must not keep the table alive while it waits.
        let context = Arc::clone(&table.context);
        drop(table);
        let is_deciding = suspicions.by_osd.values().any(|it| it.reported.is_none() && it.is_new());
        tokio::select! {
            biased;
            () = changed => {}
            () = context.wake_failure_reporter.notified() => {}
            () = tokio::time::sleep(if is_deciding { QUICK_CHECK_INTERVAL } else { CHECK_INTERVAL }) => {}
        }
    }
}

#[derive(Default)]
struct Suspicions {
    /// The monitor session in which the reports were sent.
    session_id: u64,
    by_osd: BTreeMap<u32, Suspicion>,
}

struct Suspicion {
    /// The public addresses of the process that fails.
    public: AddrVec,
    since: Instant,
    /// The report that is in force, as in Ceph's `failure_pending`.
    reported: Option<FailureReport>,
    has_blamed_self: bool,
}

impl Suspicion {
    fn is_new(&self) -> bool {
        clock::now() - self.since < CHECK_INTERVAL
    }
}

impl Suspicions {
    /// Sends the reports and cancellations that bring the monitor up to date.
    fn update(
        &mut self,
        table: &PeerTable,
        (map, member): (&OsdMap, &Member),
        session: &Connection,
    ) {
        if std::mem::replace(&mut self.session_id, session.id()) != session.id() {
            self.by_osd.values_mut().for_each(|suspicion| suspicion.reported = None);
        }
        let send = |osd, public: &AddrVec, report| {
            _ = session.try_send(osd_state::failure(map, osd, public, report))
        };
        let mut peers = table.all();
        peers.retain(|peer| peer.addrs().is_some());
        let mut previous = std::mem::take(&mut self.by_osd);
        for peer in &peers {
            let (id, Some(info), Some(failure)) =
                (peer.id(), map.osd(peer.id()), Failure::of(peer))
            else {
                continue;
            };
            let public = info.public_addr_vec().clone();
            let mut suspicion =
                previous.remove(&id).filter(|it| it.public == public).unwrap_or_else(|| {
                    let since = clock::now();
                    peers
                        .iter()
                        .for_each(|other| other.update_state(|state| state.detector.ping_now()));
                    Suspicion { public, since, reported: None, has_blamed_self: false }
                });
            let is_credible = failure.is_credible(&table.context, &peers, suspicion.since);
            if !is_credible
                && !suspicion.is_new()
                && !std::mem::replace(&mut suspicion.has_blamed_self, true)
            {
                tracing::warn!(
                    "osd.{id} is not reported, since too few other OSDs answer: check this host's network and firewall"
                );
            }
            let report = failure.report(&table.context).filter(|report| {
                // The monitors act on a single immediate report, so `has_vote` limits only the others.
                is_credible
                    && (matches!(report, FailureReport::Immediate) || has_vote(map, member, id))
            });
            if report.as_ref().map(discriminant) != suspicion.reported.as_ref().map(discriminant) {
                send(id, &suspicion.public, report.unwrap_or(FailureReport::StillAlive));
                suspicion.reported = report;
            }
            self.by_osd.insert(id, suspicion);
        }
        // The monitors ignore a cancellation for an OSD that they have marked down by now.
        for (id, suspicion) in previous.iter().filter(|(_, it)| it.reported.is_some()) {
            send(*id, &suspicion.public, FailureReport::StillAlive);
        }
    }
}

/// Returns whether this OSD may report that `target` is silent.
///
/// The monitors want reports from two CRUSH hosts, so that one machine's fault marks no healthy OSD down.
/// But they count an OSD without a host as a host of its own, and ours is often under a root of its own. So
/// of the hosts on one machine only one votes: that of a stock OSD, or else that of the lowest id.
fn has_vote(map: &OsdMap, member: &Member, target: u32) -> bool {
    let whoami = member.identity.id;
    let host_of = |osd| map.crush().ok()?.host_of(osd);
    let beside: Vec<_> = map.osds_beside(whoami).map(|(osd, _)| osd).collect();
    let voter =
        beside.iter().copied().chain([whoami]).min_by_key(|osd| (!member.is_stock(*osd), *osd));
    beside.contains(&target)
        || voter.is_some_and(|voter| {
            voter == whoami || host_of(voter).is_some_and(|it| Some(it) == host_of(whoami))
        })
}

/// The most definite failure of one of a peer's interfaces.
struct Failure {
    osd: u32,
    interface: Interface,
    cause: Cause,
    unanswered_for: Duration,
    has_replied_before: bool,
}

impl Failure {
    fn of(peer: &Peer) -> Option<Self> {
        let detector = &peer.state().detector;
        let failures =
            Interface::BOTH.into_iter().filter_map(|it| Some((detector.failure(it)?, it)));
        let ((cause, unanswered_for), interface) = failures.max_by_key(|(failure, _)| *failure)?;
        Some(Self {
            osd: peer.id(),
            interface,
            cause,
            unanswered_for,
            has_replied_before: detector.has_replied(interface),
        })
    }

    /// Returns whether a third of the other peers have answered on this interface since that time.
    /// Where there is no other peer, this one must have answered before, and have stopped its pings.
    fn is_credible(&self, context: &PeerContext, peers: &[Peer], since: Instant) -> bool {
        let has_answered = |other: &&Peer| {
            let state = other.state();
            let last_reply = state.interfaces[self.interface as usize].round_trips.last;
            state.detector.failure(self.interface).is_none()
                && last_reply.is_some_and(|(time, _)| time >= since)
        };
        let messenger = &context.heartbeat_messengers[self.interface as usize];
        match peers.len() - 1 {
            0 => {
                self.has_replied_before
                    && !messenger.has_ping_from(self.osd, self.unanswered_for / 2)
            }
            others => 3 * peers.iter().filter(has_answered).count() >= others,
        }
    }

    /// Returns the report that is due, if any. One immediate report is enough to mark an OSD down, and a
    /// firewall refuses connections too. So for that, the OSD's own sessions to us must have closed as well.
    fn report(&self, context: &PeerContext) -> Option<FailureReport> {
        let has_gone =
            || context.heartbeat_messengers.iter().all(|it| it.has_lost_session_from(self.osd));
        if self.cause == Cause::Refused && has_gone() {
            return Some(FailureReport::Immediate);
        }
        (self.unanswered_for >= context.config().grace)
            .then_some(FailureReport::FailedFor(self.unanswered_for))
    }
}
