//! What `bench-osd mesh` and `osd-netctl survey` share: a [`Prober`] that times round trips on one
//! connection, the figures that come of that, and the [`Verdict`] on a path.

mod figures;
mod prober;
mod verdict;

pub(crate) use self::figures::{Latency, Loss, quantile};
pub(crate) use self::prober::Prober;
pub(crate) use self::verdict::{Fault, Verdict};
