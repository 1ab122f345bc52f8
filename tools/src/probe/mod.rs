//! What `bench-osd mesh`, `osd-netctl survey` and `osd-netctl watch` share.
//!
//! | Module | Job |
//! | --- | --- |
//! | `prober` | Times round trips on one connection. |
//! | `flows` | Opens many connections over one path, and counts the packets that each loses. |
//! | `speed` | Measures latency and throughput. |
//! | `figures`, `verdict` | Hold the outcome, and judge it. |

mod figures;
mod flows;
mod prober;
mod speed;
mod verdict;

pub(crate) use self::figures::{FlowReport, Latency, Loss, mib, quantile};
pub(crate) use self::flows::{Directions, FLOWS, Flows, LightLoad, Slots};
pub(crate) use self::prober::{Prober, Route};
pub(crate) use self::speed::{latency, throughput};
pub(crate) use self::verdict::{Fault, Verdict};
