//! Turns requests into calls on the store, and their results into replies.

use osd_net::osd::{Errno, OsdOp, OsdOpReply};
use osd_net::{Connection, Handler, Inbox, Message, Received, SendError};

use super::store::{LARGEST_OBJECT, Store};

pub struct Service {
    store: Store,
}

impl Service {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    pub fn serve_queue(&self, inbox: &Inbox) {
        while let Some(received) = inbox.blocking_recv() {
            if let Received::Message(connection, message) = received {
                self.message(&connection, message);
            }
        }
    }

    fn answer(&self, request: &OsdOp) -> OsdOpReply {
        let mut room = LARGEST_OBJECT;
        OsdOpReply::answering(request, |op| {
            let output = self.store.perform(request, op)?;
            room = room.checked_sub(output.len() as u64).ok_or(Errno::TOO_LARGE)?;
            Ok(output)
        })
    }
}

impl Handler for Service {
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
        if let Err(SendError::TooLarge(_)) = connection.reply(self.answer(&request).encode()) {
            let refusal = OsdOpReply::answering(&request, |_| Err(Errno::TOO_LARGE));
            connection.reply(refusal.encode()).unwrap_or_else(|_| connection.mark_down());
        }
    }
}
