//! The state machine of a session. Its states have the names of Ceph's `ProtocolV2`, and
//! docs/architecture.md draws them.
//!
//! ```text
//! STANDBY -> START_CONNECT -> the handshake -> SESSION_CONNECTING or SESSION_RECONNECTING -> READY
//! ```
//! An accepted link takes a session from any of these states straight to `READY`. A fault takes a
//! lossless session back to `STANDBY`, and a lossy one to `CLOSED`.
//!
//! | File | Job |
//! | --- | --- |
//! | `state` | The fields, and the changes of state that the other files share |
//! | `connect` | The connecting side's request for a session, and its answers |
//! | `accept` | The accepting side's decision: replace the link, win a race, or reset |
//! | `drive` | The calls that run a session, and its timers |
//! | `memory` | The calls that keep a session within the memory budget |

mod accept;
mod connect;
mod drive;
mod memory;
mod state;

pub use accept::LinkDecision;
pub use drive::WantedLink;
pub use state::{PeerInfo, Session};
