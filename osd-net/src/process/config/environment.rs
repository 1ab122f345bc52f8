//! Reads the configuration from the places where Ceph's own programs look for it.

use std::path::{Path, PathBuf};

use super::ceph_args;
use super::configuration::{Config, DEFAULT_CLUSTER, names_in_file};
use super::error::ConfigError;
use super::file::{Entry, normalize_name};
use super::source::Source;

/// Where Ceph's programs look for a ceph.conf, in order.
const DEFAULT_FILES: &str = "/etc/ceph/$cluster.conf,$home/.ceph/$cluster.conf,$cluster.conf";

/// An option from a variable or from the command line.
struct Flag {
    source: Source,
    name: String,
    value: String,
}

impl Config {
    /// Makes the configuration of a program that uses a cluster, as Ceph's programs do.
    ///
    /// It reads one ceph.conf: `file`, or else the one that `CEPH_ARGS` or `CEPH_CONF` names, or else
    /// the cluster's default one, such as `/etc/ceph/ceph.conf`. `CEPH_KEYRING` and the flags in
    /// `CEPH_ARGS` override it. Without `name`, the entity is the one that `CEPH_ARGS` names, or else
    /// `client.admin`.
    ///
    /// # Errors
    /// Fails as [`read_file`](Self::read_file) does, if a variable has a word that cannot be followed,
    /// or if a cluster is named and cannot be found.
    pub fn load(file: Option<&Path>, name: Option<&str>) -> Result<Self, ConfigError> {
        Self::load_with_flags(file, name.map(|name| ("name", name)).as_slice())
    }

    /// Makes the configuration as [`load`](Self::load) does, for a program whose command line has
    /// these options and values. They override every other source. `name`, `cluster` and
    /// `no_config_file` also choose what is read, which a later [`set`](Self::set) cannot.
    ///
    /// # Errors
    /// Fails as [`load`](Self::load) and [`set`](Self::set) do.
    pub fn load_with_flags(
        file: Option<&Path>,
        flags: &[(&str, &str)],
    ) -> Result<Self, ConfigError> {
        Self::load_from(file, flags, |variable| {
            Some(std::env::var_os(variable)?.to_string_lossy().into_owned())
        })
    }

    fn load_from(
        file: Option<&Path>,
        command_line: &[(&str, &str)],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let keyring = variable("CEPH_KEYRING").map(|path| ("keyring".into(), path));
        let in_args = ceph_args::parse(&variable("CEPH_ARGS").unwrap_or_default())?;
        let from_env = keyring.into_iter().chain(in_args).map(|it| (Source::Env, it));
        let given = command_line.iter().map(|it| (normalize_name(it.0), it.1.to_string()));
        let flags: Vec<_> = from_env
            .chain(given.map(|it| (Source::Cmdline, it)))
            .map(|(source, (name, value))| Flag { source, name, value })
            .collect();

        let mut config = Self::new().with("name", &entity_name(&flags)?)?;
        for flag in flags.iter().filter(|it| ["cluster", "no_config_file"].contains(&&*it.name)) {
            config.set_flag(flag, &[])?;
        }
        let named = flags.iter().rfind(|it| it.name == "conf").map(|it| it.value.clone());
        let named = file.map(PathBuf::from).or(named.or(variable("CEPH_CONF")).map(PathBuf::from));
        let path = config.find_file(named, &variable("HOME").unwrap_or_default())?;
        let mut entries = path.iter().try_fold(Vec::new(), |_, path| config.apply_file(path))?;

        // A flag can also be a `$variable`, as `--osd-data` is in the path of an OSD's keyring.
        let section = config.options.name.to_string();
        entries.extend(flags.iter().map(|Flag { name, value, .. }| Entry {
            section: section.clone(),
            name: name.clone(),
            value: value.clone(),
            line: 0,
        }));
        let is_for_us = |it: &&Flag| match it.source {
            Source::Env => names_in_file().any(|name| name == it.name),
            _ => it.name != "name",
        };
        flags.iter().filter(is_for_us).try_for_each(|flag| config.set_flag(flag, &entries))?;
        config.use_default_keyring(&entries);
        config.check_monitors_are_named(path.is_some(), &entries).map(|()| config)
    }

