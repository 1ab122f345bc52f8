//! The admin commands that an OSD adds to those of its process.

mod membership;
mod ops;
mod peers;
mod stock;

pub(super) use self::membership::register_membership_commands;
pub(super) use self::ops::register_op_commands;
pub(super) use self::peers::register_peer_commands;
pub(super) use self::stock::register_stock_commands;
