//! Measures the path to one OSD with `MCommand`s, the messages of `ceph tell`.
//!
//! An OSD answers each at once, if only to refuse a read-only key, and touches no object. A heartbeat
//! would not do, since Ceph sizes a table by its sender's number, and a client's can be billions.

use std::time::Duration;

use osd_net::{EntityName, Message, Mode, Network, Payload, Transport};
use tokio::time::{Instant, timeout_at};

use super::targets::{NetworkKind, Target};
use crate::probe::{
    Directions, Fault, FlowReport, Flows, Latency, LightLoad, Loss, Prober, Route, Slots, Verdict,
    latency, mib, throughput,
};

const MSG_COMMAND: u16 = 97;

/// The longest wait for the connection, and for any one reply. A round of pings ends after this long too.
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// The pings of all flows to one OSD are about this far apart.
const PING_INTERVAL: Duration = Duration::from_millis(1);

/// The pings are sent at most this many times.
const MAX_ROUNDS: usize = 3;

/// For this many pings there is one empty round trip, which gives the latency. Those take at most this long.
const PINGS_PER_ROUND_TRIP: usize = 16;
const LATENCY_TIME: Duration = Duration::from_millis(250);

/// A measurement with few pings still makes this many empty round trips.
const MIN_ROUND_TRIPS: usize = 4;

/// An OSD sends the replies to a burst together, and this many fill a jumbo frame.
const BURST: usize = 120;

/// One transfer lasts at most this long, and has at most this many bytes. That is well over the burst which a shaper lets pass.
const TRANSFER: (Duration, usize) = (Duration::from_millis(250), 2 << 20);

/// A port is slow below this many bytes per second, which is 150 Mbit/s. So short a transfer to a busy OSD cannot tell
/// faster ports apart.
const SLOW_RATE: f64 = 150e6 / 8.0;

/// TCP may take this many round trips to get up to speed.
const SLOW_START_ROUND_TRIPS: f64 = 16.0;

/// The fastest of this many transfers counts, since the OSD may have been busy.
const MAX_TRANSFERS: usize = 3;

/// What has been measured. A fault may leave some of it out.
#[derive(Clone, Default)]
pub(in crate::ctl) struct Figures {
    pub(in crate::ctl) mode: Option<Mode>,
    pub(in crate::ctl) transport: Option<Transport>,
    pub(in crate::ctl) latency: Option<Latency>,
    pub(in crate::ctl) retransmits: Option<u64>,
    pub(in crate::ctl) loss: Option<Loss>,
    pub(in crate::ctl) flows: Option<FlowReport>,
    pub(in crate::ctl) large_frames_pass: Option<bool>,
    pub(in crate::ctl) bytes_per_sec: Option<f64>,
}

/// Returns the command `version`. Its front has the cluster's id, which no OSD checks, and a list of
/// one string.
fn request() -> Message {
    let json = br#"{"prefix": "version"}"#;
    let front =
        [&[0; 16][..], &1u32.to_le_bytes(), &(json.len() as u32).to_le_bytes(), json].concat();
    Message::new(MSG_COMMAND).with_front(front)
}

/// How much load one measurement puts on a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::ctl) struct Effort {
    pub(in crate::ctl) flows: u16,
    pub(in crate::ctl) pings: usize,
    /// Whether it also checks large frames and the port's speed, and repeats pings that have decided nothing.
    pub(in crate::ctl) is_thorough: bool,
}

/// What a path is measured with.
pub(in crate::ctl) struct Plan {
    pub(in crate::ctl) network: Network,
    pub(in crate::ctl) client_name: EntityName,
    pub(in crate::ctl) effort: Effort,
    /// All OSDs at one IP address share these.
    pub(in crate::ctl) slots: Slots,
    pub(in crate::ctl) deadline: Instant,
}

pub(in crate::ctl) fn down_in_map() -> Fault {
    Fault::new(Verdict::Unreachable, "it is down in the OSD map")
}

pub(in crate::ctl) async fn measure(plan: &Plan, target: &Target) -> (Figures, Option<Fault>) {
    let Some(addr) = target.addr.filter(|_| target.is_up) else {
        return (Figures::default(), Some(down_in_map()));
    };
    let option = |name: &str| plan.network.config().get(name).filter(|it| !it.is_empty());
    let stack = option(&format!("ms_{}_type", target.network.name())).or(option("ms_type"));
    let route = Route {
        network: plan.network.clone(),
        name: plan.client_name,
        source: None,
        addr,
        has_cluster_stack: target.network == NetworkKind::Cluster,
        is_rdma: stack.is_some_and(|it| it.contains("rdma")),
        request: request(),
    };
    let mut outcome = measure_once(plan, &route).await;
    // Heavy loss or an OSD that stalls can look like a small MTU, but hardly twice.
    if plan.effort.is_thorough && Fault::verdict_of(outcome.1.as_ref()) == Verdict::Mtu {
        outcome = measure_once(plan, &route).await;
    }
    outcome
}

