//! Finds the monitors that a client first turns to.

use crate::EntityAddr;
use crate::process::config::{look_up_srv_records, resolve_mon_host};
use crate::process::network::Network;
use crate::rados::{ClusterError, ClusterErrorKind};

/// Returns at least one address of a monitor. A host name in `mon_host` blocks on DNS.
pub(crate) async fn find_monitors(network: &Network) -> Result<Vec<EntityAddr>, ClusterError> {
    let options = &network.config().options;
    if !options.mon_host.is_empty() || options.mon_dns_srv_name.is_empty() {
        return resolve_mon_host(&options.mon_host)
            .map_err(|why| ClusterErrorKind::Config.because(why));
    }
    let name = options.mon_dns_srv_name.clone();
    let lookup = network.workers.spawn(async move { look_up_srv_records(&name).await });
    lookup
        .await
        .unwrap_or_else(|error| Err(error.to_string()))
        .map_err(|why| ClusterErrorKind::Config.because(why))
}
