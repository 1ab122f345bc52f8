//! The threads, keys and counters that a process shares, and the builder of its messengers.

mod builder;
mod context;
mod process;
mod registry;

pub use self::builder::MessengerBuilder;
pub use self::context::Network;
pub(crate) use self::context::TaskGuard;
pub use self::process::{before_fork, spawn_thread};
pub(crate) use self::registry::MessengerRegistry;