async fn measure_once(plan: &Plan, route: &Route) -> (Figures, Option<Fault>) {
    let mut figures = Figures::default();
    let late = || Err(Fault::new(Verdict::Slow, "it has not finished within --timeout"));
    let outcome = timeout_at(plan.deadline, run_steps(plan, route, &mut figures))
        .await
        .unwrap_or_else(|_| late());
    // Loss can stall a later step, and is then the better explanation.
    let fault = figures.loss_fault().or(outcome.err());
    if Fault::verdict_of(fault.as_ref()) == Verdict::Mtu {
        figures.large_frames_pass = Some(false);
    }
    (figures, fault)
}

impl Figures {
    fn loss_fault(&self) -> Option<Fault> {
        let flows = self.flows?;
        flows.blockage().or(self.loss?.fault(flows))
    }
}

async fn run_steps(plan: &Plan, route: &Route, figures: &mut Figures) -> Result<(), Fault> {
    let Plan { effort, deadline, .. } = *plan;
    // With a short deadline, a silent step must still end in time to be named.
    let time_limit = || TIME_LIMIT.min(deadline.saturating_duration_since(Instant::now()) / 2);
    let mut flows = Flows::open(route, effort.flows, time_limit()).await?;
    let connection = flows.best().connection.clone();
    (figures.mode, figures.transport) = (Some(connection.mode()), Some(connection.transport()));
    let round_trips = MIN_ROUND_TRIPS.max(effort.pings / PINGS_PER_ROUND_TRIP);
    figures.latency = Some(latency(flows.best(), LATENCY_TIME, round_trips).await?);

    // One or two lost packets decide nothing, so more are sent.
    for _ in 0..if effort.is_thorough { MAX_ROUNDS } else { 1 } {
        let (gap, until) =
            (PING_INTERVAL * u32::from(flows.report.probed - 1), Instant::now() + time_limit());
        let load = LightLoad {
            pings: effort.pings,
            gap,
            until,
            directions: Directions::Both,
            slots: plan.slots.clone(),
        };
        flows = flows.count_losses(&load).await?;
        (figures.loss, figures.flows, figures.retransmits) =
            (Some(flows.loss), Some(flows.report), Some(flows.lost_there));
        figures.latency = figures.latency.map(|it| flows.with_shortest_round_trip(it));
        if !flows.loss.is_undecided() {
            break;
        }
    }
    if effort.is_thorough {
        check_large_frames(flows.best()).await?;
        figures.large_frames_pass = Some(true);
        if figures.loss_fault().is_none() {
            check_speed(flows.best(), &plan.slots, figures).await?;
        }
    }
    connection.fallback_reason().map_or(Ok(()), |why| Err(Fault::new(Verdict::Fallback, why)))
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

/// Sends a short transfer, while no pings to the same host could be lost to it.
async fn check_speed(
    prober: &mut Prober,
    slots: &Slots,
    figures: &mut Figures,
) -> Result<(), Fault> {
    let latency = figures.latency.unwrap_or_default();
    let least =
        1.0 / (1.0 / SLOW_RATE + SLOW_START_ROUND_TRIPS * latency.p50 / 1e6 / TRANSFER.1 as f64);
    let best = figures.bytes_per_sec.insert(0.0);
    for _ in 0..MAX_TRANSFERS {
        let _alone = slots.take_all().await;
        *best = throughput(prober, TRANSFER, latency).await?.max(*best);
        if *best >= least {
            return Ok(());
        }
    }
    Err(Fault::new(
        Verdict::Slow,
        format!("it takes only {} MiB/s, or {:.0} Mbit/s", mib(*best), *best * 8e-6),
    ))
}

#[cfg(test)]
mod tests {
    use osd_net::{Config, Connection};

    use super::*;

    #[tokio::test]
    async fn an_osd_that_is_busy_only_while_the_latency_is_taken_is_not_slow() {
        const BUSY: Duration = Duration::from_millis(300);
        let [network, osd_network] = [(); 2].map(|()| Network::new(&Config::new()).unwrap());
        let answer = |to: &Connection, ping: Message| {
            // Only the round trips that give the latency are empty.
            if ping.data.is_empty() {
                std::thread::sleep(BUSY);
            }
            let _ = to.reply(Message::new(MSG_COMMAND + 1).with_tid(ping.tid));
        };
        let osd = osd_network.messenger(EntityName::osd(0)).build(answer);
        let addr = Some(osd.bind("127.0.0.1:0".parse().unwrap()).await.unwrap());
        let plan = Plan {
            network,
            client_name: EntityName::client(1),
            effort: Effort { flows: 4, pings: 100, is_thorough: false },
            slots: Slots::default(),
            deadline: Instant::now() + Duration::from_secs(60),
        };
        let target = Target { osd: 0, network: NetworkKind::Public, host: None, addr, is_up: true };

        let Latency { min, p50, .. } = measure(&plan, &target).await.0.latency.unwrap();
        assert!(min < BUSY.as_micros() as f64 && p50 >= BUSY.as_micros() as f64, "{min}, {p50}");
    }
}
