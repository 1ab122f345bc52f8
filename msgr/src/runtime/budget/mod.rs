//! `ms_memory_budget`: one bound on the memory that all of a process's peers make it hold.
//!
//! The budget is divided into parts that add up to the whole. Each [`SharedPool`] runs a
//! [`Pool`](crate::fairness::Pool), which decides who gets its memory, and each connection has a [`Claim`] on
//! three of them. A message meets these limits in turn:
//!
//! | Stage | Limit | Taken by | Given back | At the limit |
//! | --- | --- | --- | --- | --- |
//! | Being read | The pool for frames | `RecvRoom` | At dispatch | Reads pause. |
//! | Held by the embedder | The policy's throttle, which is a pool apart from the budget | `Admission` | When its `Permit` is dropped | Dispatch pauses. |
//! | Its reply to a lossy client | The pool for replies | `Admission` | When the reply is written | Dispatch pauses. |
//! | Queued in any other way | The [`Tally`] of the queues | `QueueCharges` | When written or, if lossless, acknowledged | `send` waits. For replies, dispatch pauses. |
//!
//! `PeerCheck` drops a peer that has stopped while others wait for its memory.

mod claim;
mod parts;
mod policy_limits;
mod tally;

pub(super) use claim::{ALLOWANCE, Claim, SharedPool};
pub use parts::BudgetView;
pub(super) use parts::{Budget, STALLED, over_limit};
pub(super) use policy_limits::{Claims, PolicyLimits};
pub(super) use tally::{Charge, Tally};
