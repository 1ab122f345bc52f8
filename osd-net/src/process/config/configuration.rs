//! [`Config`], which holds the value of every option.

use std::collections::BTreeMap;
use std::path::Path;

use super::error::ConfigError;
use super::file::{self, EntityView, Entry};
use super::options::{OptionInfo, Options, TABLE};
use super::source::Source;
use super::unsupported;
use super::value::StackType;
use crate::Policy;

pub(super) const DEFAULT_CLUSTER: &str = "ceph";

/// Ceph's default keyrings for any entity, in order.
const DEFAULT_KEYRINGS: [&str; 5] = [
    "/var/lib/ceph/$type/$cluster-$id/keyring",
    "/etc/ceph/$cluster.$name.keyring",
    "/etc/ceph/$cluster.keyring",
    "/etc/ceph/keyring",
    "/etc/ceph/keyring.bin",
];

/// Returns the names that are looked for in a ceph.conf. Those that choose the file and its sections
/// are not among them.
pub(super) fn names_in_file() -> impl Iterator<Item = &'static str> {
    let names = TABLE.iter().map(|option| option.name).chain(unsupported::NAMES);
    names.filter(|name| !["name", "cluster", "no_config_file"].contains(name))
}

/// The values of all options. Names and values are written as in a ceph.conf.
///
/// A [`Network`](crate::Network) copies its configuration when it is made, so a later change has
/// no effect on it.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) options: Options,
    /// The source of each option that has been set.
    sources: BTreeMap<String, Source>,
    /// Whether the monitors' values have been fetched.
    pub(super) has_mon_config: bool,
}

impl Config {
    /// Returns a configuration in which every option has its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Describes every option.
    pub fn options() -> &'static [OptionInfo] {
        TABLE
    }

    /// Sets an option. Spaces, dashes and underscores in its name are all the same.
    ///
    /// # Errors
    /// Fails if there is no such option, or if the value is not one that the option takes.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        self.set_from(Source::Cmdline, name, value)
    }

    pub(super) fn set_from(
        &mut self,
        source: Source,
        name: &str,
        value: &str,
    ) -> Result<(), ConfigError> {
        let name = file::normalize_name(name);
        let outcome = self.options.set(&name, value.trim());
        match outcome.or_else(|| unsupported::check(&name, value.trim(), &self.options)) {
            Some(Ok(())) => Ok(_ = self.sources.insert(name, source)),
            Some(Err(advice)) if name == "key" => {
                Err(ConfigError(format!("key is not valid: {advice}")))
            }
            Some(Err(advice)) => Err(ConfigError(format!("{name} cannot be {value:?}: {advice}"))),
            None => Err(ConfigError(format!("there is no option {name:?}"))),
        }
    }

    pub(crate) fn source(&self, option: &str) -> Source {
        self.sources.get(option).copied().unwrap_or_default()
    }

    /// Gives an option the value and the source that it has in `other`.
    pub(super) fn copy_option(&mut self, name: &str, other: &Self) {
        // Every value that is shown can be set again.
        let _ = self.set_from(other.source(name), name, &other.get(name).unwrap_or_default());
    }

    /// Returns the id in the option `name`, if that is an OSD's.
    pub(crate) fn osd_id(&self) -> Option<u32> {
        self.options.name.to_string().strip_prefix("osd.")?.parse().ok()
    }

    /// Returns whether the monitors' values are wanted, and have not been fetched yet.
    pub(crate) fn lacks_mon_config(&self) -> bool {
        !self.has_mon_config && !self.options.no_mon_config
    }

    /// Sets an option, and returns the configuration so that calls can be chained.
    ///
    /// # Errors
    /// Fails as [`set`](Self::set) does.
    pub fn with(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        self.set(name, value).map(|()| self)
    }

    /// Returns an option's value as text, or `None` if there is no such option. The value of `key` is
    /// hidden.
    pub fn get(&self, name: &str) -> Option<String> {
        self.options.show(&file::normalize_name(name))
    }

    /// Sets the options that a ceph.conf gives to the entity `name`, such as `osd.3`.
    ///
    /// `[osd.3]` overrides `[osd]`, which overrides `[global]`. Options of other programs are
    /// ignored, unless they choose a cluster in a way that osd-net cannot follow.
    /// If monitors are named but no keyring is, Ceph's default keyring paths are tried.
    ///
    /// # Errors
    /// Fails if `name` is not an entity's name, or if the file cannot be read or has a bad line or
    /// value. The configuration is then unchanged.
    pub fn read_file(&mut self, path: impl AsRef<Path>, name: &str) -> Result<(), ConfigError> {
        let mut config = self.clone().with("name", name)?;
        let entries = config.apply_file(path.as_ref())?;
        if !config.options.mon_host.is_empty() {
            config.use_default_keyring(&entries);
        }
        *self = config;
        Ok(())
    }

    /// Sets the options that a ceph.conf gives to this entity, and returns all of its lines.
    pub(super) fn apply_file(&mut self, path: &Path) -> Result<Vec<Entry>, ConfigError> {
        let entries = file::read(path)?;
        if self.source("cluster") == Source::Default {
            let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".conf"));
            self.options.cluster = stem.unwrap_or(DEFAULT_CLUSTER).into();
        }
        let (name, cluster) = (self.options.name.to_string(), self.options.cluster.clone());
        let view = EntityView { entries: &entries, cluster: &cluster, name: &name };
        for entry in names_in_file().filter_map(|option| view.find(option)) {
            let result = self.set_from(Source::File, &entry.name, &view.expand(&entry.value));
            result.map_err(|error| file::error_at(path, entry.line, &error))?;
        }
        Ok(entries)
    }

    /// Replaces the `$variables` in `text`, which may name the options in `entries`.
    pub(super) fn expand(&self, text: &str, entries: &[Entry]) -> String {
        let name = self.options.name.to_string();
        EntityView { entries, cluster: &self.options.cluster, name: &name }.expand(text)
    }

    /// If no key is named, takes the first of Ceph's default keyrings that exists.
    pub(super) fn use_default_keyring(&mut self, entries: &[Entry]) {
        if !self.has_key() {
            let in_data_folder = self.osd_id().map(|_| "$osd_data/keyring");
            let paths = in_data_folder.into_iter().chain(DEFAULT_KEYRINGS);
            let found = paths.map(|it| self.expand(it, entries)).find(|it| Path::new(it).exists());
            self.options.keyring.extend(found);
        }
    }

    /// Returns the path that the option `admin_socket` gives, if it is set.
    pub fn admin_socket(&self) -> Option<&Path> {
        self.options.admin_socket.as_deref().map(Path::new)
    }

    /// Returns an OSD's policy for clients: a stateless server, with the throttle that the
    /// `osd_client_message_*` options set.
    pub(crate) fn client_policy(&self) -> Policy {
        let limit = |cap| if cap == 0 { usize::MAX } else { cap as usize };
        let (bytes, messages) =
            (self.options.osd_client_message_size_cap, self.options.osd_client_message_cap);
        Policy::stateless_server().throttle(limit(bytes.0), limit(messages.0))
    }

    pub(crate) fn public_stack(&self) -> StackType {
        self.options.ms_public_type.unwrap_or(self.options.ms_type)
    }

    pub(crate) fn cluster_stack(&self) -> StackType {
        self.options.ms_cluster_type.unwrap_or(self.options.ms_type)
    }

    pub(crate) fn wants_rdma(&self) -> bool {
        [self.public_stack(), self.cluster_stack()].contains(&StackType::Rdma)
    }
}

