//! Every count of a [`Network`](crate::Network), read on demand: for `perf dump` and for `metrics`.

mod ceph;
mod export;
#[cfg(feature = "rdma")]
mod rdma;
mod workers;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Weak;

use osd_net_msgr::Workers;
use osd_net_msgr::driver::{BudgetView, WorkerView};
use parking_lot::Mutex;

use crate::peers::Table;

pub(crate) struct Perf {
    workers: Vec<WorkerView>,
    budget: BudgetView,
    #[cfg(feature = "rdma")]
    dispatcher: Weak<osd_net_rdma::Dispatcher>,
    tables: Mutex<Vec<Weak<Table>>>,
    /// The values at the latest reset, by section and name. The live counts are never touched.
    baseline: Mutex<Values>,
    /// The histograms as the `metrics` facade has them.
    exported: Mutex<Values>,
}

type Values = HashMap<(String, Cow<'static, str>), Value>;

/// The counts of one worker, message type, device or port.
struct Section {
    /// Its name in `perf dump`.
    name: String,
    /// The start of its metrics' names, and their labels.
    family: &'static str,
    labels: Vec<(&'static str, String)>,
    readings: Vec<Reading>,
}

struct Reading {
    name: Cow<'static, str>,
    help: &'static str,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Total(u64),
    /// A total of nanoseconds.
    Time(u64),
    Level(u64),
    /// Each bucket's count and sum.
    Histogram {
        is_time: bool,
        buckets: Vec<[u64; 2]>,
    },
}

impl Reading {
    fn new(name: impl Into<Cow<'static, str>>, help: &'static str, value: Value) -> Self {
        Self { name: name.into(), help, value }
    }
}

impl Value {
    /// A device that was opened anew counts from 0 again, and then has no baseline.
    fn since(self, earlier: Option<&Self>) -> Self {
        let less = |now: u64, then: u64| now.checked_sub(then).unwrap_or(now);
        match (self, earlier) {
            (Self::Total(now), Some(Self::Total(then))) => Self::Total(less(now, *then)),
            (Self::Time(now), Some(Self::Time(then))) => Self::Time(less(now, *then)),
            (Self::Histogram { is_time, buckets }, Some(Self::Histogram { buckets: then, .. })) => {
                let buckets = buckets
                    .iter()
                    .zip(then)
                    .map(|(now, then)| [0, 1].map(|n| less(now[n], then[n])));
                Self::Histogram { is_time, buckets: buckets.collect() }
            }
            (value, _) => value,
        }
    }
}

impl Perf {
    pub fn new(
        workers: &Workers,
        #[cfg(feature = "rdma")] dispatcher: Weak<osd_net_rdma::Dispatcher>,
    ) -> Self {
        let (tables, baseline, exported) = Default::default();
        Self {
            workers: workers.views(),
            budget: workers.budget(),
            #[cfg(feature = "rdma")]
            dispatcher,
            tables,
            baseline,
            exported,
        }
    }

    pub fn add_peers(&self, table: &Weak<Table>) {
        let mut tables = self.tables.lock();
        tables.retain(|it| it.strong_count() > 0);
        tables.push(table.clone());
    }

    fn read(&self) -> Vec<Section> {
        let mut sections = workers::sections(&self.workers);
        sections.push(memory(&self.budget));
        #[cfg(feature = "rdma")]
        sections.extend(self.devices().iter().flat_map(rdma::sections));
        let tables: Vec<_> = self.tables.lock().iter().filter_map(Weak::upgrade).collect();
        sections.extend(tables.iter().map(|table| peers(table)));
        sections
    }

    #[cfg(feature = "rdma")]
    pub fn devices(&self) -> Vec<osd_net_rdma::DeviceStatus> {
        self.dispatcher.upgrade().map(|it| it.status()).unwrap_or_default()
    }
}

fn memory(budget: &BudgetView) -> Section {
    let level = |name, help, bytes: usize| Reading::new(name, help, Value::Level(bytes as u64));
    Section {
        name: "AsyncMessenger::Memory".into(),
        family: "osd_net_memory",
        labels: Vec::new(),
        readings: vec![
            level("budget_bytes", "The value of ms_memory_budget.", budget.limit()),
            level(
                "droppable_bytes",
                "Memory in unfinished frames, and in replies to lossy peers.",
                budget.droppable(),
            ),
            level(
                "queued_bytes",
                "Memory in send queues, and in replies to lossless peers.",
                budget.queued(),
            ),
        ],
    }
}

fn peers(table: &Table) -> Section {
    let (peers, id) = (table.all(), table.own_id());
    let level = |is: fn(&crate::Peer) -> bool| {
        Value::Level(peers.iter().filter(|it| is(it)).count() as u64)
    };
    let is_degraded = |peer: &crate::Peer| peer.0.state.lock().watch.degraded().is_some();
    Section {
        name: format!("Peers::osd.{id}"),
        family: "osd_net_peers",
        labels: vec![("osd", id.to_string())],
        readings: vec![
            Reading::new(
                "up",
                "Peers that answer heartbeats on both networks.",
                level(|it| it.is_up()),
            ),
            Reading::new("down", "Peers that do not.", level(|it| !it.is_up())),
            Reading::new("degraded", "Peers whose RDMA datagrams are lost.", level(is_degraded)),
        ],
    }
}
