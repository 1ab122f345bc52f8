//! Probes one path with many flows, and counts the packets that each loses.
//!
//! A bond or a set of equal-cost routes puts each flow on one member, by a hash of its addresses and ports. So one
//! connection sees one member, and a bad one shows only as a share of many.
//!
//! Each flow has one packet on its way at a time. A path that reorders packets can then not be taken for one that loses them.

use std::sync::Arc;
use std::time::Duration;

use osd_net::Payload;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::figures::{FlowReport, Latency, Loss};
use super::prober::{Prober, Route, SOURCE_PORTS};
use super::verdict::{Fault, Verdict};
use crate::content::random_bytes;

/// These miss one member of four once in 10,000 times, and one of eight once in 70.
pub(crate) const FLOWS: u16 = 32;

/// A ping nearly fills an Ethernet frame, since a bad cable spoils long frames most.
const PING_PAYLOAD: usize = 1200;

/// Each flow's first ping is as large as its MTU allows, up to a jumbo frame.
const MAX_FIRST_PAYLOAD: usize = 9000;

/// A card does not count one queue pair's packets, so those of a ping over RDMA are worked out. A ping has several, and
/// a card then repairs most losses without its long timeout.
const RDMA_PACKET: usize = 4096;
const RDMA_PAYLOAD: usize = 4 * RDMA_PACKET;

/// A kernel acknowledges a packet within 40 ms of its arrival, even if its process is stuck.
const ACK_TIME: Duration = Duration::from_millis(100);

/// TCP repeats a lone packet no sooner than this.
const MIN_RETRANSMISSION_TIME: Duration = Duration::from_millis(200);

/// Limits the pings on their way to one host, so that they fill no queue even at a slow port.
#[derive(Clone)]
pub(crate) struct Slots(Arc<Semaphore>);

impl Slots {
    const COUNT: u32 = 8;

    /// Keeps all pings away from the host until the result is dropped.
    pub(crate) async fn take_all(&self) -> impl Sized {
        self.0.acquire_many(Self::COUNT).await
    }
}

impl Default for Slots {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(Self::COUNT as usize)))
    }
}

/// Whose losses count.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Directions {
    /// Only those of the pings do, since the other host measures the way back.
    There,
    Both,
}

/// The pings of one count of losses.
#[derive(Clone)]
pub(crate) struct LightLoad {
    /// The pings of all flows together.
    pub(crate) pings: usize,
    /// The pause between a flow's reply and its next ping.
    pub(crate) gap: Duration,
    /// From this time on, no flow sends more than its first ping.
    pub(crate) until: Instant,
    pub(crate) directions: Directions,
    pub(crate) slots: Slots,
}

/// The connections over one path. At least one of them works.
pub(crate) struct Flows {
    /// Each has the packets that it has lost. Those that have lost the fewest come first.
    probers: Vec<(Prober, u64)>,
    pub(crate) report: FlowReport,
    pub(crate) loss: Loss,
    /// The packets that this host has had to send again.
    pub(crate) lost_there: u64,
}

/// How a flow has ended its pings.
enum End {
    Done,
    /// The network has kept its first ping from an answer, or a later one.
    Narrow(Fault),
    Silent(Fault),
    /// The peer has ended the connection, or has not answered a ping that has reached it. That is no fault of one flow.
    Failed(Fault),
}

impl Flows {
    /// Opens `count` flows at once, each with one socket. RDMA gets a single one, since a queue pair costs the peer much memory.
    ///
    /// # Errors
    /// Fails if none of them connects, or if the peer refuses one.
    pub(crate) async fn open(
        route: &Route,
        count: u16,
        time_limit: Duration,
    ) -> Result<Self, Fault> {
        // Neighbouring ports reach every member even where the hash is only an exclusive or.
        let first = fastrand::u16(SOURCE_PORTS.start..SOURCE_PORTS.end - count);
        let ports = if route.is_rdma { 0..1 } else { first..first + count };
        let (probed, destination_port) = (ports.len() as u16, route.addr.socket().port());
        let connect = |port| {
            let route = route.clone();
            async move { Prober::connect(&route, port, time_limit).await }
        };
        let (mut probers, mut fault) = (Vec::new(), None);
        let mut report = FlowReport { probed, destination_port, ..FlowReport::default() };
        for outcome in ports.map(connect).collect::<JoinSet<_>>().join_all().await {
            match outcome {
                Ok(prober) => probers.push((prober, 0)),
                Err((_, why)) if why.verdict == Verdict::Refused => return Err(why),
                Err((port, why)) => {
                    match port {
                        Some(port) => report.silent.add(port),
                        None => report.probed -= 1,
                    }
                    fault.get_or_insert(why);
                }
            }
        }
        fault
            .filter(|_| probers.is_empty())
            .map_or(Ok(Self { probers, report, loss: Loss::default(), lost_there: 0 }), Err)
    }

    /// Returns the flow that has lost the fewest packets.
    pub(crate) fn best(&mut self) -> &mut Prober {
        &mut self.probers[0].0
    }

