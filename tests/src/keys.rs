//! Keys for tests that need no cluster. They protect nothing.

use std::io::Write;
use std::sync::Arc;

use osd_net::Mode;
use osd_net_msgr::auth::{Auth, Credentials, Key, Keyring};
use tempfile::NamedTempFile;

pub const AES_KEY: &str = "AQAAAAAAAAAAABAAAQEBAQEBAQEBAQEBAQEBAQ==";
pub const OTHER_KEY: &str = "AQAAAAAAAAAAABAAAgICAgICAgICAgICAgICAg==";
pub const AES256K_KEY: &str = "AgAAAAAAAAAAACAAAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwM=";

/// Each entry is a name, a key and its capabilities with OSDs.
pub fn keyring(entries: &[[&str; 3]]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    for [name, key, caps] in entries {
        writeln!(file, "[{name}]\n\tkey = {key}\n\tcaps osd = \"{caps}\"").unwrap();
    }
    file
}

/// Those of `osd.0`, with a keyring that has only it.
pub fn credentials(key: &str) -> Arc<Credentials> {
    let (name, mut keyring) = ("osd.0".parse().unwrap(), Keyring::default());
    keyring.set_key(&name, Key::from_base64(key).unwrap());
    Credentials::new(name, keyring).unwrap()
}

/// Secure mode and nothing else, with one key for all.
pub fn secure() -> Auth {
    let (credentials, only) = (Some(credentials(AES256K_KEY)), || vec![Mode::Secure]);
    Auth {
        dial_with: credentials.clone(),
        accept_with: credentials,
        accepts_none: false,
        monitor_modes: only(),
        cluster_modes: only(),
        client_modes: only(),
        service_modes: only(),
    }
}
