//! The admin socket, which `ceph --admin-daemon` and `osd-netctl` send commands to.
//!
//! Commands run on the socket's own thread and never wait for a worker, so they still answer when
//! a worker is stuck.
//!
//! | Module | Job |
//! | --- | --- |
//! | `socket` | Runs the thread, and speaks the protocol. |
//! | `listener` | Makes and removes the socket's file. |
//! | `commands` | Holds the table of commands, and matches a request to one. |
//! | `builtin` | Registers the commands that every socket has. |
//! | `config` | Shows and changes options. |
//! | `connections` | Answers `messenger dump`. |
//! | `threads` | Answers `dump_threads`. |
//! | `tell` | Runs the commands that come from `ceph tell`. |

mod builtin;
mod commands;
mod config;
mod connections;
mod listener;
mod rdma;
mod socket;
mod tell;
mod threads;

pub use self::commands::Arguments;
pub(crate) use self::commands::{MAX_REQUEST_BYTES, no_effect};
pub use self::socket::AdminSocket;
pub(crate) use self::tell::TellQueue;
