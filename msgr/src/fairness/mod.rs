//! Decides how connections share memory, a worker's time and a link. Like [`proto`](crate::proto), these
//! are state machines that take events and the time, so the simulator runs the code that ships.
//!
//! | File | Decides |
//! | --- | --- |
//! | `pool` | Which connection gets memory next |
//! | `pace`, `trial` | Which connections may use the part of a pool that slow ones cannot take |
//! | `stall` | Whether a silent peer has stopped, or is only behind a full link |
//! | `crowd` | How fast each socket may send, when hundreds overflow one link |
//! | `flow` | When a session leaves a flow that keeps losing packets |
//! | `turns` | Which connection a worker serves next |
//! | `balance` | Which worker a connection runs on |
//! | `shaper` | When a class of traffic may go on |

pub mod balance;
mod crowd;
mod flow;
mod pace;
mod pool;
mod shaper;
mod stall;
mod trial;
mod turns;

pub use crowd::{Candidate, Crowd, Sent};
pub use flow::{FlowCounts, FlowWatch};
pub use pool::{Holding, Pool, Progress};
pub(crate) use shaper::{Class, Shaper};
pub use stall::{CHECK_INTERVAL, Congestion, Observation, StallWatch};
pub use turns::{SMALL_TIME, TimeUsed, Turn, Turns};
