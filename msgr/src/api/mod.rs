//! The types that an embedder meets.

mod addr;
mod buffer;
mod connection;
mod counters;
mod entity;
mod error;
mod handler;
mod inbox;
mod log_limit;
mod message;
mod messenger;
mod payload;
mod policy;

pub use addr::{AddrParseError, EntityAddr};
pub use buffer::Buffer;
pub use connection::{Connection, Mode, Transport};
pub use counters::Counter;
pub(crate) use counters::Counters;
pub use entity::{EntityName, EntityType};
pub use error::{Error, SendError};
pub use handler::{Event, Handler};
pub use inbox::{Inbox, Received};
pub use log_limit::LogLimit;
pub use message::{Message, Priority};
pub use messenger::Messenger;
pub(crate) use messenger::Sealed;
pub use payload::Payload;
pub use policy::{Policies, Policy};