    fn set_flag(&mut self, flag: &Flag, entries: &[Entry]) -> Result<(), ConfigError> {
        let value = self.expand(&flag.value, entries);
        self.set_from(flag.source, &flag.name, &value).map_err(|error| match flag.source {
            Source::Env => ConfigError(format!("in CEPH_ARGS, {error}")),
            _ => error,
        })
    }

    /// Returns the first file that exists of those `named`, or else of the default ones.
    fn find_file(
        &self,
        named: Option<PathBuf>,
        home: &str,
    ) -> Result<Option<PathBuf>, ConfigError> {
        let candidates = |list: &str| -> Vec<PathBuf> {
            let paths = list.split([',', ';', ' ', '\t']).filter(|path| !path.is_empty());
            paths.map(|path| self.expand(&path.replace("$home", home), &[]).into()).collect()
        };
        let Some(named) = named else {
            let defaults = if self.options.no_config_file { "" } else { DEFAULT_FILES };
            return Ok(candidates(defaults).into_iter().find(|path| path.exists()));
        };
        let listed = candidates(&named.to_string_lossy());
        let found = std::iter::once(&named).chain(&listed).find(|path| path.exists());
        // Reading a file that is missing gives the error.
        Ok(Some(found.unwrap_or(&named).clone()))
    }

    /// Without `mon_host` the monitors come from DNS, which knows only the site's default cluster.
    fn check_monitors_are_named(
        &self,
        has_file: bool,
        entries: &[Entry],
    ) -> Result<(), ConfigError> {
        let cluster = &self.options.cluster;
        if !self.options.mon_host.is_empty() || self.source("mon_dns_srv_name") > Source::Default {
            Ok(())
        } else if entries.iter().any(|it| it.section.starts_with("mon.") && it.name == "mon_addr") {
            Err(ConfigError("mon_addr is not supported: name the monitors in mon_host".into()))
        } else if !has_file && cluster != DEFAULT_CLUSTER {
            Err(ConfigError(format!(
                "the cluster {cluster:?} has no ceph.conf: create /etc/ceph/{cluster}.conf, or pass \
                 -c or --mon-host"
            )))
        } else {
            Ok(())
        }
    }
}

