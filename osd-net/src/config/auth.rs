//! Reads keyring files, and derives the authentication settings from the `auth_*` options.

use std::path::Path;
use std::sync::Arc;

use osd_net_msgr::auth::{AuthConfig, AuthMethods, AuthName, Credentials, Key, Keyring};

use super::configuration::Config;
use super::error::ConfigError;
use super::file;
use crate::EntityAddr;

impl Config {
    /// Works out how this process authenticates, and reads the keyring if cephx needs it.
    /// Without a keyring, the only method is "none".
    pub(crate) fn auth(&self) -> Result<AuthConfig, ConfigError> {
        self.auth_with(None)
    }

    /// Does the same, but does not read the keyring again if there are credentials already.
    pub(crate) fn auth_with(
        &self,
        existing: Option<Arc<Credentials>>,
    ) -> Result<AuthConfig, ConfigError> {
        let options = &self.options;
        let is_client = options.name.to_string().starts_with("client.");
        let own_methods =
            if is_client { options.auth_client_required } else { options.auth_cluster_required };
        let connects_with_cephx = own_methods.cephx;
        // A client reads its keyring only to connect with it, so only then can it verify a ticket.
        let can_verify = connects_with_cephx || !is_client;
        let accepted = |required: AuthMethods| match options.keyring.is_empty() {
            true => AuthMethods::NONE,
            false => AuthMethods { cephx: required.cephx && can_verify, ..required },
        };
        let cluster_methods = accepted(options.auth_cluster_required);
        let service_methods = accepted(options.auth_service_required);
        let accepts_cephx = cluster_methods.cephx || service_methods.cephx;
        let credentials = match existing {
            None if connects_with_cephx || accepts_cephx => self.read_credentials()?,
            existing => existing,
        };
        Ok(AuthConfig {
            connect_with: credentials.clone().filter(|_| connects_with_cephx),
            accept_with: credentials.filter(|_| accepts_cephx),
            cluster_methods,
            service_methods,
            monitor_modes: options.ms_mon_client_mode.clone(),
            cluster_modes: options.ms_cluster_mode.clone(),
            client_modes: options.ms_client_mode.clone(),
            service_modes: options.ms_service_mode.clone(),
        })
    }

    /// Reads the first keyring file that exists. If none does, the error names the first one.
    fn read_credentials(&self) -> Result<Option<Arc<Credentials>>, ConfigError> {
        let (name, paths) = (&self.options.name, &self.options.keyring);
        let existing = paths.iter().find(|path| Path::new(path).exists());
        let Some(path) = existing.or(paths.first()) else { return Ok(None) };
        let credentials = Credentials::new(name.clone(), read_keyring(Path::new(path))?);
        credentials.map(Some).ok_or_else(|| {
            ConfigError(format!(
                "{path} has no key for {name}: check --name, and --keyring or CEPH_KEYRING"
            ))
        })
    }

    /// Checks that a program may listen on `addr`. An [`OsdNetwork`](crate::OsdNetwork) does so
    /// itself, but [`Messenger::bind`](crate::Messenger::bind) does not.
    ///
    /// # Errors
    /// Fails for an address other than loopback, unless there is a keyring or
    /// `auth_service_required` allows "none".
    pub fn check_exposure(&self, addr: EntityAddr) -> Result<(), ConfigError> {
        let may_be_exposed =
            !self.options.keyring.is_empty() || self.options.auth_service_required.none;
        if may_be_exposed || addr.socket().ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(ConfigError(format!(
            "anyone who reaches {addr} would be served without a key: pass --keyring, or if \
             that is intended, --auth-service-required none"
        )))
    }
}

/// Reads the keys and caps of a keyring file. An error never quotes a value, which may be a key.
fn read_keyring(path: &Path) -> Result<Keyring, ConfigError> {
    let mut keyring = Keyring::default();
    for entry in file::read(path)? {
        // A section such as `[auth.]` names no entity that we could be, or that could connect.
        let Ok(name) = entry.section.parse::<AuthName>() else { continue };
        if entry.name == "key" {
            let key = Key::from_base64(&entry.value).map_err(|error| {
                let what = format!("the key of {name} cannot be read: {error}");
                file::error_at(path, entry.line, &what)
            })?;
            keyring.set_key(&name, key);
        } else if let Some(service) = entry.name.strip_prefix("caps_") {
            keyring.set_caps(&name, service, &entry.value);
        }
    }
    Ok(keyring)
}