#[cfg(test)]
mod tests {
    use osd_net_msgr::proto::Settings;

    use super::*;

    fn read(text: &str) -> Result<Config, ConfigError> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ceph.conf");
        std::fs::write(&path, text).unwrap();
        let mut config = Config::new();
        config.read_file(path, "osd.3").map(|()| config)
    }

    #[test]
    fn the_defaults_match_those_of_the_stacks() {
        let config = Config::new();
        assert_eq!(
            format!("{:?}", config.messenger_settings(config.auth().unwrap())),
            format!("{:?}", Settings { loopback_only: true, ..Settings::default() })
        );
        #[cfg(feature = "rdma")]
        assert_eq!(
            format!("{:?}", config.rdma_settings()),
            format!("{:?}", osd_net_rdma::Settings::default())
        );
    }

    #[test]
    fn every_value_that_is_shown_can_be_set_again() {
        for option in Config::options() {
            let shown = Config::new().get(option.name).unwrap();
            assert_eq!(
                Config::new().with(option.name, &shown).unwrap().get(option.name),
                Some(shown)
            );
        }
    }

    #[test]
    fn the_closest_section_wins_and_variables_expand() {
        let config = read(
            "[osd.3]\nms max backoff = 3\n[osd]\nms max backoff = 2\nms frame timeout = 2\n\
             [osd.4]\nms type = nonsense\n[global]\nms frame timeout = 1\nnot ours = 1\n\
             admin socket = $run_dir/$cluster-${name}.asok\n",
        );
        let get = |name| config.as_ref().unwrap().get(name).unwrap();
        assert_eq!([get("ms_max_backoff"), get("ms-frame-timeout")], ["3", "2"]);
        assert_eq!(get("admin_socket"), "/var/run/ceph/ceph-osd.3.asok");
    }

    #[test]
    fn a_bad_value_names_its_file_line_and_option() {
        let error = read("[global]\n\nms type = dpdk\n").unwrap_err().to_string();
        assert!(
            error.contains("ceph.conf:3: ms_type cannot be \"dpdk\": expected async+"),
            "{error}"
        );
    }
}