    /// Returns `latency` with the shortest round trip of any flow so far. A busy host can be late with each of the few round
    /// trips that the latency is taken from, and would pass for a slow path. It is hardly late with every ping too.
    pub(crate) fn with_shortest_round_trip(&self, latency: Latency) -> Latency {
        let times = Vec::from_iter(self.probers.iter().map(|(it, _)| it.shortest_round_trip));
        Latency { min: Latency::of(&times).min.min(latency.min), ..latency }
    }

    pub(crate) fn set_time_limit(&mut self, time_limit: Duration) {
        self.probers.iter_mut().for_each(|(prober, _)| prober.set_time_limit(time_limit));
    }

    /// Sends a light load over all flows, and adds what it finds to the earlier counts.
    ///
    /// # Errors
    /// Fails if the peer does, or if no flow gets through any more.
    pub(crate) async fn count_losses(mut self, load: &LightLoad) -> Result<Self, Fault> {
        let pings = load.pings.div_ceil(self.report.probed.into());
        let run = |(mut prober, earlier): (Prober, u64)| {
            let load = load.clone();
            async move { (run_flow(&mut prober, pings, &load).await, prober, earlier) }
        };
        let mut fault = None;
        let flows: JoinSet<_> = std::mem::take(&mut self.probers).into_iter().map(run).collect();
        for (([there, both], end), prober, earlier) in flows.join_all().await {
            let loss = if load.directions == Directions::There { there } else { both };
            (self.loss, self.lost_there) = (self.loss.merge(loss), self.lost_there + there.lost);
            let (bad, why) = match end {
                End::Done => {
                    self.probers.push((prober, earlier + loss.lost));
                    continue;
                }
                End::Narrow(why) => (&mut self.report.narrow, why),
                End::Silent(why) => (&mut self.report.silent, why),
                End::Failed(why) => return Err(why),
            };
            bad.add(prober.port);
            fault.get_or_insert(why);
        }
        self.probers.sort_by_key(|(_, lost)| *lost);
        self.report.lossy = Default::default();
        self.probers
            .iter()
            .filter(|(_, lost)| *lost > 0)
            .for_each(|(it, _)| self.report.lossy.add(it.port));
        fault.filter(|_| self.probers.is_empty()).map_or(Ok(self), Err)
    }
}

/// Returns the losses on the way there, and those in both directions.
async fn run_flow(prober: &mut Prober, pings: usize, load: &LightLoad) -> ([Loss; 2], End) {
    let (before, largest) = (prober.counts(), prober.single_packet_payload());
    let bytes = random_bytes(
        &prober.connection,
        largest.map_or(RDMA_PAYLOAD, |it| it.min(MAX_FIRST_PAYLOAD)),
    );
    let usual = largest.map_or(bytes.len(), |it| it.min(PING_PAYLOAD));
    let (mut sent, mut stalls, mut end) = (0, 0, End::Done);
    let (mut round_trip, mut has_just_stalled, mut extra_pings) =
        (before.round_trip.unwrap_or_default(), false, 0..1);
    // The ping after a stall brings word of whether the packet that was repeated had arrived before.
    while sent == 0
        || sent < pings && Instant::now() < load.until
        || has_just_stalled && extra_pings.next().is_some()
    {
        let payload = bytes.slice(..if sent == 0 { bytes.len() } else { usual });
        sent += 1;
        match ping(prober, payload.into(), round_trip, &load.slots).await {
            Ok((time, has_stalled)) => {
                round_trip = if has_stalled { round_trip } else { time };
                (stalls, has_just_stalled) = (stalls + u64::from(has_stalled), has_stalled);
            }
            Err(fault) => {
                end = match prober.counts().unacked {
                    Some(1..) if sent == 1 => End::Narrow(prober.blame_frame_size(fault)),
                    Some(1..) => End::Silent(fault),
                    _ => End::Failed(fault),
                };
                break;
            }
        }
        if !load.gap.is_zero() {
            sleep(load.gap).await;
        }
    }
    let packets = if largest.is_some() { sent } else { sent * RDMA_PAYLOAD / RDMA_PACKET } as u64;
    // The repetitions of a packet that never gets through say nothing about a rate.
    let lost = if matches!(end, End::Done) { prober.lost_since(&before) } else { 0 };
    ([Loss { lost, packets }, Loss { lost: lost.max(stalls), packets: packets + sent as u64 }], end)
}

/// Makes one round trip. Returns its time, and whether it has had to wait for a lost packet, in either direction.
async fn ping(
    prober: &mut Prober,
    payload: Payload,
    usual: Duration,
    slots: &Slots,
) -> Result<(Duration, bool), Fault> {
    let slot = slots.0.acquire().await;
    prober.send(payload);
    if let Ok(reply) = timeout(ACK_TIME + 2 * usual, prober.reply()).await {
        return Ok((reply?, false));
    }
    drop(slot);
    // A reply carries the acknowledgement of its ping, so the loss of either leaves that unacknowledged.
    let is_unacked = prober.counts().unacked > Some(0);
    let time = prober.reply().await?;
    Ok((time, is_unacked && time >= MIN_RETRANSMISSION_TIME + usual))
}
