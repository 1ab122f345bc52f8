//! `MMgrReport`, which gives the manager an OSD's counters and its slow requests.

use std::time::Duration;

use osd_net_msgr::wire::codec::Encoder;

use super::header::message;
use crate::Message;

const MSG_MGR_REPORT: u16 = 0x702;

/// This is `daemon_metric::SLOW_OPS`.
const SLOW_OPS: u8 = 0;

/// All our counters have Ceph's `PRIO_USEFUL`, which is the default of `mgr_stats_threshold`.
const PRIO_USEFUL: u8 = 5;

const UNIT_BYTES: u8 = 0;
const UNIT_NONE: u8 = 1;

/// The manager keeps one type for each path, and decodes every daemon's values by that. So a counter with one of
/// Ceph's paths must have the type that it has there.
pub(crate) struct ReportedCounter {
    pub(crate) path: String,
    pub(crate) description: &'static str,
    pub(crate) value: ReportedValue,
}

#[derive(Clone, Copy)]
pub(crate) enum ReportedValue {
    Gauge(u64),
    Total(u64),
    AverageTime { nanos: u64, count: u64 },
}

impl ReportedValue {
    /// Returns Ceph's `perfcounter_type_d`.
    fn kind(self) -> u8 {
        match self {
            Self::Gauge(_) => 2,
            Self::Total(_) => 10,
            Self::AverageTime { .. } => 5,
        }
    }
}

/// Encodes a report, with the number of slow requests and the age of the oldest. `threshold` is the least priority of the
/// counters that the manager wants.
///
/// Each report declares its counters again, so nothing needs to be remembered about the session.
pub(crate) fn encode(
    osd: u32,
    mut counters: Vec<ReportedCounter>,
    threshold: u32,
    (slow, oldest): (u32, Duration),
) -> Message {
    // The values follow in the order of their paths.
    counters.sort_by(|a, b| a.path.cmp(&b.path));
    let (wanted, unwanted) =
        counters.split_at(if threshold <= PRIO_USEFUL.into() { counters.len() } else { 0 });
    let mut out = Encoder::default();
    out.put(osd.to_string()).put(wanted.len() as u32);
    for ReportedCounter { path, description, value } in wanted {
        let (no_nick, unit) = ("", if path.contains("bytes") { UNIT_BYTES } else { UNIT_NONE });
        out.versioned(3, 1, |out| {
            out.put(path)
                .put(*description)
                .put(no_nick)
                .put(value.kind())
                .put(PRIO_USEFUL)
                .put(unit);
        });
    }
    let mut values = Encoder::default();
    values.versioned(1, 1, |out| {
        for counter in wanted {
            match counter.value {
                ReportedValue::Gauge(value) | ReportedValue::Total(value) => out.put(value),
                ReportedValue::AverageTime { nanos, count } => out.put(nanos).put(count).put(count),
            };
        }
    });
    out.put(values.finish()).put(Vec::from_iter(unwanted.iter().map(|it| &it.path)));
    // The OSD is no "service daemon", and so has neither a service's name nor its status.
    out.put("").put(false);
    out.put(1u32)
        .versioned(1, 1, |out| _ = out.put(SLOW_OPS).put(slow).put(oldest.as_secs() as u32));
    message(MSG_MGR_REPORT, (5, 1), &mut out)
}
