//! Keeps one OSD from taking the cluster session at another's address.

use std::sync::{Arc, OnceLock, Weak};

use osd_net_msgr::log_limited;

use super::{Peer, Table};
use crate::{Connection, EntityType, Event, Handler, Message};

/// Wraps the cluster messenger's handler. A key proves an OSD's name, but not its address.
pub(crate) struct NameCheck<H> {
    pub handler: H,
    pub table: Arc<OnceLock<Weak<Table>>>,
}

impl<H> NameCheck<H> {
    /// The OSD that owns the connection's address, if the peer is another.
    fn rightful_owner(&self, connection: &Connection) -> Option<Peer> {
        let name = connection.peer_name().filter(|name| name.kind() == EntityType::OSD)?;
        let mut owners = self.table.get()?.upgrade()?.all();
        owners.retain(|peer| peer.addrs().is_some_and(|it| it.cluster == connection.peer_addr()));
        if owners.iter().any(|peer| name.id() == i64::from(peer.id())) {
            None
        } else {
            owners.pop()
        }
    }
}

impl<H: Handler> Handler for NameCheck<H> {
    fn message(&self, connection: &Connection, message: Message) {
        self.handler.message(connection, message);
    }

    /// A link's first event comes before any queued message is written to it.
    fn event(&self, connection: &Connection, event: Event) {
        if matches!(event, Event::Connected | Event::Accepted | Event::Resumed)
            && let Some(owner) = self.rightful_owner(connection)
        {
            let (addr, id) = (connection.peer_addr(), owner.id());
            log_limited!(
                WARN,
                "another OSD claims {addr}, the address of osd.{id}: check its options"
            );
            connection.mark_down();
        }
        self.handler.event(connection, event);
    }
}
