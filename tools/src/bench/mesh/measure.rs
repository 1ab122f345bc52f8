//! One measurement of one path, by the host that it starts at.

use std::time::Duration;

use tokio::time::Instant;

use super::node::Node;
use super::protocol::{Measurement, Outcome, Purpose, Sample};
use crate::probe::{Directions, FLOWS, LightLoad, Loss, Slots, latency, throughput};

/// The longest wait for a reply in a path's first measurement, and in any other.
const FIRST_TIME_LIMIT: Duration = Duration::from_millis(1200);
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// The shares of `--seconds` that go to latency and to loss. Throughput gets the rest.
const LATENCY_SHARE: f64 = 0.15;
const LOSS_SHARE: f64 = 0.25;

/// More round trips than this would not make the percentiles better.
const MAX_ROUND_TRIPS: usize = 100_000;

/// With this many pings, a flow that loses 1% shows it 99 times of 100. A retest may take longer in order to send them.
const PINGS: usize = 512 * FLOWS as usize;
const RETEST_EXTRA_TIME: Duration = Duration::from_millis(1500);

pub(super) async fn measure(
    node: &Node,
    Measurement { to, transport, purpose }: Measurement,
) -> Outcome {
    let time_limit = if purpose == Purpose::First { FIRST_TIME_LIMIT } else { TIME_LIMIT };
    let count = if purpose == Purpose::AllToOne { 1 } else { FLOWS };
    let mut flows = node.connect(to, transport, count, time_limit).await?;
    let (end, mut sample) = (Instant::now() + node.seconds, Sample::default());
    if purpose != Purpose::AllToOne {
        sample.latency =
            latency(flows.best(), node.seconds.mul_f64(LATENCY_SHARE), MAX_ROUND_TRIPS).await?;
        flows.best().check_large_frames().await?;
        flows.set_time_limit(TIME_LIMIT);
        let extra = if purpose == Purpose::Retest { RETEST_EXTRA_TIME } else { Duration::ZERO };
        let until = Instant::now() + node.seconds.mul_f64(LOSS_SHARE) + extra;
        let load = LightLoad {
            pings: PINGS,
            gap: Duration::ZERO,
            until,
            directions: Directions::There,
            slots: Slots::default(),
        };
        flows = flows.count_losses(&load).await?;
        (sample.loss, sample.flows) = (flows.loss, flows.report);
        sample.latency = flows.with_shortest_round_trip(sample.latency);
    }
    let prober = flows.best();
    let (before, rest) =
        (prober.counts(), end.saturating_duration_since(Instant::now()).max(node.seconds / 2));
    sample.bytes_per_sec = throughput(prober, (rest, usize::MAX), sample.latency).await?;
    let packets = prober.rise(&before, |it| it.sent);
    sample.overall_loss =
        packets.map_or(0.0, |packets| Loss { lost: prober.lost_since(&before), packets }.share());
    sample.retransmits =
        prober.rise(&before, |it| it.retransmitted).map(|count| count + sample.loss.lost);
    sample.max_segment_bytes = prober.counts().max_segment_bytes;
    Ok(sample)
}
