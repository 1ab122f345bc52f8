//! In a cluster, applies each new OSD map to the peer table, and reports failed peers to the
//! monitors with `MOSDFailure`.
//!
//! Each peer is either reported or not:
//!
//! | State | Event | What is sent | Next state |
//! | --- | --- | --- | --- |
//! | Not reported | An interface fails | A failure report | Reported |
//! | Reported | The cause or the peer's address changes | A new failure report | Reported |
//! | Reported | The peer answers again, is marked down, or leaves the table | A cancellation | Not reported |
//! | Reported | There is a new monitor session | Nothing, so the failure is reported again | Not reported |

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::peer::Peer;
use super::table::PeerTable;
use crate::heartbeat::{Cause, Interface};
use crate::messages::OsdMap;
use crate::messages::mon::{self, FailureReport};
use crate::monitor::MonSubscription;
use crate::{Connection, EntityAddr};

/// The reports are also checked this often, because a failure's cause can change without an event.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until it is aborted, or until the table is dropped.
pub(crate) async fn run_failure_reporter(table: Weak<PeerTable>, mut monitor: MonSubscription) {
    let mut sent = SentReports::default();
    while let Some(table) = table.upgrade() {
        let (map, session) = monitor.latest();
        table.apply_osd_map(&map);
        if let Some(session) = session {
            sent.update(&table, &map, &session);
        }
        // The task must not keep the table alive while it waits.
        let context = Arc::clone(&table.context);
        drop(table);
        tokio::select! {
            () = monitor.changed() => {}
            () = context.wake_failure_reporter.notified() => {}
            () = tokio::time::sleep(CHECK_INTERVAL) => {}
        }
    }
}

/// The failure reports that are in force in one monitor session, like Ceph's `failure_pending`.
#[derive(Default)]
struct SentReports {
    session_id: u64,
    /// The public address and the cause that were reported, by OSD id.
    by_osd: HashMap<u32, (EntityAddr, Cause)>,
}

impl SentReports {
    /// Sends the reports and cancellations that bring the monitor up to date.
    fn update(&mut self, table: &PeerTable, map: &OsdMap, session: &Connection) {
        if self.session_id != session.id() {
            self.session_id = session.id();
            self.by_osd.clear();
        }
        let send =
            |osd, addr, report| _ = session.try_send(mon::osd_failure(map, osd, addr, report));
        let mut previous = std::mem::take(&mut self.by_osd);
        for peer in table.all() {
            let Some((addr, cause, failed_for)) = current_failure(&peer) else { continue };
            if previous.remove(&peer.id()) != Some((addr, cause)) {
                let report = match cause {
                    Cause::Silent => FailureReport::FailedFor(failed_for),
                    _ => FailureReport::Immediate,
                };
                send(peer.id(), addr, report);
            }
            self.by_osd.insert(peer.id(), (addr, cause));
        }
        // The monitors ignore a cancellation for an OSD that they have marked down by now.
        for (osd, (addr, _)) in previous {
            send(osd, addr, FailureReport::StillAlive);
        }
    }
}

/// If a peer has addresses and is failing, returns its public address, the most definite cause,
/// and how long it has not answered.
fn current_failure(peer: &Peer) -> Option<(EntityAddr, Cause, Duration)> {
    // The address is read under the state's lock, so that both belong to the same process.
    let state = peer.state();
    let failures = Interface::BOTH.into_iter().filter_map(|it| state.detector.failure(it));
    let (cause, failed_for) = failures.max()?;
    Some((peer.addrs()?.public, cause, failed_for))
}
