//! The messages between an OSD and the manager.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use osd_net_msgr::wire::codec::{Decoder, Encode, Encoder};

use super::header::{message, paxos_header};
use super::maps::OsdMap;
use super::pg::PgStat;
use super::pg_id::PgId;
use crate::Message;

const MSG_PGSTATS: u16 = 87;
const MSG_MGR_OPEN: u16 = 0x700;
const MSG_MGR_CONFIGURE: u16 = 0x701;

/// An option for the manager to show.
pub(crate) struct ShownOption {
    pub(crate) name: &'static str,
    pub(crate) default: &'static str,
    /// The value, with Ceph's number for its source, unless the option has its default.
    pub(crate) set_to: Option<(i32, String)>,
}

/// Encodes an `MMgrOpen`. It has the options that `ceph config show osd.N` lists.
pub(crate) fn open(id: u32, options: &[ShownOption]) -> Message {
    let values = options.iter().filter_map(|it| Some((it.name, vec![it.set_to.as_ref()?])));
    let values: Vec<_> = values.collect();
    let defaults: Vec<_> = options.iter().map(|it| (it.name, it.default)).collect();
    let mut out = Encoder::default();
    // The OSD is no "service daemon", and so has no service's name.
    out.put(id.to_string()).put("").put(false);
    // No value from the monitors is listed as ignored.
    out.put(Encoder::default().put(values).put(0u32).finish());
    message(MSG_MGR_OPEN, (3, 1), out.put(Encoder::default().put(defaults).finish()))
}

/// What an `MMgrConfigure` asks for.
#[derive(Clone, Copy)]
pub(crate) struct MgrWishes {
    pub(crate) stats_period: Duration,
    /// The least priority of the counters that the manager wants.
    pub(crate) stats_threshold: u32,
}

impl MgrWishes {
    /// These are the defaults of the manager's options, which hold until it has given its own.
    pub(crate) const DEFAULT: Self =
        Self { stats_period: Duration::from_secs(5), stats_threshold: 5 };

    /// Returns `None` for any other message.
    pub(crate) fn decode(message: &Message) -> Option<Self> {
        let (seconds, stats_threshold): (u32, _) = Decoder::new(&message.front).get().ok()?;
        let stats_period = Duration::from_secs(seconds.into());
        (message.kind == MSG_MGR_CONFIGURE && seconds > 0)
            .then_some(Self { stats_period, stats_threshold })
    }
}

/// How much a store holds of some objects. `ceph df` shows it, and the monitors enforce quotas by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The number of the objects.
    pub objects: u64,
    /// The sum of their sizes.
    pub bytes: u64,
}

impl Usage {
    /// Makes a `Usage` with these values.
    pub fn new(objects: u64, bytes: u64) -> Self {
        Self { objects, bytes }
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| {
            Self::new(
                sum.objects.saturating_add(part.objects),
                sum.bytes.saturating_add(part.bytes),
            )
        })
    }
}

/// A `store_statfs_t` with no reserve, and nothing compressed, in omap or in metadata.
struct Statfs {
    total: u64,
    used: u64,
}

impl Encode for Statfs {
    fn encode(&self, out: &mut Encoder) {
        let Self { total, used } = *self;
        out.versioned(1, 1, |out| {
            out.put(total).put(total.saturating_sub(used)).put(0u64);
            out.put(used).put(used).put([0; 40]);
        });
    }
}

/// The fields of an `osd_stat_t` that are not zero.
pub(crate) struct OsdStat {
    pub(crate) total_bytes: u64,
    pub(crate) used_bytes: u64,
    pub(crate) up_from: u32,
    /// The number of this report. The manager ignores one that is not above the last.
    pub(crate) sequence: u32,
    pub(crate) pg_count: u32,
    /// The time that the store has lately taken for a write, which `ceph osd perf` shows.
    pub(crate) commit_latency: Duration,
    pub(crate) ping_times: BTreeMap<u32, PingTimes>,
}

/// The round trips of the heartbeats to one peer, from which the manager raises `OSD_SLOW_PING_TIME`.
pub(crate) struct PingTimes {
    pub(crate) last_update: SystemTime,
    /// For the back and then the front interface: the average, the least and the most of 1, 5 and 15 minutes, and the latest.
    pub(crate) interfaces: [[Duration; 10]; 2],
}

impl Encode for PingTimes {
    fn encode(&self, out: &mut Encoder) {
        out.put(
            self.last_update.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
                as u32,
        );
        for time in self.interfaces.as_flattened() {
            out.put(u32::try_from(time.as_micros()).unwrap_or(u32::MAX));
        }
    }
}

/// Encodes an `MPGStats`, with the PGs whose primary the OSD is, and the bytes that it holds of each pool.
pub(crate) fn pg_stats(
    map: &OsdMap,
    osd: OsdStat,
    pgs: Vec<(PgId, PgStat)>,
    pools: &BTreeMap<i64, u64>,
) -> Message {
    let pools: Vec<_> =
        pools.iter().map(|(id, used)| (id, Statfs { total: 0, used: *used })).collect();
    let mut out = paxos_header(0);
    // The field before the pools is an unused time.
    out.put(map.fsid()).put(osd).put(pgs).put(map.epoch()).put(0u64).put(pools);
    message(MSG_PGSTATS, (2, 1), &mut out)
}

impl Encode for OsdStat {
    fn encode(&self, out: &mut Encoder) {
        let (total, used) = (self.total_bytes, self.used_bytes);
        let available = total.saturating_sub(used);
        out.versioned(14, 2, |out| {
            out.put(total >> 10).put(used >> 10).put(available >> 10);
            // There are no snapshots to trim, and no queue ages. A write is committed and applied at once.
            let latency = self.commit_latency.as_nanos() as u64;
            out.put([0; 8]).put(Vec::from_iter(self.ping_times.keys())).put(0u32);
            out.versioned(1, 1, |out| _ = out.put(0u32))
                .versioned(2, 2, |out| _ = out.put(latency).put(latency));
            // `ceph osd last-stat-seq` has the number of the report below the epoch.
            out.put(self.up_from).put(self.sequence).put(self.up_from).put(self.pg_count);
            out.put(used >> 10).put([0; 16]);
            out.put(Statfs { total, used });
            // There are no alerts or repairs. If one OSD did not say that it counts by pool, `ceph df`
            // would change its method for the whole cluster.
            out.put([0; 12]).put(1u32).put(1u32).put(1u32).put(Vec::from_iter(&self.ping_times));
        });
    }
}
