//! Gives the fuzz targets and the simulator access to private parsers and state machines.

use std::collections::BTreeSet;
use std::net::SocketAddr;

pub use crate::osd::heartbeat::{Action, FailureDetector, Interface, PingTransport};
use crate::process::config::Config;
use crate::rados::mon::MonMessage;
use crate::rados::{Command, EncodedOsdMaps, ExtensionMessage, OsdMap, OsdOp, OsdPing, PgId};
use crate::{Bytes, DecodeError, Message};

/// Decodes a message in every way that the monitor client and the heartbeat handler would.
pub fn decode_daemon_message(message: Message) {
    if let Ok(OsdPing::Ping(ping)) = OsdPing::decode(&message.front) {
        ping.encode_reply(0, 0);
    }
    let with_magic = [b"osd-net", &message.front[..]].concat();
    ExtensionMessage::decode(&message.clone().with_front(with_magic));
    let _ = (Command::decode(&message), EncodedOsdMaps::from_peer(&message));
    let _ = MonMessage::decode(message);
}

/// Advances a map by one epoch, and reads the result as a daemon would.
pub fn apply_incremental(mut map: OsdMap, bytes: &Bytes) -> Result<OsdMap, DecodeError> {
    let old = map.clone();
    map.apply_incremental(bytes)?;
    for pool in map.pools().iter().take(4) {
        let _ = (map.candidates(pool), map.places_like(&old, pool));
        let _ = map.pg_mapping(PgId::new(pool.id, pool.pg_num / 2));
    }
    let _ = (
        map.has_noup(0),
        map.after_boot_of(0),
        map.is_blocklisted(SocketAddr::from(([192, 0, 2, 1], 0)).into()),
    );
    Ok(map)
}

/// Parses a client's capabilities. If they are valid, returns whether they allow a `stat`.
pub fn capabilities_allow_stat(text: &str) -> Option<bool> {
    crate::osd::requests::capabilities_allow_stat(text)
}

/// Returns the code, the arguments and the input of each operation, as they travel.
pub fn encoded_operations(request: &OsdOp) -> Vec<(u16, [u8; 28], Vec<u8>)> {
    request.encoded_operations().collect()
}

/// Reads the keyring that a configuration names.
pub fn read_keyring(config: &Config) {
    let _ = config.auth();
}

/// Returns the OSDs that `whoami` sends heartbeats to, out of the sorted list `up`.
pub fn select_heartbeat_peers(up: &[u32], whoami: u32, count: usize) -> BTreeSet<u32> {
    crate::osd::peers::select_heartbeat_peers(up, whoami, count)
}

/// Builds a messenger that answers as the test kit's monitor does, for a map in which these OSDs are up.
#[cfg(feature = "testing")]
pub fn monitor_of(
    network: &crate::Network,
    osds: &[crate::EntityAddr],
) -> std::sync::Arc<dyn crate::Messenger> {
    crate::testing::monitor::with_osds(network, osds)
}
