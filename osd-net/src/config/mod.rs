//! Options, under Ceph's names.

mod addresses;
mod file;
mod keys;
mod settings;
mod table;
mod value;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use self::table::{Options, TABLE};
pub(crate) use self::value::StackType;
pub use self::value::parse_size;
use crate::{EntityAddr, Policy};

/// The values of all options. Names and values are written as in a ceph.conf.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) options: Options,
}

/// What there is to know about one option.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OptionInfo {
    /// Its name, with underscores.
    pub name: &'static str,
    /// Its default, which is empty if it has none.
    pub default: &'static str,
    /// A word that stands for its value, such as `SECONDS`.
    pub placeholder: &'static str,
    /// What it does.
    pub help: &'static str,
}

/// What is wrong with an option or a file, and where.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every option.
    pub fn options() -> &'static [OptionInfo] {
        TABLE
    }

    /// Sets an option. Spaces, dashes and underscores in its name are all the same.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        let name = file::normal_name(name);
        match self.options.set(&name, value.trim()) {
            Some(Ok(())) => Ok(()),
            Some(Err(advice)) => Err(ConfigError(format!("{name} cannot be {value:?}: {advice}"))),
            None => Err(ConfigError(format!("there is no option {name:?}"))),
        }
    }

    /// Like [`set`](Self::set), for chaining.
    pub fn with(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        self.set(name, value).map(|()| self)
    }

    /// An option's value, or `None` if there is no such option.
    pub fn get(&self, name: &str) -> Option<String> {
        self.options.show(&file::normal_name(name))
    }

    /// Sets the options that a ceph.conf gives to `name`, such as `osd.3`. Its own section
    /// overrules its type's, which overrules `[global]`. Options of other programs are ignored.
    /// A file that names monitors and no keyring gets one from Ceph's usual places.
    pub fn read_file(&mut self, path: impl AsRef<Path>, name: &str) -> Result<(), ConfigError> {
        let path = path.as_ref();
        let entries = file::read(path)?;
        let (kind, id) = name.split_once('.').unwrap_or((name, ""));
        let cluster = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_suffix(".conf"))
            .unwrap_or("ceph");
        let mut config = self.clone().with("name", name)?;
        let source = file::Source { entries: &entries, cluster, name };
        for option in TABLE.iter().filter(|option| option.name != "name") {
            if let Some(entry) = source.find(option.name) {
                let set = config.set(option.name, &source.expand(&entry.value));
                set.map_err(|error| file::error_at(path, entry.line, &error))?;
            }
        }
        if config.options.keyring.is_empty() && !config.options.mon_host.is_empty() {
            let usual = [
                format!("/var/lib/ceph/{kind}/{cluster}-{id}/keyring"),
                format!("/etc/ceph/{cluster}.{name}.keyring"),
                format!("/etc/ceph/{cluster}.keyring"),
                "/etc/ceph/keyring".into(),
            ];
            config.options.keyring.extend(usual.into_iter().find(|path| Path::new(path).exists()));
        }
        *self = config;
        Ok(())
    }

    /// `public_addr`, or else this host's address in `public_network`, or else loopback.
    pub fn public_addr(&self) -> Result<EntityAddr, ConfigError> {
        listening_addr(self.options.public_addr, &self.options.public_network, "public_network")
    }

    /// The same for the cluster network. Where there is none, it is the public one's host.
    pub fn cluster_addr(&self) -> Result<EntityAddr, ConfigError> {
        let Options { cluster_addr, cluster_network, .. } = &self.options;
        if cluster_addr.is_none() && cluster_network.is_empty() {
            return Ok(SocketAddr::new(self.public_addr()?.socket().ip(), 0).into());
        }
        listening_addr(*cluster_addr, cluster_network, "cluster_network")
    }

    pub(crate) fn monitors(&self) -> Result<Vec<EntityAddr>, String> {
        addresses::monitors(&self.options.mon_host)
    }

    /// `admin_socket`.
    pub fn admin_socket(&self) -> Option<&Path> {
        self.options.admin_socket.as_deref().map(Path::new)
    }

    /// An OSD's policy for its clients: a stateless server, with the `osd_client_message_*` caps.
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
        (None, _) => {
            addresses::within(networks).map_err(|why| ConfigError(format!("{option}: {why}")))?
        }
    };
    Ok(SocketAddr::new(ip, 0).into())
}

#[cfg(test)]
mod tests {
    use osd_net_msgr::engine::Settings;

    use super::*;

    fn read(text: &str) -> Result<Config, ConfigError> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ceph.conf");
        std::fs::write(&path, text).unwrap();
        let mut config = Config::new();
        config.read_file(path, "osd.3").map(|()| config)
    }

    #[test]
    fn the_defaults_are_those_of_the_stacks() {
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
