//! The latency, the loss and the bad flows of a path, and the limits past which they are faults.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::verdict::{Fault, Verdict};

/// A path is lossy from this share of its packets on.
const LOSSY_SHARE: f64 = 0.0005;

/// Fewer lost packets than this may be chance.
const MIN_LOST_PACKETS: u64 = 3;

/// A path is slow if its shortest round trip is this many times the usual one, and the margin more.
const SLOW_LATENCY_FACTOR: f64 = 3.0;
const SLOW_LATENCY_MARGIN_US: f64 = 1000.0;

/// Returns the value that `share` of the values lie below.
pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied()
}

/// Formats bytes as MiB, with a decimal only if the number is small.
pub(crate) fn mib(bytes: f64) -> String {
    let mib = bytes / f64::from(1 << 20);
    format!("{mib:.*}", usize::from(mib < 10.0))
}

/// The times of round trips, in microseconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Latency {
    pub(crate) min: f64,
    pub(crate) p50: f64,
    pub(crate) p99: f64,
}

impl Latency {
    pub(crate) fn of(round_trips: &[Duration]) -> Self {
        let micros = || round_trips.iter().map(|time| (time.as_secs_f64() * 1e6).round());
        let [min, p50, p99] = [0.0, 0.5, 0.99].map(|it| quantile(micros(), it).unwrap_or(0.0));
        Self { min, p50, p99 }
    }

    /// Returns the `latency_us` of a JSON result. It has its keys even if nothing was measured.
    pub(crate) fn to_json(latency: Option<Self>) -> serde_json::Value {
        serde_json::json!({ "p50": latency.map(|it| it.p50), "p99": latency.map(|it| it.p99) })
    }

    /// Compares the shortest round trip with the usual one, since a busy host does not lengthen it.
    pub(crate) fn fault(self, usual_min: f64) -> Option<Fault> {
        let min = self.min;
        (min > usual_min * SLOW_LATENCY_FACTOR + SLOW_LATENCY_MARGIN_US).then(|| {
            let detail = format!(
                "a round trip takes at least {min:.0} µs, and {usual_min:.0} µs on other paths"
            );
            Fault::new(Verdict::Slow, detail)
        })
    }
}

/// The packets that were lost under a load too light to fill any queue.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Loss {
    pub(crate) lost: u64,
    pub(crate) packets: u64,
}

impl Loss {
    pub(crate) fn merge(self, other: Self) -> Self {
        Self {
            lost: self.lost.saturating_add(other.lost),
            packets: self.packets.saturating_add(other.packets),
        }
    }

    pub(crate) fn share(self) -> f64 {
        self.lost as f64 / self.packets.max(1) as f64
    }

    /// Returns whether the share is too high, however few packets it rests on.
    pub(crate) fn is_doubtful(self) -> bool {
        self.share() >= LOSSY_SHARE
    }

    /// Returns whether packets were lost, but too few to tell a fault from chance.
    pub(crate) fn is_undecided(self) -> bool {
        (1..MIN_LOST_PACKETS).contains(&self.lost)
    }

    /// `flows` are those that have lost the packets.
    pub(crate) fn fault(self, flows: FlowReport) -> Option<Fault> {
        (self.is_doubtful() && self.lost >= MIN_LOST_PACKETS).then(|| {
            let percent = self.share() * 100.0;
            let mut detail = format!("{percent:.2}% of the packets are lost under a light load");
            if flows.probed > 1 && flows.lossy.count > 0 {
                detail += &format!(", by {}", flows.describe(flows.lossy));
            }
            Fault::new(Verdict::Lossy, detail)
        })
    }
}

/// The flows of a path that have one fault.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BadFlows {
    pub(crate) count: u16,
    /// The source port of one of them.
    pub(crate) port: u16,
}

impl BadFlows {
    pub(super) fn add(&mut self, port: u16) {
        *self = Self { count: self.count + 1, port };
    }
}

/// How the flows over one path have fared. No flow is counted as bad twice.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FlowReport {
    pub(crate) probed: u16,
    pub(crate) destination_port: u16,
    /// These could not connect, or have stopped getting through.
    pub(crate) silent: BadFlows,
    /// These have connected, but a large packet did not get through.
    pub(crate) narrow: BadFlows,
    pub(crate) lossy: BadFlows,
}

impl FlowReport {
    fn describe(self, BadFlows { count, port }: BadFlows) -> String {
        let Self { probed, destination_port, .. } = self;
        let percent = 100.0 * f64::from(count) / f64::from(probed.max(1));
        format!(
            "{count} of {probed} flows ({percent:.0}%), such as the one from port {port} to port {destination_port}"
        )
    }

    /// Returns the fault of the flows that do not get through at all.
    pub(crate) fn blockage(self) -> Option<Fault> {
        let fault = |verdict, what: &str, flows: BadFlows| {
            (flows.count > 0)
                .then(|| Fault::new(verdict, format!("{what} {}", self.describe(flows))))
        };
        fault(Verdict::Mtu, "large frames do not get through on", self.narrow)
            .or_else(|| fault(Verdict::Lossy, "nothing gets through on", self.silent))
    }

    pub(crate) fn bad_count(self) -> u32 {
        [self.silent, self.narrow, self.lossy].iter().map(|it| u32::from(it.count)).sum()
    }

    pub(crate) fn bad_share(self) -> f64 {
        f64::from(self.bad_count()) / f64::from(self.probed.max(1))
    }

    /// Returns the `flows` of a JSON result.
    pub(crate) fn to_json(self) -> serde_json::Value {
        let example = [self.narrow, self.silent, self.lossy]
            .into_iter()
            .find(|it| it.count > 0 && it.port > 0);
        serde_json::json!({
            "probed": self.probed,
            "bad": self.bad_count(),
            "bad_share": self.bad_share(),
            "source_port": example.map(|it| it.port),
            "destination_port": self.destination_port,
        })
    }
}
