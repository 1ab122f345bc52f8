//! [`MapSource`], through which a client of the OSDs follows the map of a process.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::futures::Notified;

use super::mon_client::MonClient;
use crate::Message;
use crate::rados::OsdMap;

/// The place where a process keeps its current OSD map: a [`Monitor`](super::Monitor), or an OSD.
#[async_trait]
pub(crate) trait MapSource: Send + Sync {
    fn osd_map(&self) -> Arc<OsdMap>;

    /// Returns a future that ends at the first change of the map after this call.
    fn changed(&self) -> Notified<'_>;

    /// Returns the monitor client that fetches the maps, unless its OSD has stopped.
    fn mon_client(&self) -> Option<MonClient>;

    /// Takes an `MOSDMap` from an OSD.
    fn handle_peers_maps(&self, message: &Message) {
        self.mon_client().inspect(|client| client.handle_peers_maps(message));
    }

    /// Asks the monitors for the epoch of their newest map. Returns `None` if they do not answer in time.
    async fn newest_epoch(&self) -> Option<u32> {
        self.mon_client()?.newest_epoch().await.ok()
    }
}
