//! Finds the admin socket of a daemon that is named as for `ceph daemon`.

use std::path::PathBuf;

use anyhow::anyhow;

use crate::cli::Options;

/// Separates `osd.3`, or the path of a socket, from the command that follows it. The word `daemon`
/// may come first.
pub(super) fn split_daemon(words: &[String]) -> (Option<&str>, &[String]) {
    let is_daemon =
        |word: &str| osd_id(word).is_some() || word.contains('/') || word.ends_with(".asok");
    match words {
        [keyword, daemon, command @ ..] if keyword == "daemon" && is_daemon(daemon) => {
            (Some(daemon), command)
        }
        [daemon, command @ ..] if is_daemon(daemon) => (Some(daemon), command),
        command => (None, command),
    }
}

fn osd_id(word: &str) -> Option<u32> {
    word.strip_prefix("osd.")?.parse().ok()
}

/// Returns the first socket that exists: the one that the ceph.conf gives this OSD, that of our
/// systemd unit, or Ceph's default. The unit has no cluster's name, so it counts as the default cluster's.
pub(super) fn of_daemon(daemon: &str, mut options: Options) -> anyhow::Result<PathBuf> {
    let Some(id) = osd_id(daemon) else { return Ok(daemon.into()) };
    options.flags.retain(|(option, _)| *option != "name");
    let config = options.cluster_config(Some(daemon))?;
    let cluster = config.get("cluster").unwrap_or_default();
    let of_unit = (cluster == "ceph").then(|| format!("/run/osd-net/{id}/asok"));
    let defaults = of_unit.into_iter().chain([format!("/var/run/ceph/{cluster}-osd.{id}.asok")]);
    let configured = config.admin_socket().map(PathBuf::from);
    let paths: Vec<_> = configured.into_iter().chain(defaults.map(PathBuf::from)).collect();
    // A path that this user may not look at is kept, so that the error names the permissions.
    paths.iter().find(|path| path.try_exists().unwrap_or(true)).cloned().ok_or_else(|| {
        let tried: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        anyhow!(
            "{daemon} has no admin socket at {}: pass its ceph.conf with -c, or use --socket",
            tried.join(" or ")
        )
    })
}
