//! Ways into private parsers and state machines, for the fuzz targets and the simulator.

use std::collections::BTreeSet;

use crate::heartbeat::ping::{self, Heard};
pub use crate::heartbeat::watch::{Action, Side, Via, Watch};
use crate::note::Note;
use crate::{Config, Message};

/// Reads a message as the monitor client and the heartbeat handler would.
pub fn daemon_message(message: Message) {
    if let Ok(Heard::Ping(ping)) = ping::read(&message.front) {
        ping.reply();
    }
    let _ = crate::cluster::OsdMap::decode(&message.front);
    Note::decode(&message.clone().with_front([b"osd-net", &message.front[..]].concat()));
    let _ = crate::cluster::messages::News::decode(message);
}

/// Reads the keyring that a configuration names.
pub fn keyring(config: &Config) {
    let _ = config.auth();
}

/// The OSDs that `us` sends heartbeats to.
pub fn neighbours(up: &[u32], us: u32, count: usize) -> BTreeSet<u32> {
    crate::peers::ring(up, us, count)
}
