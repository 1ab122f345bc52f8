//! `ms_memory_budget`: one bound on the memory that all of a process's peers make it hold.
//!
//! Back-pressure comes first, and keeps each use within its own [`Quota`]. But a reply cannot be
//! refused, and the quotas of several policies add up to more than the whole [`Budget`]. So if the
//! whole is exceeded, the links that hold the most are dropped.
//!
//! Each holder of memory has a [`Charge`] on the budget, which it keeps up to date. A message meets
//! these limits in turn:
//!
//! | Stage | Limit | Counted by | Released | At the limit |
//! | --- | --- | --- | --- | --- |
//! | Read, not dispatched | The policy's `recv` quota | `RecvCharge` | At dispatch | Reads pause. One connection at a time may finish its frame, with the [`OverQuotaPermit`]. |
//! | Held by the embedder | The policy's `Throttle`, which is apart from the budget | The message's `Permit` | When the message is dropped | `Admission` delays dispatch. |
//! | Queued by `reply` for a lossy peer | The policy's `replies` quota, and `ms_send_queue_bytes` | `QueueCharges` | When written | `Admission` delays dispatch. |
//! | Queued in any other way | Half of the budget, and `ms_send_queue_bytes` | `QueueCharges` | When written or, if lossless, acknowledged | `send` waits. For replies, dispatch pauses. |
//!
//! `StallCheck` drops a peer that makes no progress while others wait for its quota. `Backpressure`
//! tells the session of a pause, so that it does not time its peer out for that.

mod policy_limits;
mod quota;
mod total;

pub(super) use policy_limits::PolicyLimits;
pub(super) use quota::{OverQuotaPermit, Quota};
pub use total::BudgetView;
pub(super) use total::{Budget, BudgetUser, CHARGE_UNIT, Charge, STALLED};
