//! Sends each client the OSD maps that its requests show it to lack.

use dashmap::{DashMap, Entry};

use crate::Connection;
use crate::messages::{OsdMap, maps_after};

/// The newest epoch that each client has been sent, by the id of its connection.
#[derive(Default)]
pub(super) struct SharedEpochs(DashMap<u64, u32>);

impl SharedEpochs {
    /// Sends the maps after `its_epoch`. Returns whether the client has our map, or soon will.
    pub(super) fn share(&self, map: &OsdMap, connection: &Connection, its_epoch: u32) -> bool {
        if its_epoch >= map.epoch() {
            return true;
        }
        let entry = self.0.entry(connection.id());
        let its_epoch = match &entry {
            Entry::Occupied(sent) if *sent.get() >= map.epoch() => return true,
            Entry::Occupied(sent) => its_epoch.max(*sent.get()),
            // The epoch 0 is that of a client which keeps no map.
            Entry::Vacant(_) if connection.is_closed() || its_epoch == 0 => return false,
            Entry::Vacant(_) => its_epoch,
        };
        let maps = maps_after(map, its_epoch, connection.features().unwrap_or(0));
        let is_sent = maps.is_some_and(|maps| connection.reply(maps).is_ok());
        if is_sent {
            entry.insert(map.epoch());
        }
        is_sent
    }

    pub(super) fn forget(&self, connection: &Connection) {
        self.0.remove(&connection.id());
    }
}
