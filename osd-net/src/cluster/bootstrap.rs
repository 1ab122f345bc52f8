//! Fetches the options that the monitors keep, which a program does before it binds.

use super::discovery::find_monitors;
use super::mon_client::MonClient;
use super::mon_session::Purpose;
use crate::process::config::Config;
use crate::process::network::Network;
use crate::rados::{ClusterError, ClusterErrorKind};

/// Returns `config` with the options that the monitors keep for its entity, which `ceph config set`
/// changes. As in Ceph, they override only the defaults. With `no_mon_config`, nothing is fetched.
///
/// Call this before [`Network::new`]. Without it, an OSD that [joins](crate::OsdBuilder::join)
/// fetches the options itself, but too late for those of the workers, of memory and of RDMA devices.
///
/// # Errors
/// Fails as [`Network::new`] and [`Monitor::connect`](super::Monitor::connect) do, or if the monitors have a bad value.
pub async fn fetch_config(config: &Config) -> Result<Config, ClusterError> {
    if !config.lacks_mon_config() {
        return Ok(config.clone());
    }
    let network = Network::new(config).map_err(|why| ClusterErrorKind::Config.because(why))?;
    fetch(&network).await
}

/// Returns a network that follows the monitors' options, which are fetched unless they have been.
pub(crate) async fn with_mon_config(network: &Network) -> Result<Network, ClusterError> {
    if !network.config().lacks_mon_config() {
        return Ok(network.clone());
    }
    network
        .reconfigured(&fetch(network).await?)
        .map_err(|why| ClusterErrorKind::Config.because(why))
}

async fn fetch(network: &Network) -> Result<Config, ClusterError> {
    let monitors = find_monitors(network).await?;
    let (client, _no_maps) = MonClient::start(network, monitors, Purpose::Config);
    client.wait_until_ready().await?;
    let values = client.state().read(|state| state.config.clone()).unwrap_or_default();
    let mut config = network.config().clone();
    // A value that is ignored could be the one that asks for encryption.
    match config.set_from_monitors(&values).into_iter().next() {
        Some(error) => Err(ClusterErrorKind::Config.because(error)),
        None => Ok(config),
    }
}
