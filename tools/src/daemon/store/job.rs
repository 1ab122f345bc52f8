//! [`Job`]: a request for the store, from a client or from another daemon.

use osd_net::Connection;
use osd_net::osd::{OsdOp, OsdOpReply, Request};

/// Says what the store must run, and what becomes of the reply.
pub(in crate::daemon) trait Job: Send + Sync + 'static {
    fn op(&self) -> &OsdOp;

    /// Returns the connection that has brought the job. The job runs on its worker.
    fn connection(&self) -> &Connection;

    /// Returns the client's request. The copy of a write that another standalone daemon has admitted has none.
    fn request(&self) -> Option<&Request>;

    /// Takes the reply. The object's next job waits until this returns.
    fn finish(self, reply: OsdOpReply);
}

impl Job for Request {
    fn op(&self) -> &OsdOp {
        self.op()
    }

    fn connection(&self) -> &Connection {
        self.connection()
    }

    fn request(&self) -> Option<&Request> {
        Some(self)
    }

    fn finish(self, reply: OsdOpReply) {
        self.reply(reply);
    }
}
