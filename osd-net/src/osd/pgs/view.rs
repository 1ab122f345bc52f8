//! [`View`], the one place that has an OSD's current map.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use osd_net_msgr::Watched;
use tokio::sync::futures::Notified;

use super::own::{Duties, OwnPgs};
use crate::rados::OsdMap;

/// An OSD map, and what it means for this OSD. Each request is admitted by one of these.
///
/// The default has the empty map, which a standalone OSD keeps.
#[derive(Default)]
pub(crate) struct View {
    pub(crate) map: Arc<OsdMap>,
    pub(crate) pgs: Arc<OwnPgs>,
    pub(crate) duties: Duties,
    /// This rises with each view. Several may have one epoch, since other OSDs' news changes PGs too.
    pub(crate) serial: u64,
}

#[derive(Default)]
pub(crate) struct CurrentView {
    view: Watched<Arc<View>>,
    /// This repeats the view's serial number, so that a request can check it without a lock.
    serial: AtomicU64,
}

impl CurrentView {
    #[inline]
    pub(crate) fn get(&self) -> Arc<View> {
        self.view.get()
    }

    pub(crate) fn map(&self) -> Arc<OsdMap> {
        self.view.read(|view| view.map.clone())
    }

    /// Returns whether the view with this serial number is still in effect.
    #[inline]
    pub(crate) fn is_still(&self, serial: u64) -> bool {
        self.serial.load(Ordering::SeqCst) == serial
    }

    /// Returns a future that ends at the next view.
    pub(crate) fn changed(&self) -> Notified<'_> {
        self.view.changed()
    }

    pub(crate) async fn wait_for_epoch(&self, epoch: u32) -> Arc<OsdMap> {
        self.view.wait_for(|view| (view.map.epoch() >= epoch).then(|| view.map.clone())).await
    }

    /// Puts a map into effect. `change_pgs` gets the old PGs, and runs while no view is current, so no
    /// request is admitted between what it does and the new view.
    pub(crate) fn replace(
        &self,
        map: Arc<OsdMap>,
        duties: Duties,
        change_pgs: impl FnOnce(&Arc<OwnPgs>) -> Arc<OwnPgs>,
    ) {
        let _old = self.view.update(|view| {
            debug_assert!(
                map.epoch() >= view.map.epoch(),
                "an OSD never goes back to an older map"
            );
            let serial = self.serial.fetch_add(1, Ordering::SeqCst) + 1;
            let pgs = change_pgs(&view.pgs);
            std::mem::replace(view, Arc::new(View { map, pgs, duties, serial }))
        });
    }
}
