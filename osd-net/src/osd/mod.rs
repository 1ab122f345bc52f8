//! An OSD's side of its clients' requests: Ceph's `MOSDOp` and `MOSDOpReply`, and the rules for them.
//!
//! A request is served in three steps:
//!
//! 1. [`Requests`] applies the rules, and gives a [`Service`] each [`Request`] that must run.
//! 2. [`OsdOpReply::performing`] runs each [`Operation`] against the store, and takes its [`Output`].
//! 3. [`Request::reply`] sends the reply.
//!
//! A [`Client`](crate::client::Client) sends an [`OsdOp`], and gets the [`OsdOpReply`].

// These are the parts of one OSD. Each uses only those above it.

mod health;

mod refusal;

mod ops;

pub(crate) mod pgs;

mod store;

pub(crate) mod heartbeat;

pub(crate) mod peers;

pub(crate) mod questions;

pub(crate) mod handle;

pub(crate) mod requests;

pub(crate) mod peering;

mod epochs;

mod membership;

mod commands;

mod dispatch;

mod listening;

pub(crate) mod network;

pub(crate) mod builder;

pub use self::pgs::Support;
pub use self::requests::{ClassMethod, Request, Requests, Service};
pub use crate::rados::{
    Backoff, BackoffAction, ChecksumKind, CloneInfo, Comparison, Errno, ListedObject, Listing,
    ObjectId, Operation, OsdOp, OsdOpReply, Output, RequestId, SnapContext, Stat, TraceContext,
    Truncation, Usage, WatchAction, WatchEvent, Watcher,
};
