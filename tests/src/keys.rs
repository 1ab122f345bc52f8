//! cephx keys and keyrings for tests that need no cluster. The keys protect nothing.

use std::io::Write;
use std::sync::Arc;

use osd_net::{EntityName, Mode};
use osd_net_msgr::auth::{AuthConfig, AuthMethods, Credentials, Key, Keyring};
use tempfile::NamedTempFile;

pub const AES_KEY: &str = "AQAAAAAAAAAAABAAAQEBAQEBAQEBAQEBAQEBAQ==";
pub const OTHER_KEY: &str = "AQAAAAAAAAAAABAAAgICAgICAgICAgICAgICAg==";
pub const AES256K_KEY: &str = "AgAAAAAAAAAAACAAAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwM=";

/// Writes a keyring file. Each entry is an entity's name, its key and its OSD capabilities.
pub fn keyring(entries: &[[&str; 3]]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    for [name, key, caps] in entries {
        writeln!(file, "[{name}]\n\tkey = {key}\n\tcaps osd = \"{caps}\"").unwrap();
    }
    file
}

/// Returns the credentials of `name`, from a keyring in which OSDs and clients 0 to 15 all have
/// `key`.
pub fn credentials(name: &str, key: &str) -> Arc<Credentials> {
    let mut keyring = Keyring::default();
    for known in (0..16).flat_map(|id| [format!("osd.{id}"), format!("client.{id}")]) {
        keyring.set_key(&known.parse().unwrap(), Key::from_base64(key).unwrap());
    }
    Credentials::new(name.parse().unwrap(), keyring).unwrap()
}

/// Returns the settings of an entity that requires cephx, and allows only secure mode.
pub fn secure(name: EntityName) -> AuthConfig {
    let credentials = Some(credentials(&name.to_string(), AES256K_KEY));
    let only = || vec![Mode::Secure];
    AuthConfig {
        connect_with: credentials.clone(),
        accept_with: credentials,
        cluster_methods: AuthMethods::CEPHX,
        service_methods: AuthMethods::CEPHX,
        monitor_modes: only(),
        cluster_modes: only(),
        client_modes: only(),
        service_modes: only(),
    }
}
