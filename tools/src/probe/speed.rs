//! Measures the latency and the throughput of one connection.

use std::time::{Duration, Instant};

use osd_net::Payload;

use super::figures::Latency;
use super::prober::Prober;
use super::verdict::Fault;
use crate::content::random_bytes;

const BULK_PAYLOAD: usize = 256 << 10;
const MAX_BULK_DEPTH: usize = 32;

/// The depth grows only while a payload waits less than this, so a slow path drains in time too.
const MAX_QUEUEING: Duration = Duration::from_millis(50);

/// Makes empty round trips for this long, but at least one and at most `max_count`.
pub(crate) async fn latency(
    prober: &mut Prober,
    length: Duration,
    max_count: usize,
) -> Result<Latency, Fault> {
    let (start, mut round_trips) = (Instant::now(), Vec::new());
    while round_trips.is_empty() || start.elapsed() < length && round_trips.len() < max_count {
        round_trips.push(prober.round_trip(Payload::new()).await?);
    }
    Ok(Latency::of(&round_trips))
}

/// Sends for this long, but at most `max_bytes`. Returns the bytes per second that the peer has confirmed.
///
/// A path that stalls under load has a figure that shows it. Only a connection that ends is a fault.
pub(crate) async fn throughput(
    prober: &mut Prober,
    (length, max_bytes): (Duration, usize),
    latency: Latency,
) -> Result<f64, Fault> {
    let payload = Payload::from(random_bytes(&prober.connection, BULK_PAYLOAD));
    let acceptable = MAX_QUEUEING + 2 * Duration::from_micros(latency.min as u64);
    let (start, mut depth, mut bytes) = (Instant::now(), 2, 0);
    loop {
        while prober.in_flight() < depth
            && (bytes == 0 || start.elapsed() < length)
            && bytes + prober.in_flight() * BULK_PAYLOAD < max_bytes
        {
            prober.send(payload.clone());
        }
        if prober.in_flight() == 0 {
            break;
        }
        let is_prompt = match prober.reply().await {
            Ok(time) => time < acceptable,
            Err(fault) if prober.connection.is_closed() => return Err(fault),
            Err(_) => break,
        };
        bytes += BULK_PAYLOAD;
        depth = if is_prompt { depth + 1 } else { depth - 1 }.clamp(2, MAX_BULK_DEPTH);
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}
