//! Answers `messenger dump`. It reads only what the connections publish, and never waits for a
//! worker.

use osd_net_msgr::messenger::{Inspection, tcp_info};
use serde_json::{Value, json};

use crate::Connection;
use crate::process::network::MessengerRegistry;

/// Describes every connection of every messenger, or of those with the label `only`.
pub(super) fn dump(registry: &MessengerRegistry, only: Option<&str>) -> Result<Value, String> {
    let mut messengers = registry.all();
    messengers.retain(|(label, _)| only.is_none_or(|only| only == label));
    if let (Some(label), []) = (only, &messengers[..]) {
        return Err(format!("there is no messenger {label:?}: leave the name out to see them all"));
    }
    let messengers = messengers.iter().map(|(label, messenger)| {
        let connections = messenger.connections();
        let connections = connections.iter().map(describe);
        json!({
            "label": label,
            "name": messenger.name().to_string(),
            "addr": messenger.local_addr().map(|addr| addr.to_string()),
            "connections": connections.collect::<Value>(),
        })
    });
    Ok(json!({ "messengers": messengers.collect::<Value>() }))
}

fn describe(connection: &Connection) -> Value {
    let Inspection { state, protocol, addrs, latest_fault, queues, queued_bytes, rails } =
        Inspection::of(connection);
    let rails = rails.into_iter().map(|rail| {
        json!({
            "addr": rail.addr,
            "device": rail.device,
            "state": if rail.is_up { "up" } else { "down" },
            "reason": rail.reason,
            "read_bytes": rail.read_bytes,
        })
    });
    json!({
        "id": connection.id(),
        "peer": connection.peer_name().map(|name| name.to_string()),
        "addr": connection.peer_addr().to_string(),
        "principal": connection.principal().map(|principal| principal.name().to_string()),
        "state": state,
        "protocol": protocol,
        "lossless": connection.is_lossless(),
        "transport": connection.transport().to_string(),
        "fallback_reason": connection.fallback_reason(),
        "rails": rails.collect::<Value>(),
        "mode": connection.mode().to_string(),
        "compression": connection.compression(),
        "latest_fault": latest_fault,
        "sent_messages": queues.out_seq,
        "received_messages": queues.in_seq,
        "queued_messages": queues.queued,
        "unacked_messages": queues.unacked,
        "send_queue_bytes": queued_bytes.send,
        "reply_queue_bytes": queued_bytes.reply,
        "socket": addrs.map(|addrs| json!({ "local": addrs.local, "remote": addrs.remote })),
        "tcp_info": tcp_info(connection).map(|info| info.fields().collect::<Value>()),
    })
}
