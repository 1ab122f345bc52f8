//! Reads keys and keyring files, and derives the authentication settings from the `auth_*` options.

use std::path::Path;
use std::sync::Arc;

use osd_net_msgr::auth::{AuthConfig, AuthMethods, AuthName, Credentials, Key, Keyring};

use super::configuration::Config;
use super::error::ConfigError;
use super::file;
use super::source::Source;
use super::value::{SecretKey, Value};

impl Config {
    /// Works out how this process authenticates, and reads the keyring if cephx needs it.
    /// Without a key, the only method is "none".
    pub(crate) fn auth(&self) -> Result<AuthConfig, ConfigError> {
        self.auth_with(None)
    }

    /// Works out how this process authenticates. The keyring is not read again if there are credentials.
    pub(crate) fn auth_with(
        &self,
        existing: Option<Arc<Credentials>>,
    ) -> Result<AuthConfig, ConfigError> {
        let options = &self.options;
        let is_client = options.is_client();
        let cluster = self.methods("auth_cluster_required", options.auth_cluster_required);
        let service = self.methods("auth_service_required", options.auth_service_required);
        let client = self.methods("auth_client_required", options.auth_client_required);
        let in_effect: &[_] = if is_client { &[client] } else { &[cluster, service] };
        let is_demanded =
            |it: &&(&str, AuthMethods)| !it.1.none && self.source(it.0) > Source::Default;
        if let Some((option, _)) = in_effect.iter().find(is_demanded).filter(|_| !self.has_key()) {
            return Err(ConfigError(format!(
                "{option} demands cephx, but {} has no key: pass --keyring, or set that option to none",
                options.name
            )));
        }
        let own_methods = in_effect[0].1;
        let connects_with_cephx = own_methods.cephx;
        // A client reads its keyring only to connect with it, so only then can it verify a ticket.
        let can_verify = connects_with_cephx || !is_client;
        let accepted = |required: AuthMethods| match self.has_key() {
            true => AuthMethods { cephx: required.cephx && can_verify, ..required },
            false => AuthMethods::NONE,
        };
        let cluster_methods = accepted(cluster.1);
        let service_methods = accepted(service.1);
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
            monitor_modes: match is_client {
                true => options.ms_mon_client_mode.clone(),
                false => options.ms_mon_cluster_mode.clone(),
            },
            cluster_modes: options.ms_cluster_mode.clone(),
            client_modes: options.ms_client_mode.clone(),
            service_modes: options.ms_service_mode.clone(),
        })
    }

    /// Returns whether any option names a key or a keyring.
    pub(super) fn has_key(&self) -> bool {
        let options = &self.options;
        !options.keyring.is_empty() || options.key.is_some() || options.keyfile.is_some()
    }

    /// Returns an `auth_*_required` option's name and value, or those of `auth_supported` if it is set.
    fn methods(&self, option: &'static str, value: AuthMethods) -> (&'static str, AuthMethods) {
        self.options.auth_supported.map_or((option, value), |all| ("auth_supported", all))
    }

    fn read_credentials(&self) -> Result<Option<Arc<Credentials>>, ConfigError> {
        Ok(self
            .read_keys()?
            .and_then(|keyring| Credentials::new(self.options.name.clone(), keyring)))
    }

    /// Reads the keys again. Returns whether this entity's own has changed.
    pub(crate) fn reload_keys(&self, credentials: &Credentials) -> Result<bool, ConfigError> {
        Ok(self.read_keys()?.is_some_and(|keyring| credentials.replace_keyring(keyring)))
    }

    /// Reads the first keyring file that exists. If none does and there is no other key, the error
    /// names the first one.
    fn read_keys(&self) -> Result<Option<Keyring>, ConfigError> {
        let (name, paths) = (&self.options.name, &self.options.keyring);
        let existing = paths.iter().find(|path| Path::new(path).exists());
        if let Some(key) = self.read_own_key()? {
            let keyring = existing.map(|path| read_keyring(Path::new(path))).transpose()?;
            let mut keyring = keyring.unwrap_or_default();
            keyring.set_key(name, key);
            return Ok(Some(keyring));
        }
        let Some(path) = existing.or(paths.first()) else { return Ok(None) };
        let keyring = Some(read_keyring(Path::new(path))?).filter(|keyring| keyring.has(name));
        keyring.map(Some).ok_or_else(|| {
            ConfigError(format!(
                "{path} has no key for {name}: check --name, and --keyring or CEPH_KEYRING"
            ))
        })
    }

    /// Returns the key in `key` or `keyfile`. As in Ceph, `key` wins unless a flag overrides it.
    fn read_own_key(&self) -> Result<Option<Key>, ConfigError> {
        let key = self.options.key.clone().map(|it| it.0);
        let is_chosen = key.is_none() || self.source("keyfile") > self.source("key");
        let Some(path) = self.options.keyfile.as_ref().filter(|_| is_chosen) else {
            return Ok(key);
        };
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        let key = text.and_then(|text| SecretKey::parse(text.trim()));
        key.map(|it| Some(it.0))
            .map_err(|why| ConfigError(format!("cannot read the keyfile {path}: {why}")))
    }

    /// Returns whether a listener may be reached from other hosts: it asks for a key, or has been told not to.
    pub(super) fn may_be_exposed(&self) -> bool {
        let service = self.methods("auth_service_required", self.options.auth_service_required);
        self.has_key() || service.1.none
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mode;

    const KEY: &str = "AQAAAAAAAAAAABAAAQEBAQEBAQEBAQEBAQEBAQ==";

    fn auth(options: &[(&str, &str)]) -> Result<AuthConfig, ConfigError> {
        options.iter().try_fold(Config::new(), |config, it| config.with(it.0, it.1))?.auth()
    }

    #[test]
    fn a_daemon_and_a_client_have_their_own_modes_towards_monitors() {
        for (name, expected) in [("osd.0", Mode::Secure), ("client.x", Mode::Crc)] {
            let options =
                [("name", name), ("ms_mon_cluster_mode", "secure"), ("ms_mon_client_mode", "crc")];
            assert_eq!(auth(&options).unwrap().monitor_modes, [expected]);
        }
    }

    #[test]
    fn auth_supported_replaces_the_other_methods() {
        let daemon = [("name", "osd.0"), ("key", KEY), ("auth_service_required", "none")];
        assert!(auth(&daemon).unwrap().service_methods.none);
        let strict = auth(&[&daemon[..], &[("auth_supported", "cephx")]].concat()).unwrap();
        assert!(strict.service_methods.cephx && !strict.service_methods.none);
    }

    #[test]
    fn a_demand_for_cephx_needs_a_key() {
        for (name, option) in [
            ("client.x", "auth_client_required"),
            ("client.x", "auth_supported"),
            ("osd.0", "auth_cluster_required"),
            ("osd.0", "auth_service_required"),
        ] {
            let error = auth(&[("name", name), (option, "cephx")]).unwrap_err();
            assert!(error.0.starts_with(&format!("{option} demands cephx")), "{error}");
            assert!(auth(&[("name", name), (option, "cephx,none")]).is_ok());
        }
    }

    #[test]
    fn a_key_is_never_shown() {
        let config = Config::new().with("key", KEY).unwrap();
        let damaged = Config::new().with("key", &KEY[1..]).unwrap_err();
        let shown = format!("{config:?} {:?} {damaged}", config.get("key"));
        assert!(!shown.contains(&KEY[16..32]) && !shown.contains("1, 1, 1"), "{shown}");
    }
}
