//! Passes new OSD maps on to the OSDs whose heartbeats or messages show that they lack them.
//!
//! The monitors give each new map to only one OSD, and count on the heartbeats to spread it. A Ceph
//! OSD takes maps only on its cluster messenger.

use std::sync::{Arc, Weak};

use dashmap::DashMap;

use super::liveness::osd_of;
use crate::rados::{OsdMap, OsdPing, Ping, maps_after};
use crate::{Connection, EntityType, Messenger};

pub(crate) struct MapSharing {
    cluster_messenger: Weak<dyn Messenger>,
    /// The newest epoch that each OSD has shown or has been sent.
    known: DashMap<u32, u32>,
}

impl MapSharing {
    pub(crate) fn new(cluster_messenger: &Arc<dyn Messenger>) -> Arc<Self> {
        Arc::new(Self {
            cluster_messenger: Arc::downgrade(cluster_messenger),
            known: DashMap::new(),
        })
    }

    /// Tells the sender of a ping what its epoch shows it to lack: the newer maps, or that it is down.
    pub(super) fn answer(&self, map: &OsdMap, heartbeats: &Connection, ping: Ping) {
        let Some(sender) = osd_of(heartbeats) else { return };
        match ping.encode_you_died(sender, map) {
            Some(you_died) => _ = heartbeats.reply(OsdPing::message(you_died)),
            None => _ = self.share(map, sender, ping.map_epoch, heartbeats.features()),
        }
    }

    /// Sends `osd` the maps after `its_epoch`, unless they have been sent or either of us is down.
    pub(crate) fn share(
        &self,
        map: &OsdMap,
        osd: u32,
        its_epoch: u32,
        features: Option<u64>,
    ) -> Option<()> {
        let info = map.osd(osd).filter(|info| info.up)?;
        let messenger =
            self.cluster_messenger.upgrade().filter(|it| map.is_up(it.name().id() as u32))?;
        // The entry stays locked until the maps are queued, so that no message of another thread gets ahead of them.
        let mut known = self.known.entry(osd).or_default();
        let has = its_epoch.min(map.epoch()).max(*known).max(info.up_from.saturating_sub(1));
        if has < map.epoch() {
            let maps = maps_after(map, has, features?)?;
            let addr = info.cluster_addr_vec().msgr2_towards(messenger.local_addr()?.socket())?;
            // A full queue must not refuse the maps, since the messages that follow would wait for them.
            messenger.connection(EntityType::OSD, addr).reply(maps).ok()?;
        }
        *known = has.max(map.epoch());
        Some(())
    }
}
