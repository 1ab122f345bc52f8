//! Turns requests into calls on the store, and their results into replies.

use osd_net::osd::{Errno, OsdOp, OsdOpReply};
use osd_net::{Connection, Event, Handler, Inbox, LogLimit, Message, Received, SendError};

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

    pub fn answer(&self, connection: &Connection, request: &OsdOp) -> OsdOpReply {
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
        if let Some(request) = read_request(connection, message) {
            respond(connection, &request, self.answer(connection, &request));
        }
    }
}

pub fn read_request(connection: &Connection, message: Message) -> Option<OsdOp> {
    if message.kind != OsdOp::KIND {
        static LIMIT: LogLimit = LogLimit::new();
        if let Some(left_out) = LIMIT.admit() {
            let (peer, kind) = (connection.peer_addr(), message.kind);
            tracing::debug!("{peer}: ignoring a message of type {kind}{left_out}");
        }
        return None;
    }
    // There is no request to answer, and silence would leave the client waiting.
    let drop_peer = |error: &_| {
        static LIMIT: LogLimit = LogLimit::new();
        if let Some(left_out) = LIMIT.admit() {
            tracing::warn!(
                "{}: dropped for a bad MOSDOp: {error}{left_out}",
                connection.peer_addr()
            );
        }
        connection.mark_down();
    };
    OsdOp::decode(message).inspect_err(drop_peer).ok()
}

pub fn respond(connection: &Connection, request: &OsdOp, reply: OsdOpReply) {
    if let Err(SendError::TooLarge(_)) = connection.reply(reply.encode()) {
        let refusal = OsdOpReply::answering(request, |_| Err(Errno::TOO_LARGE));
        connection.reply(refusal.encode()).unwrap_or_else(|_| connection.mark_down());
    }
}
