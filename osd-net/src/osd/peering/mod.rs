//! What an embedder that peers is told about its PGs, and the messages that it exchanges about them.
//!
//! | Module | Job |
//! | --- | --- |
//! | `event` | Is what the embedder hears. |
//! | `intervals` | Finds what each epoch does to the PGs. |
//! | `gate` | Gives the embedder those events and the messages in one order. |
//! | `send` | Sends a message to another OSD. |

mod event;
mod gate;
mod intervals;
mod send;

pub use self::event::PgEvent;
pub(super) use self::gate::{PgEventCallback, PgGate};
pub(super) use self::intervals::Intervals;
pub use self::send::NotSent;
