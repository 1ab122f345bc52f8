//! [`Config`], which holds the value of every option.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use super::error::ConfigError;
use super::options::{OptionInfo, Options, TABLE};
use super::value::StackType;
use super::{addresses, file};
use crate::{EntityAddr, Policy};

/// The values of all options. Names and values are written as in a ceph.conf.
///
/// A [`Network`](crate::Network) copies its configuration when it is made, so a later change has
/// no effect on it.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) options: Options,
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
        let name = file::normalize_name(name);
        match self.options.set(&name, value.trim()) {
            Some(Ok(())) => Ok(()),
            Some(Err(advice)) => Err(ConfigError(format!("{name} cannot be {value:?}: {advice}"))),
            None => Err(ConfigError(format!("there is no option {name:?}"))),
        }
    }

    /// Sets an option, and returns the configuration so that calls can be chained.
    ///
    /// # Errors
    /// Fails as [`set`](Self::set) does.
    pub fn with(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        self.set(name, value).map(|()| self)
    }

    /// Returns an option's value as text, or `None` if there is no such option.
    pub fn get(&self, name: &str) -> Option<String> {
        self.options.show(&file::normalize_name(name))
    }

    /// Sets the options that a ceph.conf gives to the entity `name`, such as `osd.3`.
    ///
    /// `[osd.3]` overrides `[osd]`, which overrides `[global]`. Options of other programs are
    /// ignored. If monitors are named but no keyring is, Ceph's default keyring paths are tried.
    ///
    /// # Errors
    /// Fails if `name` is not an entity's name, or if the file cannot be read or has a bad line or
    /// value. The configuration is then unchanged.
    pub fn read_file(&mut self, path: impl AsRef<Path>, name: &str) -> Result<(), ConfigError> {
        let path = path.as_ref();
        let entries = file::read(path)?;
        let (entity_type, id) = name.split_once('.').unwrap_or((name, ""));
        let cluster = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_suffix(".conf"))
            .unwrap_or("ceph");
        let mut config = self.clone().with("name", name)?;
        let view = file::EntityView { entries: &entries, cluster, name };
        for option in TABLE.iter().filter(|option| option.name != "name") {
            if let Some(entry) = view.find(option.name) {
                let result = config.set(option.name, &view.expand(&entry.value));
                result.map_err(|error| file::error_at(path, entry.line, &error))?;
            }
        }
        if config.options.keyring.is_empty() && !config.options.mon_host.is_empty() {
            let default_paths = [
                format!("/var/lib/ceph/{entity_type}/{cluster}-{id}/keyring"),
                format!("/etc/ceph/{cluster}.{name}.keyring"),
                format!("/etc/ceph/{cluster}.keyring"),
                "/etc/ceph/keyring".into(),
            ];
            let found = default_paths.into_iter().find(|path| Path::new(path).exists());
            config.options.keyring.extend(found);
        }
        *self = config;
        Ok(())
    }

    /// Returns the address on which a daemon listens for clients: `public_addr`, or else this
    /// host's address in `public_network`, or else loopback.
    ///
    /// # Errors
    /// Fails if `public_network` is needed and is malformed, or has no address of this host.
    pub fn public_addr(&self) -> Result<EntityAddr, ConfigError> {
        listening_addr(self.options.public_addr, &self.options.public_network, "public_network")
    }

    /// Returns the address on which a daemon listens for other OSDs: `cluster_addr`, or else this
    /// host's address in `cluster_network`, or else the public IP address with any free port.
    ///
    /// # Errors
    /// Fails as [`public_addr`](Self::public_addr) does, for the network that it uses.
    pub fn cluster_addr(&self) -> Result<EntityAddr, ConfigError> {
        let Options { cluster_addr, cluster_network, .. } = &self.options;
        if cluster_addr.is_none() && cluster_network.is_empty() {
            return Ok(SocketAddr::new(self.public_addr()?.socket().ip(), 0).into());
        }
        listening_addr(*cluster_addr, cluster_network, "cluster_network")
    }

    /// Resolves `mon_host`, which may block on DNS.
    pub(crate) fn mon_addrs(&self) -> Result<Vec<EntityAddr>, String> {
        addresses::resolve_mon_host(&self.options.mon_host)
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

fn listening_addr(
    given: Option<EntityAddr>,
    networks: &[String],
    option: &str,
) -> Result<EntityAddr, ConfigError> {
    let ip = match (given, networks) {
        (Some(addr), _) => return Ok(addr),
        (None, []) => Ipv4Addr::LOCALHOST.into(),
        (None, _) => addresses::local_ip_in(networks)
            .map_err(|why| ConfigError(format!("{option}: {why}")))?,
    };
    Ok(SocketAddr::new(ip, 0).into())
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
            format!("{:?}", Settings::default())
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
