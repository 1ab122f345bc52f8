//! Serves a client's request: checks its access, runs its operations on the store, and replies.

use osd_net::osd::{AccessControl, Errno, Op, OsdOp, OsdOpReply, decode_request, send_reply};
use osd_net::{Connection, Event, Handler, Inbox, Message, Received};

use super::store::{MAX_OBJECT_SIZE, Store};

pub(super) struct Service {
    pub(super) store: Store,
    pub(super) access: AccessControl,
}

impl Service {
    /// Serves everything that arrives in `inbox`, and blocks until the inbox is closed.
    pub(super) fn serve_inbox(&self, inbox: &Inbox) {
        while let Some(received) = inbox.blocking_recv() {
            match received {
                Received::Message(connection, message) => self.message(&connection, message),
                Received::Event(connection, event) => self.event(&connection, event),
                _ => {}
            }
        }
    }

    /// Runs a request, and sends its reply if it gets one.
    pub(super) fn serve(&self, connection: &Connection, request: &OsdOp) {
        if let Some(reply) = self.execute(connection, request) {
            send_reply(connection, request, reply);
        }
    }

    /// Runs a request, and returns its reply without sending it. In a cluster, a request for a PG
    /// that this OSD does not serve may get none.
    pub(super) fn execute(&self, connection: &Connection, request: &OsdOp) -> Option<OsdOpReply> {
        let admission = match self.access.check_as_sole_member(connection, request) {
            Ok(_) => Ok(()),
            Err(refusal) => Err(refusal.errno()?),
        };
        // One request can have thousands of reads, so their total output is limited too.
        let mut output_left = MAX_OBJECT_SIZE;
        Some(OsdOpReply::answering(request, |op| {
            admission?;
            let output = self.store.perform(request, op)?;
            output_left = output_left.checked_sub(output.len() as u64).ok_or(Errno::TOO_LARGE)?;
            Ok(output)
        }))
    }
}

impl Handler for Service {
    fn message(&self, connection: &Connection, message: Message) {
        if let Some(request) = decode_request(connection, message) {
            self.serve(connection, &request);
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.access.forget(connection);
        }
    }
}

/// Returns whether any of the request's operations may change the object.
pub(super) fn is_write(request: &OsdOp) -> bool {
    request.ops().iter().any(Op::is_write)
}
