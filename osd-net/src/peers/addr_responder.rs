//! Answers requests for this OSD's addresses, from standalone peers and from `doctor`.

use super::table::PeerTableSlot;
use crate::messages::ExtensionMessage;
use crate::{Connection, EntityType, Event, Handler, Message};

/// Wraps the embedder's handler on the public messenger. It answers each `AddrRequest`, and passes
/// everything else on.
pub(crate) struct AddrResponder<H> {
    pub(crate) inner: H,
    pub(crate) table: PeerTableSlot,
}

impl<H: Handler> Handler for AddrResponder<H> {
    #[inline]
    fn message(&self, connection: &Connection, message: Message) {
        // Every client request passes through here, so the cheap test of the type comes first.
        if message.kind != ExtensionMessage::KIND
            || ExtensionMessage::decode(&message) != Some(ExtensionMessage::AddrRequest)
        {
            return self.inner.message(connection, message);
        }
        // If this OSD is still starting or has stopped, the closed connection makes the peer retry.
        let Some(table) = self.table.get() else { return connection.mark_down() };
        let reply = ExtensionMessage::AddrReply { osd: table.whoami(), addrs: table.my_addrs };
        let _ = connection.reply(reply.encode().with_data(message.data));

        // A peer that asks has probably just started, so its own addresses are looked up now.
        if let Some(name) = connection.peer_name().filter(|name| name.kind() == EntityType::OSD)
            && let Some(peer) = name.id().try_into().ok().and_then(|id| table.get(id))
        {
            peer.0.wake_addr_lookup.notify_one();
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.inner.event(connection, event);
    }
}
