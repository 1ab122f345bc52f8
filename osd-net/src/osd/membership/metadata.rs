//! The metadata of an OSD, which `ceph osd metadata` and `ceph versions` show.

use serde_json::{Value, json};

use crate::cluster::MonClient;
use crate::osd::handle::OsdHandle;
use crate::process::config::short_hostname;
use crate::rados::osd_state::OsdIdentity;
use crate::rados::{ClusterError, ClusterErrorKind, OsdMap};

/// The number and the name of the newest Ceph release whose protocol osd-net speaks.
pub(super) const NEWEST_RELEASE: (u8, &str) = (20, "tentacle");

pub(super) type Metadata = Vec<(&'static str, String)>;

const OBJECT_STORE: &str = "osd-net";

/// What an OSD's metadata says that it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OsdKind {
    Stock,
    /// It is built on osd-net, and its embedder peers.
    WithOwnPeering,
    WithoutPeering,
}

/// Asks the monitors what last booted under this id.
pub(super) async fn kind_of(monitor: &MonClient, osd: u32) -> Result<OsdKind, ClusterError> {
    let command = json!({ "prefix": "osd metadata", "id": osd, "format": "json" });
    let output = monitor.command(&command.to_string()).await?;
    let metadata: Value = serde_json::from_slice(&output).unwrap_or_default();
    Ok(if metadata["osd_objectstore"] != OBJECT_STORE {
        OsdKind::Stock
    } else if metadata["osd_net_own_peering"] == "true" {
        OsdKind::WithOwnPeering
    } else {
        OsdKind::WithoutPeering
    })
}

impl OsdHandle {
    /// Asks the monitors whether the process that last booted under this id is Ceph's own OSD.
    ///
    /// # Errors
    /// Fails as [`monitor_command`](Self::monitor_command) does, and if no process has booted under that id.
    pub async fn is_stock(&self, osd: u32) -> Result<bool, ClusterError> {
        Ok(kind_of(&self.joined_mon_client()?, osd).await? == OsdKind::Stock)
    }
}

/// Fails if the id is a stock OSD's. Its PGs would take this OSD's store for theirs, and the monitors
/// would declare its disk lost.
pub(super) async fn check_id(
    monitor: &MonClient,
    map: &OsdMap,
    id: u32,
) -> Result<(), ClusterError> {
    if map.osd(id).is_none_or(|info| !info.up && (info.is_new() || info.is_destroyed())) {
        return Ok(());
    }
    match kind_of(monitor, id).await {
        Ok(OsdKind::Stock) => Err(ClusterErrorKind::Dismissed.because(format!(
            "osd.{id} is a stock OSD, whose data this one does not have: make an id of its own with `ceph osd new`"
        ))),
        Ok(_) => Ok(()),
        Err(error) => Err(error.kind().because(format!(
            "cannot tell whether osd.{id} is a stock OSD: {error}; check that its key has the mon caps `allow profile osd`"
        ))),
    }
}

/// Returns this OSD's metadata. It claims the monitors' own version, since any other would raise the
/// warning `DAEMON_OLD_VERSION`, and would look to cephadm and Rook like an unfinished upgrade.
pub(super) async fn collect(monitor: &MonClient, osd: &OsdIdentity) -> Metadata {
    let output =
        monitor.command(r#"{"prefix": "version", "format": "json"}"#).await.unwrap_or_default();
    let output: Value = serde_json::from_slice(&output).unwrap_or_default();
    let [version, short, release] = ceph_version(output["version"].as_str().unwrap_or_default());
    let [public, cluster, front, back] = osd.addr_vecs.each_ref().map(ToString::to_string);
    vec![
        ("ceph_version", version),
        ("ceph_version_short", short),
        ("ceph_release", release),
        ("osd_objectstore", OBJECT_STORE.into()),
        ("osd_net_own_peering", osd.has_own_peering.to_string()),
        ("osd_net_version", env!("CARGO_PKG_VERSION").into()),
        ("hostname", short_hostname()),
        ("front_addr", public),
        ("back_addr", cluster),
        ("hb_front_addr", front),
        ("hb_back_addr", back),
    ]
}

/// Returns the whole version, its number and the release's name. They are those of `of_monitors`,
/// unless that cannot be read or is newer than what we speak.
fn ceph_version(of_monitors: &str) -> [String; 3] {
    let (newest, name) = NEWEST_RELEASE;
    let is_spoken = |number: &str| {
        number
            .split('.')
            .next()
            .and_then(|major| major.parse().ok())
            .is_some_and(|major: u8| major <= newest)
    };
    match of_monitors.split(' ').collect::<Vec<_>>()[..] {
        ["ceph", "version", number, _commit, release, ..] if is_spoken(number) => {
            [of_monitors, number, release].map(String::from)
        }
        _ => [
            format!("ceph version {newest}.2.0 (osd-net) {name} (stable)"),
            format!("{newest}.2.0"),
            name.into(),
        ],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_release_is_claimed_that_we_do_not_speak() {
        assert_eq!(
            ceph_version("ceph version 18.2.7 (abc) reef (stable)")[1..],
            ["18.2.7", "reef"]
        );
        for other in ["ceph version 21.2.0 (abc) umbrella (stable)", ""] {
            assert_eq!(ceph_version(other)[1..], ["20.2.0", "tentacle"]);
        }
    }
}
