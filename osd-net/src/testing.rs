//! Gives the fuzz targets and the simulator access to private parsers and state machines.

use std::collections::BTreeSet;

use crate::config::Config;
pub use crate::heartbeat::{Action, FailureDetector, Interface, PingTransport};
use crate::messages::mon::MonMessage;
use crate::messages::{Command, ExtensionMessage, OsdMap, OsdPing, PeeringMessage, PgId};
use crate::{Bytes, DecodeError, Message};

/// Decodes a message in every way that the monitor client and the heartbeat handler would.
pub fn decode_daemon_message(message: Message) {
    if let Ok(OsdPing::Ping(ping)) = OsdPing::decode(&message.front) {
        ping.encode_reply(0);
    }
    if let Ok(mut map) = OsdMap::decode(&message.front) {
        let _ = map.pg_mapping(PgId::new(map.pools().first().map_or(0, |pool| pool.id), 0));
        let _ = map.apply_incremental(&message.data.clone().into_bytes());
    }
    let with_magic = [b"osd-net", &message.front[..]].concat();
    ExtensionMessage::decode(&message.clone().with_front(with_magic));
    let _ = (Command::decode(&message), PeeringMessage::decode(&message));
    let _ = MonMessage::decode(message);
}

/// Decodes a file from `ceph osd getmap` or `osdmaptool`.
pub fn decode_osd_map(bytes: &Bytes) -> Result<OsdMap, DecodeError> {
    OsdMap::decode(bytes)
}

/// Reads the keyring that a configuration names.
pub fn read_keyring(config: &Config) {
    let _ = config.auth();
}

/// Returns the OSDs that `whoami` sends heartbeats to, out of the sorted list `up`.
pub fn select_heartbeat_peers(up: &[u32], whoami: u32, count: usize) -> BTreeSet<u32> {
    crate::peers::select_heartbeat_peers(up, whoami, count)
}
