//! The task that each peer has. It connects the peer's failure detector to the network and the
//! clock.
//!
//! ```text
//!               ping requests                 MOSDPing
//!  detector ──────────────────▶ front pinger ◀────────▶ the peer
//!   │  ▲    ──────────────────▶ back pinger  ◀────────▶
//!   │  └── replies and errors ──────┘
//!   └────▶ PeerEvents, for the embedder and the failure reporter
//! ```

use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::clock;
use osd_net_msgr::perf::{self, Histogram};
use tokio::sync::mpsc;

use super::addr_lookup;
use super::context::PeerContext;
use super::peer::{Peer, PeerState};
use crate::Error;
use crate::osd::heartbeat::{
    Action, Cause, Interface, PeerEvent, PingTransport, Pinger, PingerEvent, check_interval,
};

/// How many pings may wait for a pinger that is connecting. Any more are dropped.
const MAX_QUEUED_PINGS: usize = 4;

/// Runs until it is aborted, which happens when the peer leaves the table.
pub(super) async fn run(context: Arc<PeerContext>, peer: Peer) {
    let (front_sender, front_requests) = mpsc::channel(MAX_QUEUED_PINGS);
    let (back_sender, back_requests) = mpsc::channel(MAX_QUEUED_PINGS);
    tokio::join!(
        run_detector(&context, &peer, [front_sender, back_sender]),
        run_pinger(&context, &peer, Interface::Front, front_requests),
        run_pinger(&context, &peer, Interface::Back, back_requests),
        addr_lookup::run(&context, &peer),
    );
}

/// Polls the failure detector, and carries out its actions.
async fn run_detector(
    context: &PeerContext,
    peer: &Peer,
    pingers: [mpsc::Sender<PingTransport>; 2],
) {
    let mut was_up = false;
    loop {
        let (action, deadline) = {
            let (config, now) = (context.config(), clock::now());
            let detector = &mut peer.state().detector;
            detector.set_timing(config.interval, config.grace);
            if has_stalled_worker(context, config.grace) {
                detector.handle_local_stall(now);
            }
            (detector.poll(now), detector.deadline())
        };
        match action {
            Some(Action::Ping(interface, transport)) => {
                let _ = pingers[interface as usize].try_send(transport);
            }
            Some(Action::Notify(event)) => {
                let is_up = !matches!(event, PeerEvent::Down { .. });
                if was_up && !is_up {
                    peer.state().failures += 1;
                }
                was_up = is_up;
                publish_event(context, peer, event);
            }
            None => {
                let woken = peer.0.wake_detector.notified();
                let _ = tokio::time::timeout_at(deadline.into(), woken).await;
            }
        }
    }
}

/// Returns whether the heartbeats' worker has been blocked, as by a slow callback. The peer's replies may be
/// waiting unread, so its silence would prove nothing.
fn has_stalled_worker(context: &PeerContext, grace: Duration) -> bool {
    let limit = check_interval(grace);
    let mut snapshots = context.workers.iter().map(|worker| worker.activity.snapshot());
    snapshots.any(|snapshot| snapshot.state.is_busy() && snapshot.lasted > limit)
}

fn publish_event(context: &PeerContext, peer: &Peer, event: PeerEvent) {
    match event {
        PeerEvent::Up | PeerEvent::Restored | PeerEvent::Down { cause: Cause::Withdrawn, .. } => {
            tracing::info!("osd.{} is {event}", peer.id());
        }
        _ => tracing::warn!("osd.{} is {event}", peer.id()),
    }
    context.wake_failure_reporter.notify_one();
    peer.0.wake_addr_lookup.notify_one();
    (context.on_event)(peer, event);
}

/// Runs a pinger while the peer has addresses, and starts a new one whenever they change.
async fn run_pinger(
    context: &PeerContext,
    peer: &Peer,
    interface: Interface,
    mut requests: mpsc::Receiver<PingTransport>,
) {
    loop {
        let (addrs_changed, addrs) = (peer.0.addrs.changed(), peer.addrs());
        let on_event = |event| {
            peer.update_state(|state| {
                // If the addresses have just changed, the event is about the peer's old process.
                if peer.addrs() == addrs {
                    handle_pinger_event(context, state, interface, event);
                }
            });
        };
        let pinging = async {
            let addr = match interface {
                Interface::Front => addrs?.heartbeat_front,
                Interface::Back => addrs?.heartbeat_back,
            };
            let messenger = &context.heartbeat_messengers[interface as usize];
            let config = &*context.network.live_config;
            Pinger { messenger, config, requests: &mut requests, on_event }.run(addr).await
        };
        // Without addresses `pinging` gives `None`, which disables its branch. With them it never
        // finishes.
        tokio::select! {
            biased;
            () = addrs_changed => {}
            Some(()) = pinging => {}
        }
    }
}

fn handle_pinger_event(
    context: &PeerContext,
    state: &mut PeerState,
    interface: Interface,
    event: PingerEvent,
) {
    let stats = &mut state.interfaces[interface as usize];
    match event {
        PingerEvent::Reply(transport, round_trip) => {
            state.detector.handle_reply(interface, transport);
            stats.transport = Some(transport);
            stats.session_error = None;
            if let Some(time) = round_trip {
                stats.round_trips.record(time, clock::now());
                perf::record_time(Histogram::HeartbeatTime, time);
            }
        }
        PingerEvent::DatagramsReady => {
            state.detector.handle_datagrams_ready(interface);
            stats.datagram_error = None;
        }
        PingerEvent::DatagramsUnavailable(why) => stats.datagram_error = Some(why),
        PingerEvent::SessionFailed(error) => {
            // A firewall refuses too, but it does so from the start.
            let has_gone = matches!(error, Error::Refused) && state.detector.has_replied(interface);
            if has_gone && context.config().fast_fail {
                state.detector.handle_failure(interface, Cause::Refused);
            }
            stats.session_error = Some(error.to_string());
        }
    }
}
