//! `ms_memory_budget`: one bound on the memory that all of a process's peers make it hold.
//!
//! Back-pressure comes first, and keeps each use within its own [`Quota`]. But a reply cannot be
//! refused, and the quotas of several policies add up to more than the whole [`Budget`]. So if the
//! whole is exceeded, the links that hold the most are dropped.
//!
//! Each holder of memory has a [`Charge`], which it keeps up to date.

mod policy_limits;
mod quota;
mod total;

pub(super) use policy_limits::PolicyLimits;
pub(super) use quota::{OverQuotaPermit, Quota};
pub use total::BudgetView;
pub(super) use total::{Budget, BudgetUser, CHARGE_UNIT, Charge, STALLED};
