//! The protocol as state machines. Bytes and the time go in; bytes and actions come out.
//!
//! A *link* is one byte stream. A [`Session`] is the exchange of messages with one peer, over
//! one link after another. A link that a peer dialled is an [`Incoming`] until it has said which
//! session it is for.

mod authentication;
mod backoff;
mod contest;
mod dial;
mod gate;
mod greeting;
mod incoming;
mod ledger;
mod link;
mod local;
mod memory;
mod session;
mod settings;
mod traffic;

pub use crate::throttle::Permit;
pub use contest::Verdict;
pub(crate) use incoming::HANDSHAKE_TIMEOUT;
pub use incoming::{Applicant, Incoming};
pub use ledger::{Account, Progress};
pub use link::{Ends, Link};
pub use local::{FEATURES, Local};
pub use memory::{Intake, Pressure};
pub use session::{Action, Need, Peer, Session};
pub use settings::Settings;
