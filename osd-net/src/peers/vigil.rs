//! The task that watches one peer: it runs the judgement, and a probe on each network.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use osd_net_msgr::perf::{self, Spread};
use tokio::sync::mpsc;

use super::peer::State;
use super::{Context, Peer, inquiry};
use crate::heartbeat::watch::{Action, Side, Via};
use crate::heartbeat::{Probe, Report};
use crate::{Cause, Error, PeerEvent};

pub(super) async fn keep(context: Arc<Context>, peer: Peer) {
    let [(front, front_orders), (back, back_orders)] = [(); 2].map(|()| mpsc::channel(4));
    tokio::join!(
        judge(&context, &peer, [front, back]),
        probe(&context, &peer, Side::Front, front_orders),
        probe(&context, &peer, Side::Back, back_orders),
        inquiry::keep_current(&context, &peer),
    );
}

async fn judge(context: &Context, peer: &Peer, orders: [mpsc::Sender<Via>; 2]) {
    let mut was_up = false;
    loop {
        let (action, deadline) = {
            let watch = &mut peer.0.state.lock().watch;
            let now = Instant::now();
            if has_stalled_worker(context) {
                watch.excuse(now);
            }
            (watch.poll(now), watch.deadline())
        };
        match action {
            Some(Action::Ping(side, via)) => _ = orders[side as usize].try_send(via),
            Some(Action::Tell(event)) => {
                let is_up = !matches!(event, PeerEvent::Down { .. });
                let fell = std::mem::replace(&mut was_up, is_up) && !is_up;
                peer.0.state.lock().failures += u64::from(fell);
                tell(context, peer, event);
            }
            None => _ = tokio::time::timeout_at(deadline.into(), peer.0.stirred.notified()).await,
        }
    }
}

/// The peer's replies may be waiting on that very worker.
fn has_stalled_worker(context: &Context) -> bool {
    let mut glimpses = context.workers.iter().map(|worker| worker.activity.glimpse());
    glimpses.any(|it| it.doing.is_busy() && it.lasted > context.pulse.grace / 5)
}

fn tell(context: &Context, peer: &Peer, event: PeerEvent) {
    match event {
        PeerEvent::Up | PeerEvent::Restored | PeerEvent::Down { cause: Cause::Withdrawn, .. } => {
            tracing::info!("osd.{} is {event}", peer.id());
        }
        _ => tracing::warn!("osd.{} is {event}", peer.id()),
    }
    context.judged.notify_one();
    peer.0.roused.notify_one();
    // The panic has been printed, and the peer must still be watched.
    let _ = catch_unwind(AssertUnwindSafe(|| (context.on_event)(peer, event)));
}

async fn probe(context: &Context, peer: &Peer, side: Side, mut orders: mpsc::Receiver<Via>) {
    let mut addrs = peer.0.addrs.subscribe();
    loop {
        let current = *addrs.borrow_and_update();
        let report = |report| {
            peer.update(|state| {
                // A report on the process before may still be on its way.
                if peer.addrs() == current {
                    take(context, state, side, report);
                }
            });
        };
        let (station, pulse) = (&context.stations[side as usize], &context.pulse);
        let probing = async {
            let addr = current.map(|it| [it.heartbeat_front, it.heartbeat_back][side as usize])?;
            Probe { station, pulse, orders: &mut orders, report }.run(addr).await
        };
        tokio::select! {
            _ = addrs.changed() => {}
            Some(()) = probing => {}
        }
    }
}

fn take(context: &Context, state: &mut State, side: Side, report: Report) {
    let notes = &mut state.paths[side as usize];
    match report {
        Report::Reply(via, round_trip) => {
            state.watch.replied(side, via);
            (notes.via, notes.fault) = (Some(via), None);
            if let Some(time) = round_trip {
                notes.round_trips.record(time, Instant::now());
                perf::record_time(Spread::HeartbeatTime, time);
            }
        }
        Report::Lane => {
            state.watch.use_datagrams(side);
            notes.no_lane = None;
        }
        Report::NoLane(why) => notes.no_lane = Some(why),
        Report::Lost(error) => {
            if matches!(error, Error::Refused) && context.fast_fail {
                state.watch.fail(side, Cause::Refused);
            }
            notes.fault = Some(error.to_string());
        }
    }
}
