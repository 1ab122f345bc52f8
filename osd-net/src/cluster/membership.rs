use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::watcher::{Shared, View};
use super::{ClusterError, Monitor, OsdAddrs, OsdMap, Uuid, messages};
use crate::network::Task;
use crate::{EntityName, Message, Network};

/// Well within the 900 s after which the monitors mark a silent OSD down.
const BEACON_INTERVAL: Duration = Duration::from_secs(60);

/// How soon a request that has had no effect is repeated.
const REPEAT: Duration = Duration::from_secs(2);

/// How long the monitors get to mark a stopping OSD down.
const FAREWELL: Duration = Duration::from_secs(5);

/// An OSD's place in the cluster. It keeps the OSD up in the map: it sends beacons, and boots
/// again if it is marked down. It never touches the CRUSH map.
pub struct Membership {
    monitor: Monitor,
    osd: Osd,
    duty: Task,
}

#[derive(Clone, Copy)]
struct Osd {
    id: u32,
    uuid: Uuid,
    addrs: OsdAddrs,
}

impl Osd {
    fn is_up(&self, view: &View) -> bool {
        let info = view.osds.as_ref().and_then(|map| map.osd(self.id));
        info.is_some_and(|it| {
            it.up && it.addrs.is_some_and(|addrs| addrs.public == self.addrs.public)
        })
    }

    fn check(&self, map: &OsdMap) -> Result<(), ClusterError> {
        let Self { id, uuid, .. } = self;
        Err(ClusterError(match map.osd(*id) {
            Some(info) if info.uuid == *uuid => return Ok(()),
            Some(info) => format!(
                "osd.{id} belongs to {}, not to {uuid}: make an id with `ceph osd new {uuid}`",
                info.uuid
            ),
            None => format!("the cluster has no osd.{id}: make it with `ceph osd new {uuid} {id}`"),
        }))
    }
}

impl Membership {
    /// Boots as `osd.id`, which `ceph osd new` must have made with this UUID, and waits until the
    /// map shows it up. Each address should have a nonce that differs from the last run's.
    /// It boots only while it `is_fit`.
    pub async fn join(
        network: &Network,
        id: u32,
        uuid: Uuid,
        addrs: OsdAddrs,
        is_fit: impl Fn() -> bool + Send + 'static,
    ) -> Result<Self, ClusterError> {
        let monitor = Monitor::start(network, EntityName::osd(id), Some(addrs.public)).await?;
        let osd = Osd { id, uuid, addrs };
        osd.check(&monitor.osd_map())?;
        let duty =
            monitor.network.spawn(keep_telling(monitor.shared.clone(), move |view, map| match osd
                .is_up(view)
            {
                true => Some((
                    messages::beacon(map.epoch(), BEACON_INTERVAL.as_secs() as u32),
                    BEACON_INTERVAL,
                )),
                false => osd
                    .check(map)
                    .ok()
                    .filter(|()| is_fit())
                    .map(|()| (messages::boot(map, id, uuid, &addrs), REPEAT)),
            }));
        monitor.wait("the OSD to be marked up", move |view| osd.is_up(view).then_some(())).await?;
        Ok(Self { monitor, osd, duty })
    }

    /// Its monitor client.
    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// Asks to be marked down, and waits until the map shows that, so that clients move on at once.
    pub async fn leave(self) -> Result<(), ClusterError> {
        let Self { mut monitor, osd, duty } = self;
        drop(duty);
        monitor.timeout = FAREWELL;
        let farewell = move |_: &View, map: &OsdMap| {
            Some((messages::mark_me_down(map, osd.id, osd.addrs.public), REPEAT))
        };
        let _duty = monitor.network.spawn(keep_telling(monitor.shared.clone(), farewell));
        let marked =
            monitor.wait("the OSD to be marked down", move |view| (!osd.is_up(view)).then_some(()));
        marked.await.map_err(|_| {
            ClusterError(format!("no monitor has marked osd.{} down within {FAREWELL:?}", osd.id))
        })
    }
}

/// Sends what `word` gives: at its interval, and at once if it is of another type or the monitor
/// is another.
async fn keep_telling(
    shared: Arc<Shared>,
    word: impl Fn(&View, &OsdMap) -> Option<(Message, Duration)>,
) {
    let (mut views, mut last, mut due) = (shared.view.subscribe(), None, Instant::now());
    loop {
        {
            let view = views.borrow_and_update();
            if let (Some(connection), Some(map)) = (&view.connection, &view.osds)
                && let Some((message, interval)) = word(&view, map)
                && (last.replace((connection.id(), message.kind)) != last || Instant::now() >= due)
            {
                due = Instant::now() + interval;
                let _ = connection.try_send(message);
            }
        }
        let _ = tokio::time::timeout(REPEAT, views.changed()).await;
    }
}
