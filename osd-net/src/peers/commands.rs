//! The admin commands that show and change the table.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::peer::{PathNotes, State};
use super::{Peer, Table};
use crate::heartbeat::Summary;
use crate::heartbeat::watch::{Side, Via};
use crate::{AdminSocket, Arguments, EntityAddr, Networks, PeerEvent};

type Outcome = Result<Value, String>;

pub(crate) fn register_commands(admin: &AdminSocket, table: &Arc<Table>, standalone: bool) {
    let register = |usage, help, run: fn(&Table, &Arguments) -> Outcome| {
        let table: Weak<_> = Arc::downgrade(table);
        admin.register(usage, help, move |arguments| {
            run(&*table.upgrade().ok_or("the OSD has shut down")?, arguments)
        });
    };
    register("peers", "show each peer's state", |table, _| {
        Ok(json!({ "peers": table.all().iter().map(describe).collect::<Value>() }))
    });
    register("dump_osd_network [value]", "show round trips of at least so many ms", dump_network);
    if standalone {
        register(
            "peer add <osd> <addr>",
            "watch the OSD at this public address",
            |table, arguments| {
                let (osd, addr) = (arguments.parse("osd")?, arguments.parse::<EntityAddr>("addr")?);
                table.add_standalone(osd, addr).map(|peer| describe(&peer))
            },
        );
        register("peer rm <osd>", "stop watching an OSD", |table, arguments| {
            let osd = arguments.parse("osd")?;
            let removed = table.remove(osd).then(|| json!({ "removed": osd }));
            removed.ok_or_else(|| format!("osd.{osd} is no peer: see `peers`"))
        });
    }
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn names(networks: Option<Networks>) -> &'static [&'static str] {
    match networks {
        None => &[],
        Some(Networks::Public) => &["public"],
        Some(Networks::Cluster) => &["cluster"],
        Some(Networks::Both) => &["public", "cluster"],
    }
}

fn carrier(uses_datagrams: bool) -> &'static str {
    if uses_datagrams { "rdma-ud" } else { "tcp" }
}

fn describe(peer: &Peer) -> Value {
    let addrs = peer.addrs();
    let State { watch, paths, trouble, failures, .. } = &*peer.0.state.lock();
    let (failing, reason) = match watch.verdict() {
        Some(down @ PeerEvent::Down { networks, .. }) => (Some(networks), Some(down.to_string())),
        Some(_) => {
            (None, watch.degraded().map(|networks| PeerEvent::Degraded { networks }.to_string()))
        }
        None => (None, Some("it has not answered yet".into())),
    };
    let uses_datagrams = |path: &PathNotes| path.via == Some(Via::Datagram);
    let path = |path: &PathNotes, addr: Option<EntityAddr>| {
        json!({
            "addr": addr.map(|addr| addr.to_string()),
            "heartbeat": carrier(uses_datagrams(path)),
            "round_trip_ms": path.round_trips.last.map(|(_, time)| millis(time)),
            "fault": path.fault,
            "no_datagrams_reason": path.no_lane,
        })
    };
    json!({
        "osd": peer.id(),
        "state": if watch.is_up() { "up" } else { "down" },
        "heartbeat": carrier(paths.iter().any(uses_datagrams)),
        "failing": names(failing),
        "degraded": names(watch.degraded()),
        "failures": failures,
        "reason": trouble.clone().filter(|_| !watch.is_up() && addrs.is_none()).or(reason),
        "public": path(&paths[0], addrs.map(|it| it.public).or(peer.0.contact)),
        "cluster": path(&paths[1], addrs.map(|it| it.cluster)),
    })
}

/// In Ceph's shape: the slowest first, in milliseconds.
fn dump_network(table: &Table, arguments: &Arguments) -> Outcome {
    let threshold: f64 = arguments.get("value").map_or(Ok(0.0), |_| arguments.parse("value"))?;
    let mut entries = Vec::new();
    for peer in table.all() {
        for (side, path) in Side::BOTH.into_iter().zip(&peer.0.state.lock().paths) {
            let Some((at, last)) = path.round_trips.last else { continue };
            let over = |minutes, figure: fn(&Summary) -> Duration| {
                path.round_trips.over(minutes).as_ref().map(figure).unwrap_or_default()
            };
            let windows = |figure| {
                let [one, five, fifteen] = [1, 5, 15].map(|minutes| millis(over(minutes, figure)));
                json!({ "1min": one, "5min": five, "15min": fifteen })
            };
            let slowest =
                [1, 5, 15].map(|minutes| over(minutes, Summary::average)).into_iter().max();
            let (age, pulse) = (Instant::now() - at, &table.context.pulse);
            let entry = json!({
                "from osd": table.own_id(),
                "to osd": peer.id(),
                "interface": if side == Side::Front { "front" } else { "back" },
                "heartbeat": carrier(path.via == Some(Via::Datagram)),
                "stale": age > pulse.interval + pulse.grace,
                "age": age.as_millis() as f64 / 1e3,
                "last": millis(last),
                "average": windows(Summary::average),
                "min": windows(|it| it.min),
                "max": windows(|it| it.max),
            });
            entries.extend(slowest.filter(|it| millis(*it) >= threshold).map(|it| (it, entry)));
        }
    }
    entries.sort_by_key(|(slowest, _)| std::cmp::Reverse(*slowest));
    Ok(
        json!({ "threshold": threshold, "entries": entries.into_iter().map(|(_, it)| it).collect::<Value>() }),
    )
}
