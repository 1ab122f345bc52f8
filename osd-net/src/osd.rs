//! Clients' requests: Ceph's `MOSDOp` and `MOSDOpReply`, and the rules for serving them.
//!
//! A client builds an [`OsdOp`], and decodes the [`OsdOpReply`]. An OSD serves each message from a
//! client in four steps:
//!
//! 1. [`decode_request`] reads the message.
//! 2. [`AccessControl::check_as_sole_member`] decides whether the request may be served.
//! 3. [`OsdOpReply::answering`] runs each [`Op`] against the OSD's store.
//! 4. [`send_reply`] queues the reply.

pub use crate::clients::{
    AccessControl, Admitted, Capabilities, Refusal, UnknownCapability, decode_request, send_reply,
};
pub use crate::messages::{Errno, Op, OsdOp, OsdOpReply, Stat};
