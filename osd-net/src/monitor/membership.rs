//! Boots an OSD into the cluster, keeps it up in the OSD map, and has it marked down at the end.
//!
//! Call [`Membership::join`] and later [`Membership::leave`]. In between, the state follows from
//! the newest OSD map. The states have the names of Ceph's OSD states.
//!
//! | State | Holds while | Sends |
//! | --- | --- | --- |
//! | Booting | The map does not show the OSD up at this process's address | `MOSDBoot`, every 2 s |
//! | Waiting for healthy | The same, but too few peers answer heartbeats | Nothing |
//! | Active | The map shows the OSD up at this process's address | `MOSDBeacon`, every 60 s |
//! | Stopping | `leave` waits for a map that shows the OSD down | `MOSDMarkMeDown`, every 2 s |
//!
//! An OSD that is wrongly marked down therefore boots again. The CRUSH map is never changed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::handle::Monitor;
use super::mon_client::{MonClient, MonState};
use crate::messages::{ClusterError, OsdAddrs, OsdMap, Uuid, mon};
use crate::network::{Network, TaskGuard};
use crate::{EntityName, Message};

/// This is well within `mon_osd_report_timeout`, the 900 s after which the monitors mark an OSD
/// down that sends no beacon.
const BEACON_INTERVAL: Duration = Duration::from_secs(60);

/// How soon a request is sent again if the map does not show its effect.
const RESEND_INTERVAL: Duration = Duration::from_secs(2);

/// How long a stopping OSD waits for the monitors to mark it down.
const MARK_DOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps an OSD up in the map. If it is dropped without [`leave`](Self::leave), the OSD stays up
/// until its peers report it.
pub(crate) struct Membership {
    monitor: Monitor,
    osd: OsdIdentity,
    boot_and_beacon_task: TaskGuard,
}

#[derive(Clone, Copy)]
struct OsdIdentity {
    id: u32,
    uuid: Uuid,
    addrs: OsdAddrs,
}

impl OsdIdentity {
    /// Returns whether the map shows this very process up, and not an earlier one with the same id.
    fn is_up_in(&self, map: &OsdMap) -> bool {
        map.osd(self.id).is_some_and(|info| {
            info.up && info.addrs.is_some_and(|addrs| addrs.public == self.addrs.public)
        })
    }

    fn is_up(&self, state: &MonState) -> bool {
        state.osd_map.as_ref().is_some_and(|map| self.is_up_in(map))
    }

    /// Checks that the map has this OSD's id, and gives it to this OSD's UUID.
    fn check_uuid(&self, map: &OsdMap) -> Result<(), ClusterError> {
        let Self { id, uuid, .. } = self;
        match map.osd(*id) {
            Some(info) if info.uuid == *uuid => Ok(()),
            Some(info) => Err(ClusterError(format!(
                "osd.{id} belongs to {}, not to {uuid}: make an id with `ceph osd new {uuid}`",
                info.uuid
            ))),
            None => Err(ClusterError(format!(
                "the cluster has no osd.{id}: make it with `ceph osd new {uuid} {id}`"
            ))),
        }
    }
}

impl Membership {
    /// Boots as `osd.id`, and waits until the map shows it up. `ceph osd new` must have made the
    /// OSD with this UUID.
    ///
    /// Each address should have a nonce that differs from the last run's. No `MOSDBoot` is sent
    /// while `is_healthy` returns false.
    pub(crate) async fn join(
        network: &Network,
        id: u32,
        uuid: Uuid,
        addrs: OsdAddrs,
        is_healthy: impl Fn() -> bool + Send + 'static,
    ) -> Result<Self, ClusterError> {
        let monitor = Monitor::start(network, EntityName::osd(id), Some(addrs.public)).await?;
        let osd = OsdIdentity { id, uuid, addrs };
        osd.check_uuid(&monitor.osd_map())?;

        let boot_or_beacon = move |map: &OsdMap| {
            if osd.is_up_in(map) {
                Some((mon::osd_beacon(map.epoch(), BEACON_INTERVAL), BEACON_INTERVAL))
            } else if osd.check_uuid(map).is_ok() && is_healthy() {
                Some((mon::osd_boot(map, id, uuid, &addrs), RESEND_INTERVAL))
            } else {
                None
            }
        };
        let task = network.spawn(send_periodically(monitor.client.clone(), boot_or_beacon));
        let marked_up = move |state: &MonState| osd.is_up(state).then_some(());
        monitor.wait_for("the OSD to be marked up", marked_up).await?;
        Ok(Self { monitor, osd, boot_and_beacon_task: task })
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// Asks to be marked down, and waits until the map shows that. Clients then turn to other OSDs
    /// at once, and need not wait for a failure report.
    pub(crate) async fn leave(self) -> Result<(), ClusterError> {
        let Self { mut monitor, osd, boot_and_beacon_task } = self;
        drop(boot_and_beacon_task);
        monitor.timeout = MARK_DOWN_TIMEOUT;

        let mark_me_down = move |map: &OsdMap| {
            Some((mon::osd_mark_me_down(map, osd.id, osd.addrs.public), RESEND_INTERVAL))
        };
        let _task = monitor.network.spawn(send_periodically(monitor.client.clone(), mark_me_down));
        let marked_down = move |state: &MonState| (!osd.is_up(state)).then_some(());
        monitor.wait_for("the OSD to be marked down", marked_down).await.map_err(|_| {
            let id = osd.id;
            ClusterError(format!(
                "no monitor has marked osd.{id} down within {MARK_DOWN_TIMEOUT:?}"
            ))
        })
    }
}

/// Sends the message that `next_message` gives for the newest map, and repeats it at the interval
/// that comes with it. A message of another type, or one for a new session, is sent at once.
async fn send_periodically(
    client: Arc<MonClient>,
    next_message: impl Fn(&OsdMap) -> Option<(Message, Duration)>,
) {
    let mut states = client.state.subscribe();
    let mut last_session_and_type = None;
    let mut resend_at = Instant::now();
    loop {
        {
            let state = states.borrow_and_update();
            if let (Some(connection), Some(map)) = (&state.connection, &state.osd_map)
                && let Some((message, interval)) = next_message(map)
            {
                let session_and_type = Some((connection.id(), message.kind));
                if session_and_type != last_session_and_type || Instant::now() >= resend_at {
                    last_session_and_type = session_and_type;
                    resend_at = Instant::now() + interval;
                    let _ = connection.try_send(message);
                }
            }
        }
        let _ = tokio::time::timeout(RESEND_INTERVAL, states.changed()).await;
    }
}
