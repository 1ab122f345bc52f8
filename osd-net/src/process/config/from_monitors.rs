//! Takes in the options that the monitors keep.

use std::collections::BTreeMap;

use super::configuration::{Config, names_in_file};
use super::error::ConfigError;
use super::options::TABLE;
use super::source::Source;

/// These options are needed to reach the monitors, so the monitors cannot give them.
const BOOTSTRAP_OPTIONS: [&str; 9] = [
    "fsid",
    "keyring",
    "key",
    "keyfile",
    "mon_host",
    "mon_host_override",
    "monmap",
    "mon_dns_srv_name",
    "no_mon_config",
];

impl Config {
    /// Replaces the values that came from the monitors. An option that is set in any other way
    /// keeps its value, and so does one whose new value is bad. Returns an error for each of those.
    pub(crate) fn set_from_monitors(
        &mut self,
        values: &BTreeMap<String, String>,
    ) -> Vec<ConfigError> {
        self.has_mon_config = true;
        let mut errors = Vec::new();
        for name in names_in_file().filter(|name| !BOOTSTRAP_OPTIONS.contains(name)) {
            let outcome = match (values.get(name), TABLE.iter().find(|it| it.name == name)) {
                _ if self.source(name) > Source::Mon => continue,
                (Some(value), _) => self.set_from(Source::Mon, name, &self.expand(value, &[])),
                (None, Some(option)) => self.set_from(Source::Default, name, option.default),
                (None, None) => continue,
            };
            errors.extend(outcome.err().map(|error| {
                ConfigError(format!("in the monitors' configuration, {error}; change it there, or set the option on this host"))
            }));
        }
        errors
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    #[test]
    fn the_monitors_override_only_the_defaults() {
        let mut config = Config::new().with("ms_max_backoff", "15").unwrap();
        let given = [
            ("ms_max_backoff", "1"),
            ("ms_service_mode", "secure"),
            ("keyring", "/k"),
            ("not_ours", "1"),
        ];
        assert!(config.set_from_monitors(&values(&given)).is_empty());
        let shown = |config: &Config, name| (config.get(name).unwrap(), config.source(name));
        assert_eq!(shown(&config, "ms_max_backoff"), ("15".into(), Source::Cmdline));
        assert_eq!(shown(&config, "ms_service_mode"), ("secure".into(), Source::Mon));
        assert_eq!(shown(&config, "keyring"), (String::new(), Source::Default));

        let errors = config.set_from_monitors(&values(&[("ms_service_mode", "quantum")]));
        assert!(errors[0].to_string().contains("ms_service_mode cannot be \"quantum\""));
        assert_eq!(shown(&config, "ms_service_mode"), ("secure".into(), Source::Mon));

        config.set_from_monitors(&values(&[]));
        assert_eq!(shown(&config, "ms_service_mode"), ("crc,secure".into(), Source::Default));

        config.set("name", "osd.0").unwrap();
        let errors = config.set_from_monitors(&values(&[("ms_bind_msgr2", "false")]));
        assert!(errors[0].to_string().contains("always listens for msgr2"));
    }
}
