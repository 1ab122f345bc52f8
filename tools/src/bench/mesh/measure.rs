//! One measurement of one path, by the host that it starts at.

use std::time::{Duration, Instant};

use osd_net::Payload;

use super::node::Node;
use super::protocol::{Measurement, Outcome, Purpose, Sample};
use crate::bench::content::random_bytes;
use crate::probe::{Fault, Latency, Loss, Prober};

/// The longest wait for a reply in a path's first measurement, and in any other.
const FIRST_TIME_LIMIT: Duration = Duration::from_millis(1200);
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// The shares of `--seconds` that go to latency and to loss. Throughput gets the rest.
const LATENCY_SHARE: f64 = 0.15;
const LOSS_SHARE: f64 = 0.25;

/// More round trips than this would not make the percentiles better.
const MAX_ROUND_TRIPS: usize = 100_000;

/// This has several packets at any MTU, so TCP repairs a loss quickly, and yet it fills no queue.
const LIGHT_PAYLOAD: usize = 16 << 10;

/// A virtual network loses a whole payload or none of it. So a retest sends this many, which show a
/// loss of 1% nearly every time, and may take longer for that.
const RETEST_PAYLOADS: usize = 1000;
const RETEST_EXTRA_TIME: Duration = Duration::from_millis(1500);

/// A card does not count one queue pair's packets. This is the largest that it sends.
const RDMA_PACKET: usize = 4096;

const BULK_PAYLOAD: usize = 256 << 10;
const MAX_BULK_DEPTH: usize = 32;

/// The depth grows only while a payload waits less than this, so a slow path drains in time too.
const MAX_QUEUEING: Duration = Duration::from_millis(50);

pub(super) async fn measure(
    node: &Node,
    Measurement { to, transport, purpose }: Measurement,
) -> Outcome {
    let time_limit = if purpose == Purpose::First { FIRST_TIME_LIMIT } else { TIME_LIMIT };
    let mut prober = node.connect(to, transport, time_limit).await?;
    let (before, end) = (prober.counts(), Instant::now() + node.seconds);
    let mut sample = Sample::default();
    if purpose != Purpose::AllToOne {
        sample.latency = latency(&mut prober, node.seconds.mul_f64(LATENCY_SHARE)).await?;
        prober.check_large_frames().await?;
        prober.set_time_limit(TIME_LIMIT);
        let min_payloads = if purpose == Purpose::Retest { RETEST_PAYLOADS } else { 0 };
        sample.loss = loss(&mut prober, node.seconds.mul_f64(LOSS_SHARE), min_payloads).await?;
    }
    let rest = end.saturating_duration_since(Instant::now()).max(node.seconds / 2);
    sample.bytes_per_sec = throughput(&mut prober, rest, sample.latency).await?;
    let packets = prober.rise(&before, |it| it.sent);
    sample.overall_loss =
        packets.map_or(0.0, |packets| Loss { lost: prober.lost_since(&before), packets }.share());
    sample.retransmits = prober.rise(&before, |it| it.retransmitted);
    sample.max_segment_bytes = prober.counts().max_segment_bytes;
    Ok(sample)
}

async fn latency(prober: &mut Prober, length: Duration) -> Result<Latency, Fault> {
    let (start, mut round_trips) = (Instant::now(), Vec::new());
    while round_trips.is_empty() || start.elapsed() < length && round_trips.len() < MAX_ROUND_TRIPS
    {
        round_trips.push(prober.round_trip(Payload::new()).await?);
    }
    Ok(Latency::of(&round_trips))
}

/// Counts lost packets under a light load. Under full load a slow port would drop packets too.
async fn loss(prober: &mut Prober, length: Duration, min_payloads: usize) -> Result<Loss, Fault> {
    let (payload, before) =
        (Payload::from(random_bytes(&prober.connection, LIGHT_PAYLOAD)), prober.counts());
    let (start, mut payloads) = (Instant::now(), 0);
    while start.elapsed()
        < length + if payloads < min_payloads { RETEST_EXTRA_TIME } else { Duration::ZERO }
        && has_replied(prober.round_trip(payload.clone()).await, prober)?
    {
        payloads += 1;
    }
    let packets = prober
        .rise(&before, |it| it.sent)
        .unwrap_or((payloads * LIGHT_PAYLOAD / RDMA_PACKET) as u64);
    Ok(Loss { lost: prober.lost_since(&before), packets })
}

/// Returns the bytes per second that the peer has confirmed.
async fn throughput(prober: &mut Prober, length: Duration, latency: Latency) -> Result<f64, Fault> {
    let payload = Payload::from(random_bytes(&prober.connection, BULK_PAYLOAD));
    let acceptable = MAX_QUEUEING + 2 * Duration::from_micros(latency.min as u64);
    let (start, mut depth, mut bytes) = (Instant::now(), 2, 0);
    loop {
        while prober.in_flight() < depth && (bytes == 0 || start.elapsed() < length) {
            prober.send(payload.clone());
        }
        if prober.in_flight() == 0 {
            break;
        }
        let reply = prober.reply().await;
        let is_prompt = reply.as_ref().is_ok_and(|time| *time < acceptable);
        if !has_replied(reply, prober)? {
            break;
        }
        bytes += BULK_PAYLOAD;
        depth = if is_prompt { depth + 1 } else { depth - 1 }.clamp(2, MAX_BULK_DEPTH);
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}

/// A path that stalls under load has figures that show it. Only a connection that ends is a fault.
fn has_replied(reply: Result<Duration, Fault>, prober: &Prober) -> Result<bool, Fault> {
    match reply {
        Err(fault) if prober.connection.is_closed() => Err(fault),
        reply => Ok(reply.is_ok()),
    }
}
