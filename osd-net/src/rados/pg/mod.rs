//! The messages about placement groups, and what they carry.
//!
//! | Module | Job |
//! | --- | --- |
//! | `messages`, `message_parts`, `framing` | Declare every message. |
//! | `routing`, `replies` | Say when one is stale, and how it is answered. |
//! | `ids`, `state`, `stat`, `info`, `log`, `missing`, `past_intervals`, `object`, `push`, `scrub` | Declare what they carry. |
//! | `transaction`, `transaction_codec` | Hold a replicated write. |
//! | `interval`, `merge_log`, `meta` | Keep the books that all OSDs must agree on. |

mod framing;
mod ids;
mod info;
mod interval;
mod log;
mod merge_log;
mod message_parts;
mod messages;
mod meta;
mod missing;
mod object;
mod past_intervals;
mod push;
mod replies;
mod routing;
mod scrub;
mod stat;
mod state;
mod transaction;
mod transaction_codec;

pub use self::framing::ErasureCoded;
pub use self::ids::*;
pub use self::info::*;
pub use self::interval::Interval;
pub(crate) use self::interval::Restarts;
pub use self::log::*;
pub use self::message_parts::*;
pub use self::messages::*;
pub use self::meta::*;
pub use self::missing::*;
pub use self::object::*;
pub use self::past_intervals::*;
pub use self::push::*;
pub use self::replies::*;
pub use self::scrub::*;
pub use self::stat::*;
pub use self::state::*;
pub use self::transaction::*;
pub(crate) use self::transaction_codec::locate_write;
pub use super::interval_set::IntervalSet;
