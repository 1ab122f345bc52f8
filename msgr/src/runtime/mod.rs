//! Runs the protocol on the `msgr-worker-N` threads. Each listener, accepted handshake and session
//! is one tokio task, and a session is on one worker at a time.
//!
//! | Files | Job |
//! | --- | --- |
//! | `thread`, `worker`, `workers`, `spin`, `spin_policy`, `batch` | The threads, and when they sleep and wake |
//! | `turn_queue`, `traffic_class` | The order in which connections get a worker, and a link |
//! | `listener`, `accept`, `connect` | New sockets, and the accepting side's handshake |
//! | `router`, `messenger_state` | Finds or starts the session for a peer or an accepted link |
//! | `task` | Runs one session: it moves bytes between the transport and the protocol |
//! | `mailbox`, `status` | What a connection's handles share with that task |
//! | `dispatch` | The task's calls to the embedder |
//! | `budget`, `queue_charges`, `handshake_slots` | The limits on what peers make us hold. `budget` has a table of them. |
//! | `log_limit` | Rate limits for log lines |
//! | `clock`, `watched` | The time, the seeds and the wake-ups that a simulation must be able to repeat |
//!
//! An accepted socket reaches its session in three steps:
//!
//! 1. The `listener` starts a task, in which `accept` runs the protocol's `ServerHandshake` until
//!    the peer has asked for a session.
//! 2. The request and its transport become a `PendingLink`, which belongs to no worker. The `router`
//!    starts a session for it, or posts it to the `mailbox` of the one that the peer has.
//! 3. The session's `task` attaches the transport to its own worker. If the session rejects the
//!    request, the link goes back to step 1.

mod accept;
pub mod batch;
mod budget;
pub mod clock;
mod connect;
mod dispatch;
mod handshake_slots;
mod listener;
mod log_limit;
mod mailbox;
mod messenger_state;
mod pending_link;
mod queue_charges;
mod router;
mod spin;
mod spin_policy;
mod status;
mod task;
pub mod thread;
mod traffic_class;
mod turn_queue;
mod watched;
mod worker;
mod workers;

pub use budget::BudgetView;
pub(crate) use dispatch::DispatchTarget;
pub use dispatch::current_arrival;
pub use listener::ListenPlan;
pub(crate) use listener::{listen, listen_with_cm};
pub use log_limit::LogLimit;
pub(crate) use mailbox::Mailbox;
pub(crate) use messenger_state::MessengerState;
pub(crate) use router::Router;
pub(crate) use status::Phase;
pub use traffic_class::{Bandwidth, TrafficClass};
pub use watched::Watched;
pub use worker::{Worker, WorkerView, spawn_local, with_local_tasks};
pub use workers::{OwnThread, Workers};
