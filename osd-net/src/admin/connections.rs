//! `messenger dump`. It runs on the admin thread alone, and asks nothing of any worker.

use osd_net_msgr::driver::Inspection;
use serde_json::{Value, json};

use super::tcp_info::{self, Sockets};
use crate::Connection;
use crate::network::Messengers;

pub(super) fn dump(messengers: &Messengers, only: Option<&str>) -> Result<Value, String> {
    let mut messengers = messengers.all();
    messengers.retain(|(label, _)| only.is_none_or(|only| only == label));
    if let (Some(label), []) = (only, &messengers[..]) {
        return Err(format!("there is no messenger {label:?}: leave the name out to see them all"));
    }
    let sockets = tcp_info::read_all();
    let dump = messengers.iter().map(|(label, messenger)| {
        let connections = messenger.connections();
        json!({
            "label": label,
            "name": messenger.name().to_string(),
            "addr": messenger.local_addr().map(|addr| addr.to_string()),
            "connections": connections.iter().map(|it| describe(it, sockets.as_ref().ok())).collect::<Value>(),
        })
    });
    let trouble = sockets
        .as_ref()
        .err()
        .map(|error| format!("{error}: load tcp_diag, and allow netlink sockets"));
    Ok(json!({ "messengers": dump.collect::<Value>(), "tcp_info_error": trouble }))
}

fn describe(connection: &Connection, sockets: Option<&Sockets>) -> Value {
    let Inspection { state, ends, latest_fault, progress, backlog } = Inspection::of(connection);
    json!({
        "id": connection.id(),
        "peer": connection.peer_name().map(|name| name.to_string()),
        "addr": connection.peer_addr().to_string(),
        "principal": connection.principal().map(|it| it.name().to_string()),
        "state": state,
        "lossless": connection.is_lossless(),
        "transport": connection.transport().to_string(),
        "fallback_reason": connection.fallback_reason(),
        "mode": connection.mode().to_string(),
        "compression": connection.compression(),
        "latest_fault": latest_fault,
        "sent_messages": progress.sent,
        "received_messages": progress.received,
        "queued_messages": progress.queued,
        "unacked_messages": progress.unacked,
        "send_queue_bytes": backlog[0],
        "reply_queue_bytes": backlog[1],
        "socket": ends.map(|it| json!({ "local": it.local, "remote": it.remote })),
        "tcp_info": ends.and_then(|it| Some(sockets?.get(&(it.local, it.remote))?.describe())),
    })
}
