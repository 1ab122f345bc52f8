//! The admin commands that show and change an OSD's peer table.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::clock;
use serde_json::{Value, json};

use crate::osd::heartbeat::{Interface, Networks, PeerEvent, PingTransport, RoundTripStats};
use crate::osd::peers::{InterfaceStats, Peer, PeerState, PeerTable};
use crate::{AdminSocket, Arguments, EntityAddr};

/// The periods, in minutes, over which `dump_osd_network` summarises round-trip times.
const PERIODS: [usize; 3] = [1, 5, 15];

type CommandResult = Result<Value, String>;

/// Adds the commands. Only a standalone OSD gets `peer add` and `peer rm`, since in a cluster the
/// OSD map gives the peers.
pub(crate) fn register_peer_commands(
    admin: &AdminSocket,
    table: &Arc<PeerTable>,
    is_standalone: bool,
) {
    let register = |usage, help, run: fn(&PeerTable, &Arguments) -> CommandResult| {
        let table = Arc::downgrade(table);
        admin.register(usage, help, move |arguments| {
            run(&*table.upgrade().ok_or("the OSD has shut down")?, arguments)
        });
    };
    register("peers", "show each peer's state", list_peers);
    register(
        "dump_osd_network [value]",
        "show round trips of at least so many ms",
        dump_osd_network,
    );
    if is_standalone {
        register("peer add <osd> <addr>", "watch the OSD at this public address", add_peer);
        register("peer rm <osd>", "stop watching an OSD", remove_peer);
    }
}

fn list_peers(table: &PeerTable, _: &Arguments) -> CommandResult {
    Ok(json!({ "peers": table.all().iter().map(describe_peer).collect::<Value>() }))
}

fn add_peer(table: &PeerTable, arguments: &Arguments) -> CommandResult {
    let peer = table.add_standalone(arguments.parse("osd")?, arguments.parse("addr")?)?;
    Ok(describe_peer(&peer))
}

fn remove_peer(table: &PeerTable, arguments: &Arguments) -> CommandResult {
    let osd = arguments.parse("osd")?;
    if table.remove(osd) {
        Ok(json!({ "removed": osd }))
    } else {
        Err(format!("osd.{osd} is no peer: see `peers`"))
    }
}

fn describe_peer(peer: &Peer) -> Value {
    let addrs = peer.addrs();
    let PeerState { detector, interfaces, lookup_error, failures, .. } = &*peer.state();
    let (failing, reason) = match detector.status() {
        Some(down @ PeerEvent::Down { networks, .. }) => (Some(networks), Some(down.to_string())),
        Some(_) => {
            (None, detector.degraded().map(|networks| PeerEvent::Degraded { networks }.to_string()))
        }
        None => (None, Some("it has not answered yet".into())),
    };
    // While the addresses are unknown, the lookup's error says more than the missing heartbeats.
    let lookup_error = lookup_error.clone().filter(|_| !detector.is_up() && addrs.is_none());
    let [front, back] = interfaces;
    json!({
        "osd": peer.id(),
        "state": if detector.is_up() { "up" } else { "down" },
        "heartbeat": transport_name(interfaces.iter().any(uses_datagrams)),
        "failing": network_names(failing),
        "degraded": network_names(detector.degraded()),
        "failures": failures,
        "reason": lookup_error.or(reason),
        "public": describe_interface(front, addrs.map(|addrs| addrs.public).or(peer.lookup_addr())),
        "cluster": describe_interface(back, addrs.map(|addrs| addrs.cluster)),
    })
}

fn describe_interface(stats: &InterfaceStats, addr: Option<EntityAddr>) -> Value {
    json!({
        "addr": addr.map(|addr| addr.to_string()),
        "heartbeat": transport_name(uses_datagrams(stats)),
        "round_trip_ms": stats.round_trips.last.map(|(_, time)| millis(time)),
        "fault": stats.session_error,
        "no_datagrams_reason": stats.datagram_error,
    })
}

/// Lists each interface whose highest average round-trip time reaches the threshold. As in Ceph,
/// the times are in milliseconds and the slowest interface comes first.
fn dump_osd_network(table: &PeerTable, arguments: &Arguments) -> CommandResult {
    let threshold: f64 = arguments.get("value").map_or(Ok(0.0), |_| arguments.parse("value"))?;
    let config = table.context.config();
    let mut entries = Vec::new();
    for peer in table.all() {
        for (interface, stats) in Interface::BOTH.into_iter().zip(&peer.state().interfaces) {
            let Some((replied_at, last)) = stats.round_trips.last else { continue };
            let by_period = |statistic: fn(RoundTripStats) -> Duration| {
                PERIODS.map(|minutes| {
                    stats.round_trips.over_last(minutes).map(statistic).unwrap_or_default()
                })
            };
            let averages = by_period(|period| period.average());
            let highest_average = averages.into_iter().max().unwrap_or_default();
            let age = clock::now() - replied_at;
            let entry = json!({
                "from osd": table.whoami(),
                "to osd": peer.id(),
                "interface": if interface == Interface::Front { "front" } else { "back" },
                "heartbeat": transport_name(uses_datagrams(stats)),
                "stale": age > config.interval + config.grace,
                "age": age.as_millis() as f64 / 1e3,
                "last": millis(last),
                "average": periods_to_json(averages),
                "min": periods_to_json(by_period(|period| period.min)),
                "max": periods_to_json(by_period(|period| period.max)),
            });
            if millis(highest_average) >= threshold {
                entries.push((highest_average, entry));
            }
        }
    }
    entries.sort_by_key(|(highest_average, _)| Reverse(*highest_average));
    let entries: Value = entries.into_iter().map(|(_, entry)| entry).collect();
    Ok(json!({ "threshold": threshold, "entries": entries }))
}

fn periods_to_json(times: [Duration; PERIODS.len()]) -> Value {
    PERIODS
        .iter()
        .zip(times)
        .map(|(minutes, time)| (format!("{minutes}min"), millis(time)))
        .collect()
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn network_names(networks: Option<Networks>) -> &'static [&'static str] {
    match networks {
        None => &[],
        Some(Networks::Public) => &["public"],
        Some(Networks::Cluster) => &["cluster"],
        Some(Networks::Both) => &["public", "cluster"],
    }
}

fn uses_datagrams(stats: &InterfaceStats) -> bool {
    stats.transport == Some(PingTransport::Datagram)
}

fn transport_name(uses_datagrams: bool) -> &'static str {
    if uses_datagrams { "rdma-ud" } else { "tcp" }
}
