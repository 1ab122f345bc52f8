//! The messenger behind `osd-net`: Ceph's msgr2 protocol, the worker threads and the TCP stack.
//!
//! Embed `osd-net`, which re-exports the stable part of this crate. The rest serves its sibling
//! crates, and may change in any release.
//!
//! Each layer uses only those above it, and a test checks that:
//!
//! | Layer | Holds |
//! | --- | --- |
//! | [`perf`] | Each thread's counters, and its current state |
//! | `types` | Addresses, names, messages, payloads, policies and errors |
//! | [`wire`] | Ceph's encodings, and msgr2's frames |
//! | [`auth`] | cephx |
//! | [`proto`] | The protocol's state machines, with no tokio, socket, clock or lock |
//! | [`fairness`] | The state machines that share memory, time and bandwidth among connections |
//! | [`transport`] | The trait for a byte stream, and TCP |
//! | [`runtime`] | The workers, the task that runs each session, and the limits on memory |
//! | [`messenger`] | The embedder's side: [`Messenger`], [`Connection`], [`Handler`] and [`Inbox`] |

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "only the cores are pure")]

pub mod auth;
#[cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]
pub mod fairness;
pub mod messenger;
pub mod perf;
#[cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]
pub mod proto;
pub mod runtime;
pub mod transport;
mod types;
pub mod wire;

pub use messenger::{Buffer, Connection, Handler, Inbox, Messenger, PosixStack, Received};
pub use perf::Counter;
pub use runtime::{
    Bandwidth, LogLimit, TrafficClass, Watched, Worker, Workers, clock, spawn_local, thread,
};
pub use types::{
    AddrParseError, Arrival, EntityAddr, EntityName, EntityType, Error, Event, Hold, Locator,
    Message, Mode, Payload, Permit, Placement, Policies, Policy, PooledBuffer, Priority, RdmaFault,
    RdmaFaultKind, Receipt, ReceiptHolder, SendError, Transport,
};
