//! The RDMA stack behind `osd-net`.
//!
//! Embed `osd-net`, which builds this stack when `ms_type` is `async+rdma`. This crate serves its
//! sibling crates and may change in any release.
//!
//! Three of the messenger's terms appear throughout. A *session* is the msgr2 state that two peers
//! share, and one task on a *worker* thread runs it. A *link* is one TCP socket of that session,
//! together with its queue pair (QP) if it has one. A lossless session outlives its links.
//!
//! # Layers
//!
//! Each layer uses only those listed before it. Only the first two contain `unsafe` code.
//!
//! | Layer | Holds |
//! | --- | --- |
//! | [`memory`] | The memory regions (MRs) that a device registers, and the pools of buffers in them |
//! | [`verbs`] | Traits over libibverbs, and QP, CQ and SRQ types that own their posted buffers |
//! | `device` | The choice of port and GID, and one open device with each worker's queues and pools |
//! | `transport` | The three protocols: `rc` (ours), `ceph_compat` and `ud` (heartbeats) |
//! | `dispatcher` | The [`Dispatcher`]: the device registry, the pollers and the set-up thread |
//! | `stack` | [`RdmaStack`], and the traits through which the messenger calls this crate |
//!
//! # Where to start reading
//!
//! | To follow | Read the module docs of |
//! | --- | --- |
//! | A queue pair, from `ibv_create_qp` to `ibv_destroy_qp` | `transport` |
//! | A SEND, and the RDMA READ of a large payload | `transport::rc` |
//! | The credits that keep the SRQ from running empty | `transport::rc::credits` |
//! | A pool that runs short, and grows | `device::pinning` |
//! | A completion, from the CQ to its connection's task | `device::polling` |

mod device;
mod dispatcher;
#[allow(unsafe_code, reason = "a device reads and writes this memory")]
pub mod memory;
mod stack;
mod transport;
#[allow(unsafe_code, reason = "it calls libibverbs")]
pub mod verbs;

pub use device::{AMPLE_MEMORY, DeviceStatus, PortGid, Settings, Stat};
pub use dispatcher::Dispatcher;
pub use stack::RdmaStack;
pub use transport::ceph_compat::CmMeta;
pub use transport::rc::MAX_RAILS;
