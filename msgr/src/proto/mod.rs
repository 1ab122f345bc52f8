//! The whole of msgr2 as state machines. They take bytes, events and the time, and give bytes and
//! actions. They use no tokio, socket, clock or lock, so the simulator runs the code that ships.
//!
//! Two words are used throughout:
//! - A *link* is one byte stream, which begins as a TCP connection. [`Link`] holds its framing.
//! - A *session* is the exchange of messages with one peer. A lossless [`Session`] goes on over one
//!   link after another. The embedder's handle to it is called a connection, as in Ceph.
//!
//! | File | Job |
//! | --- | --- |
//! | `handshake`, `auth_exchange` | Banner, `HELLO`, authentication and compression, on either side |
//! | `server_handshake` | An accepted link, until its peer has named a session |
//! | `msgr1_handshake` | The same for a client that speaks msgr1 |
//! | `registry` | Finds the session that an accepted link is for |
//! | `session` | A session's states, reconnects, connection races and resets |
//! | `ready` | The state `READY`: messages, acks, keepalives and their deadlines |
//! | `out_queue`, `in_queue` | Sequence numbers and replay, and the wait for the throttle |
//! | `link` | One byte stream: its frame reader and writer, and what its handshake has settled |
//! | `action` | What a session asks of its caller |
//! | `local_entity`, `settings`, `backoff` | Our own name and address, the options, and the delay before a reconnect |
//! | `upgrade` | The upgrade of a link to RDMA, and the fallback to TCP |
//!
//! Only cephx reaches further, through [`auth`](crate::auth): it draws nonces from the system, and
//! checks tickets against the wall clock.

mod action;
mod auth_exchange;
mod backoff;
mod handshake;
mod in_queue;
mod link;
mod local_entity;
mod msgr1_handshake;
mod out_queue;
mod ready;
mod registry;
mod server_handshake;
mod session;
mod settings;
mod upgrade;

pub use action::{Action, UpgradeAction, UpgradeOutcome};
pub(crate) use handshake::HANDSHAKE_TIMEOUT;
pub use link::{Link, Side, SocketAddrs};
pub use local_entity::{FEATURES, LocalEntity, SERVER_QUINCY, SERVER_SQUID, SERVER_TENTACLE};
pub use out_queue::{QueueLimit, QueueStatus, QueuedBytes};
pub(crate) use ready::{Backpressure, MIN_PROGRESS, RecvUsage};
pub use registry::{PeerKey, Registry, Route, SessionId};
pub use server_handshake::{AcceptedLink, ServerHandshake};
pub use session::{LinkDecision, PeerInfo, Session, WantedLink};
pub use settings::{PacketMarks, Settings};