/// Returns the name on the command line, or else the one that the flags in `CEPH_ARGS` make.
fn entity_name(flags: &[Flag]) -> Result<String, ConfigError> {
    let given = flags.iter().rfind(|it| it.source == Source::Cmdline && it.name == "name");
    let given = given.map(|flag| flag.value.as_str());
    let mut name = String::from(given.unwrap_or("client.admin"));
    for flag in flags.iter().filter(|it| it.source == Source::Env) {
        let entity_type = name.split('.').next().unwrap_or_default();
        name = match &*flag.name {
            "name" => flag.value.clone(),
            "i" if entity_type == "client" => {
                return Err(ConfigError("in CEPH_ARGS, -i is only for daemons: use --id".into()));
            }
            "id" | "i" => format!("{entity_type}.{}", flag.value),
            _ => continue,
        };
    }
    // A daemon's id may be only its program's default, which must not silently win.
    let osd_id = |name: &str| name.strip_prefix("osd.")?.parse::<u32>().ok();
    match (given.and_then(osd_id), osd_id(&name)) {
        (Some(ours), Some(other)) if ours != other => Err(ConfigError(format!(
            "CEPH_ARGS names osd.{other}, but this is osd.{ours}: give the id only to the program"
        ))),
        _ => Ok(given.map_or(name, String::from)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A home folder with two clusters, whose names no host has in `/etc/ceph`.
    struct Home(tempfile::TempDir);

    impl Home {
        fn new() -> Self {
            let home = tempfile::tempdir().unwrap();
            std::fs::create_dir(home.path().join(".ceph")).unwrap();
            for (name, text) in [
                ("left", "mon host = 192.0.2.1\n[client.x]\nkeyring = /a\nms frame timeout = 2"),
                ("right", "mon host = 192.0.2.2\nkeyring = /$cluster.$name"),
                ("old", "[mon.a]\nmon addr = 192.0.2.3"),
            ] {
                std::fs::write(home.path().join(format!(".ceph/{name}.conf")), text).unwrap();
            }
            Self(home)
        }

        fn load(
            &self,
            variables: &[(&str, &str)],
            flags: &[(&str, &str)],
        ) -> Result<Config, ConfigError> {
            let home = [("HOME", self.0.path().to_str().unwrap())];
            let find =
                |name: &str| Some(variables.iter().chain(&home).find(|it| it.0 == name)?.1.into());
            Config::load_from(None, flags, find)
        }
    }

    #[test]
    fn the_variables_name_the_file_and_override_it() {
        let variables = [
            ("CEPH_CONF", "/missing.conf,$home/.ceph/left.conf"),
            ("CEPH_KEYRING", "/b/$cluster"),
            ("CEPH_ARGS", "--id x --log-file /not/ours --ms-bind-ipv6 -m ::1 --ms_max_backoff=3"),
        ];
        let config = Home::new().load(&variables, &[]).unwrap();
        let names =
            ["name", "keyring", "ms_bind_ipv6", "mon_host", "ms_max_backoff", "ms_frame_timeout"];
        assert_eq!(
            names.map(|name| config.get(name).unwrap()),
            ["client.x", "/b/left", "true", "::1", "3", "2"]
        );
        assert_eq!(
            ["ms_max_backoff", "ms_frame_timeout"].map(|name| config.source(name)),
            [Source::Env, Source::File]
        );
    }

    #[test]
    fn a_clusters_name_chooses_its_file_and_its_keyring() {
        let home = Home::new();
        for (args, flags) in
            [("--cluster right", &[][..]), ("--cluster=left", &[("cluster", "right")])]
        {
            let config = home.load(&[("CEPH_ARGS", args)], flags).unwrap();
            let shown = ["mon_host", "keyring"].map(|name| config.get(name).unwrap());
            assert_eq!(shown, ["192.0.2.2", "/right.client.admin"]);
        }
    }

    #[test]
    fn an_osds_keyring_is_found_in_its_data_folder() {
        let home = Home::new();
        let keyring = home.0.path().join("keyring");
        std::fs::write(&keyring, "").unwrap();
        let args = format!("--cluster left -i 3 --osd-data {}", home.0.path().display());
        let config = home.load(&[("CEPH_ARGS", &args)], &[("name", "osd.3")]).unwrap();
        assert_eq!(config.get("keyring").as_deref(), keyring.to_str());
    }

    #[test]
    fn a_choice_that_cannot_be_followed_is_refused() {
        let home = Home::new();
        for (args, name, expected) in [
            ("--cluster absent", "client.x", "\"absent\" has no ceph.conf"),
            ("--cluster left --no-config-file", "client.x", "\"left\" has no ceph.conf"),
            ("--cluster old", "client.x", "mon_addr is not supported"),
            ("-c /missing.conf", "client.x", "cannot read /missing.conf"),
            ("--cluster left -M /map", "client.x", "monmap cannot be"),
            ("--cluster left --mon-host-override ::1", "client.x", "mon_host_override cannot be"),
            ("--cluster left --no-ms-bind-msgr2", "osd.0", "always listens for msgr2"),
            ("-i x", "client.x", "use --id"),
            ("-i 3", "osd.0", "names osd.3, but this is osd.0"),
        ] {
            let error = home.load(&[("CEPH_ARGS", args)], &[("name", name)]).unwrap_err();
            assert!(error.0.contains(expected), "{args}: {error}");
        }
    }
}
