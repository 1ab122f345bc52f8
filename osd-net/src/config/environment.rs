//! Reads the configuration from the places where Ceph's own programs look for it.

use std::path::{Path, PathBuf};

use super::configuration::Config;
use super::error::ConfigError;
use super::file::normalize_name;
use super::options::TABLE;
use super::source::Source;

const DEFAULT_FILE: &str = "/etc/ceph/ceph.conf";

impl Config {
    /// Makes the configuration of a program that uses a cluster, as Ceph's programs do.
    ///
    /// It reads one ceph.conf: `file`, or else the one that `CEPH_ARGS` or `CEPH_CONF` names, or else
    /// `/etc/ceph/ceph.conf` if that exists. `CEPH_KEYRING` and the flags in `CEPH_ARGS` override
    /// it. Without `name`, the entity is the one that `CEPH_ARGS` names, or else `client.admin`.
    ///
    /// # Errors
    /// Fails as [`read_file`](Self::read_file) does, or if a variable has a bad value.
    pub fn load(file: Option<&Path>, name: Option<&str>) -> Result<Self, ConfigError> {
        Self::load_with(file, name, |variable| {
            std::env::var(variable).ok().filter(|value| !value.is_empty())
        })
    }

    fn load_with(
        file: Option<&Path>,
        name: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let flags = parse_flags(&variable("CEPH_ARGS").unwrap_or_default());
        let flag = |name: &str| Some(flags.iter().rfind(|flag| flag.0 == name)?.1.clone());
        let name =
            name.map(String::from).or(flag("name")).or(flag("id").map(|id| format!("client.{id}")));
        let name = name.as_deref().unwrap_or("client.admin");
        let file =
            file.map(PathBuf::from).or(flag("conf").or(variable("CEPH_CONF")).map(PathBuf::from));
        let file = file.or(Some(PathBuf::from(DEFAULT_FILE)).filter(|path| path.exists()));

        let mut config = Self::new().with("name", name)?;
        file.iter().try_for_each(|file| config.read_file(file, name))?;
        if let Some(keyring) = variable("CEPH_KEYRING") {
            config.set_from(Source::Env, "keyring", &keyring)?;
        }
        for option in TABLE.iter().filter(|option| option.name != "name") {
            if let Some(value) = flag(option.name) {
                let outcome = config.set_from(Source::Env, option.name, &value);
                outcome.map_err(|error| ConfigError(format!("in CEPH_ARGS, {error}")))?;
            }
        }
        config.use_default_keyring("ceph");
        Ok(config)
    }
}

/// Splits flags at white space, as Ceph does, and gives each its long name. A flag without a value
/// has the value `true`.
fn parse_flags(text: &str) -> Vec<(String, String)> {
    let mut words = text.split_whitespace().peekable();
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix("--").or(word.strip_prefix('-')) else { continue };
        let (name, value) = flag.split_once('=').unwrap_or_else(|| {
            (flag, words.next_if(|next| !next.starts_with('-')).unwrap_or("true"))
        });
        let name = match name {
            "c" => "conf",
            "k" => "keyring",
            "m" => "mon_host",
            "n" => "name",
            "user" => "id",
            long => long,
        };
        flags.push((normalize_name(name), value.into()));
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_name_the_file_and_override_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "[client.x]\nkeyring = /a\nms max backoff = 2\nms frame timeout = 2\n",
        )
        .unwrap();
        let variable = |name: &str| match name {
            "CEPH_CONF" => Some(file.path().display().to_string()),
            "CEPH_KEYRING" => Some("/b".into()),
            _ => {
                Some("--id x --log-file /not/ours --ms-bind-ipv6 -m ::1 --ms_max_backoff=3".into())
            }
        };
        let config = Config::load_with(None, None, variable).unwrap();
        let names =
            ["name", "keyring", "ms_bind_ipv6", "mon_host", "ms_max_backoff", "ms_frame_timeout"];
        assert_eq!(
            names.map(|name| config.get(name).unwrap()),
            ["client.x", "/b", "true", "::1", "3", "2"]
        );
        assert_eq!(
            ["ms_max_backoff", "ms_frame_timeout"].map(|name| config.source(name)),
            [Source::Env, Source::File]
        );
    }
}
