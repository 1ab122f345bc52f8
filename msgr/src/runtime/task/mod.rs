//! The task that runs one session. Its unit of work is a *turn*: reads of up to about 256 KiB and one
//! write of the link, and all that the [`Session`](crate::proto::Session) does between them.
//!
//! | File | Job |
//! | --- | --- |
//! | `session_task` | The loop of turns, and the order of the steps in one |
//! | `link_io` | Opens and drops the link's transport, and moves its bytes |
//! | `reporter` | Keeps the connection's status, the counters and the log |
//! | `admission` | Decides when the next message may be dispatched |
//! | `arrivals` | Times each message until it is dispatched |
//! | `recv_room` | Decides when the rest of a frame may be read |
//! | `peer_check`, `tcp_check` | Periodic checks for a peer that has stopped or gone, and for a stuck or lossy socket |
//! | `spare_memory` | Frees what a burst has left |
//! | `socket_share` | Bounds the kernel's buffers |
//! | `pacing` | Limits the socket's rate while a crowd overflows its link |
//! | `seat` | Measures the session's load, and finds it a better worker |
//! | `span` | The connection's `tracing` span |

mod admission;
mod arrivals;
mod link_io;
mod pacing;
mod peer_check;
mod recv_room;
mod reporter;
mod seat;
mod session_task;
mod socket_share;
mod span;
mod spare_memory;
mod tcp_check;

pub(super) use session_task::{Origin, SessionTask};
