//! [`MapSource`], through which a client of the OSDs follows the map of a process.

use std::sync::Arc;

use tokio::sync::futures::Notified;

use super::mon_client::MonClient;
use crate::rados::OsdMap;

/// The place where a process keeps its current OSD map: a [`Monitor`](super::Monitor), or an OSD.
pub(crate) trait MapSource: Send + Sync {
    fn osd_map(&self) -> Arc<OsdMap>;

    /// Returns a future that ends at the first change of the map after this call.
    fn changed(&self) -> Notified<'_>;

    /// Returns the monitor client that fetches the maps, unless its OSD has stopped.
    fn mon_client(&self) -> Option<MonClient>;
}
