//! Clients' requests: Ceph's `MOSDOp` and `MOSDOpReply`, and the rules for serving them.
//!
//! A client builds an [`OsdOp`], and decodes the [`OsdOpReply`]. An OSD serves it in three steps:
//!
//! 1. [`Requests`], the handler of its public messenger, gives its [`Service`] each [`Request`] that
//!    must run.
//! 2. [`OsdOpReply::performing`] runs each [`Operation`] against the store, and takes its [`Output`].
//! 3. [`Request::reply`] queues the reply.
//!
//! [`decode_request`], [`AccessControl`] and [`send_reply`] are some of those steps by themselves. They
//! do not make a request wait for its map, check its placement, or know one that is sent again.

pub use crate::clients::{
    AccessControl, Admitted, Capabilities, ClassMethod, Request, Requests, Service,
    UnknownCapability, decode_request, send_reply,
};
pub use crate::messages::{
    Backoff, BackoffAction, ChecksumKind, CloneInfo, Comparison, Errno, ObjectId, Op, Operation,
    OsdOp, OsdOpReply, Output, RequestId, SnapContext, Stat, Transaction, Truncation, Usage,
    WatchAction, WatchEvent, Watcher,
};
pub use crate::pgs::Support;
