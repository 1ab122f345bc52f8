//! The embedder's side of the module: the [`Messenger`] trait and its stacks, the [`Connection`]
//! handle, and the two ways to receive, [`Handler`] and [`Inbox`].

mod buffer;
mod connection;
mod handler;
mod inbox;
mod inspection;
mod stack;
mod traits;

pub use buffer::Buffer;
pub use connection::Connection;
pub use handler::Handler;
pub use inbox::{Inbox, Received};
pub use inspection::{
    Inspection, fallback_fault, held_message, link_secret, queue_status, socket_addrs, tcp_info,
};
pub use stack::{MessengerConfig, PosixStack, Stack};
pub use traits::Messenger;
