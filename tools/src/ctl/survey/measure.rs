//! Measures the path to one OSD with `MCommand`s, the messages of `ceph tell`.
//!
//! An OSD answers each at once, if only to refuse a read-only key, and touches no object. A heartbeat
//! would not do, since Ceph sizes a table by its sender's number, and a client's can be billions.

use std::time::Duration;

use osd_net::{EntityAddr, EntityName, Message, Mode, Network, Payload, Transport};
use tokio::time::{Instant, MissedTickBehavior, timeout_at};

use crate::probe::{Fault, Latency, Loss, Prober, Verdict};

const MSG_COMMAND: u16 = 97;

/// The longest wait for the connection, and for any one reply.
const TIME_LIMIT: Duration = Duration::from_secs(5);

const PING_INTERVAL: Duration = Duration::from_millis(1);
const MAX_PINGS_IN_FLIGHT: usize = 64;

/// The pings are sent at most this many times.
const MAX_ROUNDS: usize = 3;

/// The large requests have as many KiB in all as there are pings.
const PINGS_PER_LARGE_REQUEST: usize = 16;
const LARGE_PAYLOAD: usize = 16 << 10;

/// An OSD sends the replies to a burst together, and this many fill a jumbo frame.
const BURST: usize = 120;

/// What has been measured. A fault may leave some of it out.
#[derive(Default)]
pub(super) struct Figures {
    pub(super) mode: Option<Mode>,
    pub(super) transport: Option<Transport>,
    pub(super) latency: Option<Latency>,
    pub(super) retransmits: Option<u64>,
    pub(super) loss: Option<Loss>,
    pub(super) large_frames_pass: Option<bool>,
}

/// Returns the command `version`. Its front has the cluster's id, which no OSD checks, and a list of
/// one string.
fn request() -> Message {
    let json = br#"{"prefix": "version"}"#;
    let front =
        [&[0; 16][..], &1u32.to_le_bytes(), &(json.len() as u32).to_le_bytes(), json].concat();
    Message::new(MSG_COMMAND).with_front(front)
}

/// What all OSDs are measured with.
#[derive(Clone)]
pub(super) struct Plan {
    pub(super) network: Network,
    pub(super) client_name: EntityName,
    pub(super) pings: usize,
    pub(super) deadline: Instant,
}

pub(super) async fn measure(plan: &Plan, addr: EntityAddr) -> (Figures, Option<Fault>) {
    let attempt = async || {
        let mut figures = Figures::default();
        let fault = measure_once(plan, addr, &mut figures).await.err();
        (figures, fault)
    };
    match attempt().await {
        // Heavy loss or an OSD that stalls can look like a small MTU, but hardly twice.
        (_, Some(Fault { verdict: Verdict::Mtu, .. })) => attempt().await,
        outcome => outcome,
    }
}

async fn measure_once(plan: &Plan, addr: EntityAddr, figures: &mut Figures) -> Result<(), Fault> {
    let Plan { ref network, client_name: name, deadline, .. } = *plan;
    // With a short deadline, a silent step must still end in time to be named.
    let time_limit = TIME_LIMIT.min(deadline.saturating_duration_since(Instant::now()) / 2);
    let mut prober =
        Prober::connect(network, network.messenger(name), addr, request(), time_limit).await?;
    (figures.mode, figures.transport) =
        (Some(prober.connection.mode()), Some(prober.connection.transport()));
    let before = prober.counts();
    let outcome = timeout_at(deadline, run_steps(&mut prober, plan, figures)).await;
    figures.retransmits = prober.rise(&before, |it| it.retransmitted);
    let loss = figures.loss.and_then(Loss::fault);
    match outcome {
        // Heavy loss can stall a step, and is then the better explanation.
        Ok(outcome) => loss.map_or(outcome, Err)?,
        Err(_) => {
            Err(loss.unwrap_or(Fault::new(Verdict::Slow, "it has not finished within --timeout")))?
        }
    }
    prober
        .connection
        .fallback_reason()
        .map_or(Ok(()), |why| Err(Fault::new(Verdict::Fallback, why)))
}

async fn run_steps(prober: &mut Prober, plan: &Plan, figures: &mut Figures) -> Result<(), Fault> {
    let Plan { pings, deadline, .. } = *plan;
    // Pings that queue up share a packet, so a small MTU must be found before they are sent.
    figures.latency = Some(Latency::of(&[prober.round_trip(Payload::new()).await?]));
    let large_frames = check_large_frames(prober).await;
    figures.large_frames_pass = Some(large_frames.is_ok());
    large_frames?;

    // One or two lost packets decide nothing, so more are sent while there is time.
    for _ in 0..MAX_ROUNDS {
        let began = Instant::now();
        measure_loss(prober, pings, figures).await?;
        let has_time = Instant::now() + 2 * began.elapsed() < deadline;
        if !(has_time && figures.loss.is_some_and(Loss::is_undecided)) {
            break;
        }
    }
    Ok(())
}

/// Sends one round of pings and large requests, and adds its losses to those of the earlier rounds.
async fn measure_loss(
    prober: &mut Prober,
    pings: usize,
    figures: &mut Figures,
) -> Result<(), Fault> {
    let (before, earlier) = (prober.counts(), figures.loss.unwrap_or_default());
    let round_trips = ping(prober, pings).await;
    // A ping has a packet to itself, so one that arrives out of order follows a lost one.
    let lost_replies = prober.rise(&before, |it| it.received_out_of_order).unwrap_or(0);
    let count_loss = |prober: &Prober| {
        let packets = prober.rise(&before, |it| it.sent).unwrap_or(pings as u64) + pings as u64;
        Some(earlier.merge(Loss { lost: prober.lost_since(&before) + lost_replies, packets }))
    };
    figures.loss = count_loss(prober);
    figures.latency = Some(Latency::of(&round_trips?));

    let payload = Payload::from(vec![0; LARGE_PAYLOAD]);
    for _ in 0..pings / PINGS_PER_LARGE_REQUEST {
        prober.round_trip(payload.clone()).await?;
    }
    figures.loss = count_loss(prober);
    Ok(())
}

/// Checks the way to the OSD with large requests, and the way back with a burst of replies.
async fn check_large_frames(prober: &mut Prober) -> Result<(), Fault> {
    prober.check_large_frames().await?;
    (0..BURST).for_each(|_| prober.send(Payload::new()));
    while prober.in_flight() > 0 {
        prober.reply().await.map_err(|fault| prober.blame_frame_size(fault))?;
    }
    Ok(())
}

/// Sends pings at a steady rate, without waiting for their replies. So the packet after a lost one
/// reveals the loss at once, in either direction.
async fn ping(prober: &mut Prober, count: usize) -> Result<Vec<Duration>, Fault> {
    let (mut ticks, mut round_trips) = (tokio::time::interval(PING_INTERVAL), Vec::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while round_trips.len() < count {
        let may_send = prober.in_flight() < MAX_PINGS_IN_FLIGHT.min(count - round_trips.len());
        tokio::select! {
            reply = prober.reply(), if prober.in_flight() > 0 => round_trips.push(reply?),
            _ = ticks.tick(), if may_send => prober.send(Payload::new()),
        }
    }
    Ok(round_trips)
}
