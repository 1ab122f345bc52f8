//! Ways into private parsers, for the fuzz targets.

use crate::{Config, Message};

/// Reads a message as the monitor client and the heartbeat handler would.
pub fn daemon_message(message: Message) {
    let _ = crate::osd::ping::answer(&message);
    let _ = crate::cluster::messages::News::decode(message);
}

/// Reads the keyring that a configuration names.
pub fn keyring(config: &Config) {
    let _ = config.auth();
}
