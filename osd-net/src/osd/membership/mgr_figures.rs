//! Gathers what the manager shows of how well the OSD works: its slow requests, heartbeats, latency and counters.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use osd_net_msgr::clock;

use super::member::Member;
use crate::Message;
use crate::osd::heartbeat::{RoundTripStats, RoundTrips};
use crate::osd::peers::Peer;
use crate::process::perf::{Bucket, Reading, SectionSource, Value};
use crate::rados::mgr::{MgrWishes, PingTimes};
use crate::rados::mgr_report::{self, ReportedCounter, ReportedValue};

/// While requests are slow, the log says so this often.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Figures {
    /// When the latency was last worked out, from which totals, and its value.
    commit_latency: Option<(Instant, Bucket, Duration)>,
    complained_at: Option<Instant>,
}

impl Figures {
    /// Returns the store's average time for the writes of the latest whole period. A new map causes reports within one.
    pub(super) fn commit_latency(&mut self, member: &Member, period: Duration) -> Duration {
        let (now, totals) = (clock::now(), member.ops.write_time());
        let (since, before, latency) =
            self.commit_latency.get_or_insert((now, totals, Duration::ZERO));
        if now >= *since + period {
            let (nanos, count) = (totals.sum.wrapping_sub(before.sum), totals.count - before.count);
            (*since, *before, *latency) = (now, totals, Duration::from_nanos(nanos / count.max(1)));
        }
        *latency
    }

    /// Encodes an `MMgrReport`, and logs the slow requests that it counts.
    pub(super) fn encode_report(&mut self, member: &Member, wishes: MgrWishes) -> Message {
        let now = clock::now();
        let (slow, oldest) = member.ops.slow_ops(now);
        let age = oldest.as_ref().map_or(Duration::ZERO, |it| it.duration(now));
        if let Some(oldest) =
            oldest.filter(|_| self.complained_at.is_none_or(|at| now >= at + COMPLAINT_INTERVAL))
        {
            self.complained_at = Some(now);
            let (description, flag_point) = (oldest.description(), oldest.flag_point());
            tracing::warn!(
                "{slow} slow requests; the oldest, {description}, is {age:.0?} old and {flag_point}"
            );
        }
        mgr_report::encode(
            member.identity.id,
            counters(member),
            wishes.stats_threshold,
            (slow, age),
        )
    }
}

fn counters(member: &Member) -> Vec<ReportedCounter> {
    let (total_bytes, used_bytes) = member.total_and_used().unwrap_or_default();
    let peers_down =
        member.osd.peers().iter().filter(|peer| peer.failing_networks().is_some()).count();
    let gauge = |name, help, value| Reading::new(name, help, Value::Gauge(value));
    let of_ceph = member.ops.read_section().readings.into_iter().chain([
        gauge("numpg", "The OSD's placement groups.", member.view().pgs.by_id.len() as u64),
        gauge("stat_bytes", "The size of the store.", total_bytes),
        gauge("stat_bytes_used", "The bytes that the store uses.", used_bytes),
    ]);
    let mut our_own = member.monitor.network.perf.worker_totals();
    our_own.push(gauge(
        "peers_failing",
        "Peers that have stopped answering heartbeats.",
        peers_down as u64,
    ));
    let reported = |(section, Reading { name, help, value })| ReportedCounter {
        path: format!("{section}.{name}"),
        description: help,
        value: match value {
            Value::Gauge(level) => ReportedValue::Gauge(level),
            Value::Total(count) | Value::Time(count) => ReportedValue::Total(count),
            Value::Histogram { buckets, .. } => {
                let Bucket { count, sum: nanos } = Bucket::total(&buckets);
                ReportedValue::AverageTime { nanos, count }
            }
        },
    };
    of_ceph
        .map(|it| ("osd", it))
        .chain(our_own.into_iter().map(|it| ("osd_net", it)))
        .map(reported)
        .collect()
}

/// Returns the round trips to each peer that has answered for a whole minute. As in Ceph, the minute that has begun
/// does not count, since one late reply would make its average alarming. `date` is the manager's.
pub(super) fn ping_times(peers: &[Peer], date: SystemTime) -> BTreeMap<u32, PingTimes> {
    let figures = |trips: &RoundTrips| {
        let [one, five, fifteen] = [1, 5, 15].map(|minutes| trips.over_whole(minutes));
        let (periods, (_, last)) = ([one?, five?, fifteen?], trips.last?);
        let statistics: [fn(&RoundTripStats) -> Duration; 3] =
            [RoundTripStats::average, |it| it.min, |it| it.max];
        Some(std::array::from_fn(|n| statistics.get(n / 3).map_or(last, |it| it(&periods[n % 3]))))
    };
    let of_peer = |peer: &Peer| {
        let [front, back] = &peer.state().interfaces;
        let last_update = date.checked_sub(clock::now() - front.round_trips.last?.0)?;
        let interfaces = [figures(&back.round_trips)?, figures(&front.round_trips)?];
        Some((peer.id(), PingTimes { last_update, interfaces }))
    };
    peers.iter().filter(|peer| peer.addrs().is_some()).filter_map(of_peer).collect()
}
