//! The configuration of a running daemon, which the monitors and `config set` can change.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::configuration::Config;
use super::error::ConfigError;
use super::file::normalize_name;
use super::options::TABLE;
use super::source::Source;

/// A change of these options takes effect at once. Any other needs a restart.
const RUNTIME_OPTIONS: [&str; 13] = [
    "debug_ms",
    "osd_heartbeat_interval",
    "osd_heartbeat_grace",
    "osd_fast_fail_on_connection_refused",
    "osd_beacon_report_interval",
    "osd_max_markdown_count",
    "osd_max_markdown_period",
    "osd_enable_op_tracker",
    "osd_op_complaint_time",
    "osd_op_history_size",
    "osd_op_history_duration",
    "osd_op_history_slow_op_size",
    "osd_op_history_slow_op_threshold",
];

type LogLevelCallback = Box<dyn Fn(u8) + Send + Sync>;

/// What has become of a change, with the text for the operator.
pub(crate) enum Change {
    Made(String),
    NoEffect(String),
}

pub(crate) struct LiveConfig {
    /// The values that are in effect.
    current: Mutex<Arc<Config>>,
    /// This lock is held for the whole of a change, and is taken before `current`.
    wanted: Mutex<Wanted>,
}

struct Wanted {
    /// The values that a restart would give, together with those of `config set`.
    config: Config,
    /// The same without those of `config set`, to which `config unset` goes back.
    without_overrides: Config,
    on_log_level: Option<LogLevelCallback>,
}

impl LiveConfig {
    pub(crate) fn new(config: &Config) -> Self {
        let wanted = Wanted {
            config: config.clone(),
            without_overrides: config.clone(),
            on_log_level: None,
        };
        Self { current: Arc::new(config.clone()).into(), wanted: wanted.into() }
    }

    pub(crate) fn current(&self) -> Arc<Config> {
        self.current.lock().clone()
    }

    /// Returns the options that a restart would change, each with its new value.
    pub(crate) fn needs_restart(&self) -> BTreeMap<&'static str, String> {
        let wanted = self.wanted.lock();
        wanted.config.differences_from(&self.current())
    }

    /// Has `apply` called for each change of `debug_ms`, and at once if the monitors have set it.
    pub(crate) fn on_log_level(&self, apply: LogLevelCallback) {
        let mut wanted = self.wanted.lock();
        if wanted.config.source("debug_ms") == Source::Mon {
            apply(wanted.config.options.debug_ms.0);
        }
        wanted.on_log_level = Some(apply);
    }

    /// Runs `config set`, or without a value `config unset`.
    pub(crate) fn set_override(
        &self,
        name: &str,
        value: Option<&str>,
    ) -> Result<Change, ConfigError> {
        let (name, mut wanted) = (normalize_name(name), self.wanted.lock());
        let obstacle = match &name[..] {
            _ if wanted.config.get(&name).is_none() => Some("osd-net has no such option"),
            "debug_ms" if wanted.on_log_level.is_none() => Some("this daemon has a log of its own"),
            name if !RUNTIME_OPTIONS.contains(&name) => {
                Some("it cannot change while the daemon runs")
            }
            _ => None,
        };
        if let Some(why) = obstacle {
            return Ok(Change::NoEffect(format!("{name} has no effect here: {why}")));
        }
        let Wanted { config, without_overrides, .. } = &mut *wanted;
        match value {
            Some(value) => config.set_from(Source::Override, &name, value)?,
            None => config.copy_option(&name, without_overrides),
        }
        self.apply(&wanted);
        Ok(Change::Made(format!("{name} = {}", wanted.config.get(&name).unwrap_or_default())))
    }

    /// Takes the monitors' whole set of values, and logs each change that cannot take effect.
    pub(crate) fn set_from_monitors(&self, values: &BTreeMap<String, String>) {
        let mut wanted = self.wanted.lock();
        let before = wanted.config.clone();
        wanted.without_overrides.set_from_monitors(values);
        for error in wanted.config.set_from_monitors(values) {
            tracing::warn!("{error}");
        }
        self.apply(&wanted);
        let pending = wanted.config.differences_from(&self.current());
        for (name, value) in
            pending.into_iter().filter(|(name, value)| before.get(name).as_ref() != Some(value))
        {
            tracing::warn!("the monitors have set {name} to {value:?}, which needs a restart");
        }
    }

    fn apply(&self, wanted: &Wanted) {
        let old = self.current();
        let mut new = Config::clone(&old);
        RUNTIME_OPTIONS.iter().for_each(|name| new.copy_option(name, &wanted.config));
        let level = new.options.debug_ms.0;
        *self.current.lock() = Arc::new(new);
        if level != old.options.debug_ms.0 {
            wanted.on_log_level.iter().for_each(|apply| apply(level));
        }
    }
}

impl Config {
    /// Returns the options whose values differ from those of `other`, each with its value here.
    fn differences_from(&self, other: &Self) -> BTreeMap<&'static str, String> {
        let differing =
            TABLE.iter().filter(|option| self.get(option.name) != other.get(option.name));
        differing.filter_map(|option| Some((option.name, self.get(option.name)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_takes_effect_at_once_or_is_listed_for_a_restart() {
        let live = LiveConfig::new(&Config::new());
        let values = [("osd_heartbeat_grace", "9"), ("ms_service_mode", "secure")];
        live.set_from_monitors(&values.map(|(name, value)| (name.into(), value.into())).into());
        assert_eq!(live.current().get("osd_heartbeat_grace").unwrap(), "9");
        assert_eq!(live.current().get("ms_service_mode").unwrap(), "crc,secure");
        assert_eq!(live.needs_restart(), [("ms_service_mode", "secure".into())].into());

        live.set_override("osd-heartbeat-grace", Some("7")).unwrap();
        live.set_from_monitors(&BTreeMap::new());
        assert_eq!(live.current().get("osd_heartbeat_grace").unwrap(), "7");
        assert_eq!(live.needs_restart(), [].into());
        live.set_override("osd_heartbeat_grace", None).unwrap();
        assert_eq!(live.current().get("osd_heartbeat_grace").unwrap(), "20");
    }
}
