//! The facts of a connection that the sibling crates need, and that are no part of the API.

use super::Connection;
use crate::auth::datagram::LinkSecret;
use crate::proto::{QueueStatus, QueuedBytes, SocketAddrs};
use crate::runtime::Phase;
use crate::transport::{RailStatus, TcpInfo};
use crate::{Arrival, Hold, RdmaFault};

/// A connection's state, for `messenger dump`.
#[derive(Debug)]
pub struct Inspection {
    /// This is `connecting`, `reconnecting`, `open`, `throttled`, `paused`, `closing` or `closed`.
    pub state: &'static str,
    /// This is `msgr2` or `msgr1`.
    pub protocol: &'static str,
    /// The socket's addresses, while the session has a link.
    pub addrs: Option<SocketAddrs>,
    /// The reason why the latest link, or attempt at one, failed.
    pub latest_fault: Option<String>,
    /// The sequence numbers and queue lengths.
    pub queues: QueueStatus,
    /// The bytes that count against the limits of `send` and of `reply`.
    pub queued_bytes: QueuedBytes,
    /// The rails of an RDMA link that has any, beginning with its own queue pair.
    pub rails: Vec<RailStatus>,
}

impl Inspection {
    /// Reads the connection's state. This needs nothing of its worker, so it also works while that
    /// is stuck.
    pub fn of(connection: &Connection) -> Self {
        let mailbox = &connection.0;
        let (queues, queued_bytes, is_closing) =
            (mailbox.gauges.get(), mailbox.queued_bytes(), mailbox.is_closed());
        let is_paused = mailbox.is_paused();
        let (state, addrs, fault) = mailbox.status(|status| {
            let has_lost_link = status.peer.is_some() && status.addrs.is_none();
            let state = match status.phase {
                Phase::Closed(_) => "closed",
                _ if is_closing => "closing",
                Phase::Ready if is_paused => "paused",
                Phase::Ready if queues.is_throttled => "throttled",
                Phase::Ready => "open",
                Phase::Connecting if has_lost_link => "reconnecting",
                Phase::Connecting => "connecting",
            };
            (state, status.addrs, status.latest_fault.clone())
        });
        let is_msgr1 = mailbox.status(|status| status.peer.as_ref().is_some_and(|it| it.is_msgr1));
        let protocol = if is_msgr1 { "msgr1" } else { "msgr2" };
        Self {
            state,
            protocol,
            addrs,
            latest_fault: fault.map(|it| it.to_string()),
            queues,
            queued_bytes,
            rails: mailbox
                .status(|status| status.rails.as_ref().map(|it| it.lock().clone()))
                .unwrap_or_default(),
        }
    }
}

/// Returns the secret of the connection's latest link, once its session has begun.
pub fn link_secret(connection: &Connection) -> Option<LinkSecret> {
    connection.0.status(|status| Some(status.peer.as_ref()?.secret.clone()))
}

/// Returns why the connection's latest attempt at the upgrade to RDMA has failed.
pub fn fallback_fault(connection: &Connection) -> Option<RdmaFault> {
    connection.0.status(|status| status.fallback_reason.clone())
}

/// Returns the connection's next message, if that has begun to arrive and has to wait.
pub fn held_message(connection: &Connection) -> Option<(Arrival, Hold)> {
    connection.0.status(|status| status.held_message)
}

/// Asks the kernel about a connection's socket, while it has one. This waits for no worker.
pub fn tcp_info(connection: &Connection) -> Option<TcpInfo> {
    connection.0.status(|status| status.socket.clone())?.info()
}

/// Returns the addresses of a connection's socket, while it has one.
pub fn socket_addrs(connection: &Connection) -> Option<SocketAddrs> {
    connection.0.status(|status| status.addrs)
}

/// Returns a connection's sequence numbers and queue lengths, as of its session's latest turn.
#[inline]
pub fn queue_status(connection: &Connection) -> QueueStatus {
    connection.0.gauges.get()
}
