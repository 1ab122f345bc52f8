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
//! | `connections`, `tcp_info` | Answer `messenger dump`. |
//! | `threads` | Answers `dump_threads`. |
//! | `peers` | Registers and answers the commands about an OSD's peers. |
//! | `membership` | Does the same for its place in a cluster. |
//! | `tell` | Takes commands from `ceph tell`. |

mod builtin;
mod commands;
mod connections;
mod listener;
mod membership;
mod peers;
mod rdma;
mod socket;
pub(crate) mod tcp_info;
mod tell;
mod threads;

pub use self::commands::Arguments;
pub(crate) use self::membership::register_membership_commands;
pub(crate) use self::peers::register_peer_commands;
pub use self::socket::AdminSocket;
pub(crate) use self::tell::TellResponder;
