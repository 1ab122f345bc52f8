//! One open card: its registered memory, its shared queues, and the queue pairs that use them.

mod inlet;
mod lender;
mod stats;
mod watch;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use dashmap::DashMap;
use rustix::process::{Resource, getrlimit};

pub(crate) use self::inlet::{Inlet, News};
pub(crate) use self::lender::{BASE_SLOTS, Lease, Lender};
use self::stats::Stats;
pub use self::stats::{DeviceStatus, Stat};
pub(crate) use self::watch::ring;
use self::watch::{Scratch, Watch};
use crate::Settings;
use crate::memory::{Arena, Region};
use crate::verbs::{Done, Event, Nic, Receives, Sizes, Verbs};

/// The size of a receive buffer, and so the most that one SEND carries.
pub(crate) const SLOT_LEN: usize = 16 << 10;

/// The depths of a datagram queue pair's two queues.
pub(crate) const DATAGRAM_SENDS: usize = 64;
pub(crate) const DATAGRAM_RECEIVES: usize = 64;
/// The completion queue has room for this many such pairs. An OSD has two on each network.
const DATAGRAM_PAIRS: usize = 16;

/// The most that one window covers. A longer payload takes several, and so is pipelined.
const LARGEST_PIECE: usize = 1 << 20;

const SMALLEST_BUDGET: usize = 1 << 20;
const PAGE: usize = 4096;

/// How many completions a device may give before the next device has its turn.
const POLL_BATCH: usize = 32;

pub(crate) struct Device {
    pub name: String,
    pub nic: Arc<dyn Nic>,
    pub region: Arc<Region>,
    pub lender: Arc<Lender>,
    /// Buffers for SENDs.
    pub sends: Arc<Arena>,
    /// Payloads, which the embedder may keep for as long as it likes.
    pub bulk: Arc<Arena>,
    /// Where READs land while `bulk` is full. They are copied out at once, so this never stays full.
    pub transit: Arc<Arena>,
    /// Heartbeats have buffers of their own, which no flood can take.
    pub datagrams: Arc<Arena>,
    /// The most that one READ may bring.
    pub piece_len: usize,
    pub stats: Stats,
    pub inlets: DashMap<u32, Arc<Inlet>>,
    receives: Arc<Receives>,
    watch: Watch,
    lost: AtomicBool,
}

impl Device {
    /// Opens a device with its budget of pinned memory, or with as much of it as is allowed.
    pub fn open(verbs: &dyn Verbs, name: &str, settings: &Settings) -> io::Result<Arc<Self>> {
        let memlock = getrlimit(Resource::Memlock).current.map_or(usize::MAX, |it| it as usize);
        let (mut budget, mut advice) = (settings.pinned_bytes, "");
        let device = loop {
            let error = match Self::with_budget(verbs, name, budget, settings) {
                Ok(device) => break device,
                Err(error) => error,
            };
            let ceiling;
            (ceiling, advice) = match error.kind() {
                io::ErrorKind::OutOfMemory => {
                    (memlock, "raise `ulimit -l`, or LimitMEMLOCK under systemd")
                }
                io::ErrorKind::QuotaExceeded => {
                    (budget, "its queues are too short; lower ms_async_rdma_send_queue_depth")
                }
                _ => return Err(error),
            };
            if budget <= SMALLEST_BUDGET {
                return Err(io::Error::other(format!("cannot pin even 1 MiB: {advice}")));
            }
            // The rest of a memlock limit is for the card's own queues.
            budget = (budget.min(ceiling) / 4 * 3).max(SMALLEST_BUDGET);
        };
        if budget < settings.pinned_bytes {
            let describe = |bytes: usize| (bytes >> 20, Lender::sure_peers(receive_slots(bytes)));
            let [(mib, peers), (full_mib, full_peers)] =
                [budget, settings.pinned_bytes].map(describe);
            tracing::warn!(
                "{name} pins {mib} MiB, enough for {peers} RDMA connections; the full {full_mib} \
                 MiB would serve {full_peers}: {advice}"
            );
        }
        Ok(Arc::new(device))
    }

    fn with_budget(
        verbs: &dyn Verbs,
        name: &str,
        budget: usize,
        settings: &Settings,
    ) -> io::Result<Self> {
        let (region, mut memory) = Region::map(budget / PAGE * PAGE)?;
        let slots = receive_slots(budget);
        // A flush completes every request, signalled or not, and an overrun would be fatal.
        let sends = slots / BASE_SLOTS * (settings.send_queue_depth as usize + 1);
        let datagrams = DATAGRAM_PAIRS * (DATAGRAM_SENDS + DATAGRAM_RECEIVES);
        let sizes =
            Sizes { receives: slots as u32, completions: (slots + sends + datagrams) as u32 };
        let nic = verbs.open(name, region.clone(), sizes)?;
        let piece_len = (1 << (budget / 32).ilog2()).min(LARGEST_PIECE);
        Ok(Self {
            receives: Receives::new(nic.clone(), memory.take(slots * SLOT_LEN), SLOT_LEN)?,
            sends: Arena::new(memory.take(slots / 4 * SLOT_LEN), SLOT_LEN),
            transit: Arena::new(memory.take(2 * piece_len), piece_len),
            datagrams: Arena::new(memory.take(budget / 32 / PAGE * PAGE), 64),
            // A peer in Ceph's dialect has no TCP to fall back to, so payloads leave room for some.
            bulk: Arena::with_reserve(
                if settings.ceph_peers { memory.size() / 4 } else { 0 },
                memory,
                PAGE,
            ),
            name: name.to_owned(),
            nic,
            region,
            lender: Lender::new(slots),
            piece_len,
            stats: Stats::default(),
            inlets: DashMap::new(),
            watch: Watch::default(),
            lost: AtomicBool::new(false),
        })
    }

