//! Turns requests into calls on the store, and their results into replies.

use osd_net::osd::{Errno, OsdOp, OsdOpReply};
use osd_net::{Connection, Event, Handler, Inbox, Message, Received, SendError};

use super::access::Access;
use super::store::{LARGEST_OBJECT, Store};

pub struct Service {
    store: Store,
    access: Access,
}

impl Service {
    pub fn new(store: Store, access: Access) -> Self {
        Self { store, access }
    }

    pub fn serve_queue(&self, inbox: &Inbox) {
        while let Some(received) = inbox.blocking_recv() {
            match received {
                Received::Message(connection, message) => self.message(&connection, message),
                Received::Event(connection, event) => self.event(&connection, event),
                _ => {}
            }
        }
    }

    fn answer(&self, connection: &Connection, request: &OsdOp) -> OsdOpReply {
        let access = self.access.check(connection, request);
        let mut room = LARGEST_OBJECT;
        OsdOpReply::answering(request, |op| {
            access?;
            let output = self.store.perform(request, op)?;
            room = room.checked_sub(output.len() as u64).ok_or(Errno::TOO_LARGE)?;
            Ok(output)
        })
    }
}

impl Handler for Service {
    fn event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.access.forget(connection);
        }
    }

    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOp::KIND {
            return tracing::debug!(
                "{}: ignoring a message of type {}",
                connection.peer_addr(),
                message.kind
            );
        }
        let request = match OsdOp::decode(message) {
            Ok(request) => request,
            Err(error) => {
                // There is no request to answer, and silence would leave the client waiting.
                tracing::warn!("{}: dropped for a bad MOSDOp: {error}", connection.peer_addr());
                return connection.mark_down();
            }
        };
        if let Err(SendError::TooLarge(_)) =
            connection.reply(self.answer(connection, &request).encode())
        {
            let refusal = OsdOpReply::answering(&request, |_| Err(Errno::TOO_LARGE));
            connection.reply(refusal.encode()).unwrap_or_else(|_| connection.mark_down());
        }
    }
}
