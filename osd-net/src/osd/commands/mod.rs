//! The admin commands that an OSD adds to those of its process.

mod membership;
mod peers;

pub(super) use self::membership::register_membership_commands;
pub(super) use self::peers::register_peer_commands;
