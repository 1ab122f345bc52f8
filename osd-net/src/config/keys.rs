//! Keyring files, and the authentication that follows from them.

use std::path::Path;

use osd_net_msgr::auth::{Auth, AuthName, Credentials, Key, Keyring, Methods};

use super::{Config, ConfigError, file};
use crate::EntityAddr;

impl Config {
    /// Reads the keyring, if there is one.
    pub(crate) fn auth(&self) -> Result<Auth, ConfigError> {
        let options = &self.options;
        let is_client = options.name.to_string().starts_with("client.");
        let own_methods =
            if is_client { options.auth_client_required } else { options.auth_cluster_required };
        let accepted = |wanted: Methods| match options.keyring.is_empty() {
            true => Methods::NONE,
            false => Methods { cephx: wanted.cephx && !is_client, ..wanted },
        };
        let [cluster_methods, service_methods] =
            [options.auth_cluster_required, options.auth_service_required].map(accepted);
        let (dials, accepts) = (own_methods.cephx, cluster_methods.cephx || service_methods.cephx);
        let credentials = match options
            .keyring
            .iter()
            .find(|path| Path::new(path).exists())
            .or(options.keyring.first())
        {
            Some(path) if dials || accepts => {
                let lacks = || {
                    ConfigError(format!(
                        "{path} has no key for {}: check --name and --keyring",
                        options.name
                    ))
                };
                Some(
                    Credentials::new(options.name.clone(), read_keyring(Path::new(path))?)
                        .ok_or_else(lacks)?,
                )
            }
            _ => None,
        };
        Ok(Auth {
            dial_with: credentials.clone().filter(|_| dials),
            accept_with: credentials.filter(|_| accepts),
            cluster_methods,
            service_methods,
            monitor_modes: options.ms_mon_client_mode.clone(),
            cluster_modes: options.ms_cluster_mode.clone(),
            client_modes: options.ms_client_mode.clone(),
            service_modes: options.ms_service_mode.clone(),
        })
    }

    /// Without keys a daemon serves only loopback, unless it is told otherwise.
    pub(crate) fn check_exposure(&self, addr: EntityAddr) -> Result<(), ConfigError> {
        let is_meant = !self.options.keyring.is_empty() || self.options.auth_service_required.none;
        if is_meant || addr.socket().ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(ConfigError(format!(
            "anyone who reaches {addr} could read and write without a key: pass --keyring, or if \
             that is intended, --auth-service-required none"
        )))
    }
}

/// An error never quotes a value, which may be a key.
fn read_keyring(path: &Path) -> Result<Keyring, ConfigError> {
    let mut keyring = Keyring::default();
    for entry in file::read(path)? {
        // Such as `[auth.]`: no entity of ours, nor one that dials us.
        let Ok(name) = entry.section.parse::<AuthName>() else { continue };
        if entry.name == "key" {
            let key = Key::from_base64(&entry.value);
            keyring.set_key(
                &name,
                key.map_err(|error| {
                    file::error_at(
                        path,
                        entry.line,
                        &format!("the key of {name} cannot be read: {error}"),
                    )
                })?,
            );
        } else if let Some(service) = entry.name.strip_prefix("caps_") {
            keyring.set_caps(&name, service, &entry.value);
        }
    }
    Ok(keyring)
}
