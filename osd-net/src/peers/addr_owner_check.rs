//! Keeps one OSD from taking the cluster session at another's address.
//!
//! Lossless sessions are found by the peer's address. cephx proves a peer's name, but the address
//! is only what the peer claims, so a wrong claim would divert the messages for another OSD.

use osd_net_msgr::log_limited;

use super::peer::Peer;
use super::table::PeerTableSlot;
use crate::{Connection, EntityType, Event, Handler, Message};

/// Wraps the embedder's handler on the cluster messenger, and marks a connection down if its OSD
/// claims the address of another. A peer that is no OSD is marked down too, and never reaches the handler.
pub(crate) struct AddrOwnerCheck<H> {
    pub(crate) inner: H,
    pub(crate) table: PeerTableSlot,
}

impl<H> AddrOwnerCheck<H> {
    /// Returns the peer that owns the connection's address, if that is not the connected OSD.
    fn other_owner(&self, connection: &Connection) -> Option<Peer> {
        let name = connection.peer_name().filter(|name| name.kind() == EntityType::OSD)?;
        let addr = connection.peer_addr();
        let mut owners = self.table.get()?.all();
        owners.retain(|peer| peer.addrs().is_some_and(|addrs| addrs.cluster == addr));
        let is_owner = owners.iter().any(|peer| name.id() == i64::from(peer.id()));
        if is_owner { None } else { owners.pop() }
    }
}

impl<H: Handler> Handler for AddrOwnerCheck<H> {
    fn message(&self, connection: &Connection, message: Message) {
        if connection.peer_type() == EntityType::OSD {
            self.inner.message(connection, message);
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if connection.peer_type() != EntityType::OSD {
            if !event.is_final() {
                let addr = connection.peer_addr();
                log_limited!(WARN, "{addr} is no OSD, and must use the public address instead");
            }
            return connection.mark_down();
        }
        // These events come before any queued message is written to the new socket, so the wrong
        // OSD receives nothing.
        if matches!(event, Event::Connected | Event::Accepted | Event::Resumed)
            && let Some(owner) = self.other_owner(connection)
        {
            let (addr, id) = (connection.peer_addr(), owner.id());
            log_limited!(
                WARN,
                "another OSD claims {addr}, the address of osd.{id}: check its options"
            );
            connection.mark_down();
        }
        self.inner.event(connection, event);
    }
}
