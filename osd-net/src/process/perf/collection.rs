//! Gathers all the counters of one `Network`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Weak;

use osd_net_msgr::Workers;
use osd_net_msgr::runtime::{BudgetView, WorkerView};
use parking_lot::Mutex;

use super::section::{Section, SectionSource, Value};
use super::workers;

/// The counterpart of Ceph's `PerfCountersCollection`. It keeps no thread or device alive.
pub(crate) struct PerfCollection {
    workers: Vec<WorkerView>,
    budget: BudgetView,
    #[cfg(feature = "rdma")]
    dispatcher: Weak<osd_net_rdma::Dispatcher>,
    sources: Mutex<Vec<Weak<dyn SectionSource>>>,
    /// The values at the latest `perf reset`. A reset never changes the live counters.
    pub(super) baseline: Mutex<SavedValues>,
    /// The histograms at the latest export, so that the next one records only new samples.
    pub(super) exported: Mutex<SavedValues>,
}

/// Values by the names of their section and their counter.
type SavedValues = HashMap<(String, Cow<'static, str>), Value>;

impl PerfCollection {
    pub(crate) fn new(
        workers: &Workers,
        #[cfg(feature = "rdma")] dispatcher: Weak<osd_net_rdma::Dispatcher>,
    ) -> Self {
        Self {
            workers: workers.views(),
            budget: workers.budget(),
            #[cfg(feature = "rdma")]
            dispatcher,
            sources: Mutex::default(),
            baseline: Mutex::default(),
            exported: Mutex::default(),
        }
    }

    /// Adds a section, which is shown until its source is dropped.
    pub(crate) fn add_source(&self, source: Weak<dyn SectionSource>) {
        let mut sources = self.sources.lock();
        sources.retain(|source| source.strong_count() > 0);
        sources.push(source);
    }

    pub(super) fn read_sections(&self) -> Vec<Section> {
        let mut sections = workers::sections(&self.workers);
        sections.push(workers::memory_section(&self.budget));
        #[cfg(feature = "rdma")]
        sections.extend(self.rdma_devices().iter().flat_map(super::rdma::sections));
        let sources: Vec<_> = self.sources.lock().iter().filter_map(Weak::upgrade).collect();
        sections.extend(sources.iter().map(|source| source.read_section()));
        sections
    }

    /// Returns the status of each open RDMA device.
    #[cfg(feature = "rdma")]
    pub(crate) fn rdma_devices(&self) -> Vec<osd_net_rdma::DeviceStatus> {
        self.dispatcher.upgrade().map(|dispatcher| dispatcher.status()).unwrap_or_default()
    }
}
