//! Gathers all the counters of one `Network`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use osd_net_msgr::Workers;
use osd_net_msgr::runtime::{BudgetView, WorkerView};
use parking_lot::Mutex;

use super::section::{Reading, Section, SectionSource, Value};
use super::workers;

/// The counterpart of Ceph's `PerfCountersCollection`. It keeps no thread or device alive.
pub(crate) struct PerfCollection {
    /// Each worker, with the word that names its section.
    workers: Mutex<Vec<(String, WorkerView)>>,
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
            workers: Mutex::new((0..).map(|n: u32| n.to_string()).zip(workers.views()).collect()),
            budget: workers.budget(),
            #[cfg(feature = "rdma")]
            dispatcher,
            sources: Mutex::default(),
            baseline: Mutex::default(),
            exported: Mutex::default(),
        }
    }

    /// Adds the worker of an OSD's heartbeats. It stays after the OSD has ended, so that no total goes down.
    pub(crate) fn add_heartbeat_worker(&self, heartbeat: &Workers) {
        let mut workers = self.workers.lock();
        let name = match workers.iter().filter(|(name, _)| name.starts_with("heartbeat")).count() {
            0 => "heartbeat".into(),
            earlier => format!("heartbeat-{earlier}"),
        };
        workers.extend([name].into_iter().zip(heartbeat.views()));
    }

    /// Adds a section, which is shown until its source is dropped.
    pub(crate) fn add_source(&self, source: Weak<dyn SectionSource>) {
        let mut sources = self.sources.lock();
        sources.retain(|source| source.strong_count() > 0);
        sources.push(source);
    }

    pub(super) fn read_sections(&self) -> Vec<Section> {
        let mut sections = workers::sections(&self.workers.lock());
        sections.push(workers::memory_section(&self.budget));
        #[cfg(feature = "rdma")]
        sections.extend(self.rdma_devices().iter().flat_map(super::rdma::sections));
        sections.extend(self.live_sources().iter().map(|source| source.read_section()));
        sections
    }

    pub(super) fn live_sources(&self) -> Vec<Arc<dyn SectionSource>> {
        self.sources.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns each total that the workers keep, summed over all of them.
    pub(crate) fn worker_totals(&self) -> Vec<Reading> {
        let workers = self.workers.lock();
        let mut sections = workers.iter().enumerate().map(workers::worker_section);
        let mut totals = sections.next().map(|first| first.readings).unwrap_or_default();
        for section in sections {
            for (total, reading) in totals.iter_mut().zip(section.readings) {
                if let (Value::Total(sum), Value::Total(count)) = (&mut total.value, reading.value)
                {
                    *sum = sum.wrapping_add(count);
                }
            }
        }
        totals.retain(|total| matches!(total.value, Value::Total(_)));
        totals
    }

    /// Returns the status of each open RDMA device.
    #[cfg(feature = "rdma")]
    pub(crate) fn rdma_devices(&self) -> Vec<osd_net_rdma::DeviceStatus> {
        self.dispatcher.upgrade().map(|dispatcher| dispatcher.status()).unwrap_or_default()
    }
}