    fn hand_over(&self, Scratch { completions, to_wake }: &mut Scratch) -> bool {
        let batch = match self.receives.poll(completions, POLL_BATCH) {
            Ok(batch) if batch.len() == 0 => return false,
            Ok(batch) => batch,
            Err(error) => {
                self.lose(&error.to_string());
                return false;
            }
        };
        let mut latest: Option<(u32, Arc<Inlet>)> = None;
        for (pair, done) in batch {
            match &done {
                Done::Arrived(_) => self.stats.add(Stat::ReceiveCompletions, 1),
                Done::Failed { receipt: Some(receipt), .. } if receipt.is_unsignalled() => {
                    self.stats.add(Stat::FlushedUnsignalled, 1);
                }
                Done::Finished(it) if it.is_receive() => {
                    self.stats.add(Stat::ReceiveCompletions, 1)
                }
                Done::Finished(_) => self.stats.add(Stat::SendCompletions, 1),
                Done::Failed { .. } => {}
            }
            if latest.as_ref().is_none_or(|(number, _)| *number != pair) {
                latest = self.inlets.get(&pair).map(|inlet| (pair, inlet.clone()));
            }
            // A completion that outlived its pair is dropped, which posts its buffer again.
            to_wake.extend(latest.as_ref().and_then(|(_, inlet)| inlet.push(done)));
        }
        // Only now, so that each task wakes once for the batch.
        self.stats.add(Stat::PollBatches, 1);
        self.stats.add(Stat::TaskWakeups, to_wake.len());
        to_wake.drain(..).for_each(Waker::wake);
        true
    }

    /// Acts on the device's events. Says whether its ports must be looked at again.
    pub fn take_events(&self) -> bool {
        let mut changed = false;
        while !self.is_lost()
            && let Some(event) = self.nic.take_event()
        {
            let inlet = |pair| self.inlets.get(&pair).map(|inlet| inlet.clone());
            match event {
                Event::PortChanged => changed = true,
                Event::Fatal => self.lose("it reported a fatal error"),
                Event::LastReceive(pair) => {
                    inlet(pair).iter().for_each(|it| it.note_last_receive())
                }
                Event::PairFailed(pair) => {
                    inlet(pair).iter().for_each(|it| it.fail("the queue pair failed".into()));
                }
            }
        }
        changed || self.is_lost()
    }

    /// Fails every queue pair. The device is closed when the last has gone.
    pub fn lose(&self, why: &str) {
        if !self.lost.swap(true, Ordering::SeqCst) {
            let reason = format!("RDMA device {} is lost: {why}", self.name);
            tracing::warn!("{reason}");
            self.inlets.iter().for_each(|inlet| inlet.fail(reason.clone()));
        }
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(Ordering::SeqCst)
    }

    /// Has idle peers asked for the credits that they borrowed, unless that was done just now.
    pub fn recall_credits(&self) {
        if self.lender.is_recall_due() {
            self.inlets.iter().for_each(|inlet| inlet.recall());
        }
    }

    /// Stops promising the receive buffers that a failed queue pair has taken with it.
    pub fn audit_receives(&self) {
        self.lender.set_missing(self.receives.missing());
    }

    pub fn status(&self) -> DeviceStatus {
        let in_use = |arena: &Arena| arena.size() - arena.free_bytes();
        let datagram_pairs = self.inlets.iter().filter(|inlet| inlet.has_datagrams).count();
        DeviceStatus {
            datagram_pairs,
            name: self.name.clone(),
            pinned_bytes: self.region.size(),
            memory_windows: self.nic.abilities().windows,
            queue_pairs: self.inlets.len().saturating_sub(datagram_pairs),
            receive_buffers: self.receives.count(),
            receive_buffers_held: self.receives.held(),
            receive_buffers_missing: self.receives.missing(),
            credits_promised: self.lender.promised(),
            send_bytes_in_use: in_use(&self.sends),
            bulk_bytes_in_use: in_use(&self.bulk) + in_use(&self.transit),
            stats: self.stats.read(),
        }
    }
}

/// Half of the budget receives, an eighth sends, heartbeats have 1/32, and the rest is for bulk data.
fn receive_slots(budget: usize) -> usize {
    budget / 2 / SLOT_LEN
}
