//! Checks the path to an OSD by connecting to it as a client.

use std::fmt::Display;
use std::time::{Duration, Instant};

use osd_net_msgr::messenger::fallback_fault;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::finding::{Finding, UNSET_GID_INDEX, Verdict};
use super::test_client::TestClient;
use crate::cluster::Monitor;
use crate::process::config::{Config, StackType};
use crate::process::network::Network;
use crate::{Connection, EntityAddr, EntityName, Error, RdmaFaultKind, Transport};

/// The size of the test payload. It fills many packets of the largest MTU, and is large enough to
/// be pulled with an RDMA READ.
const LARGE_PAYLOAD: usize = 256 << 10;

/// Tests the path to an OSD's public address in four steps: TCP, authentication, RDMA and large
/// frames. It reads and writes no object.
///
/// If a step fails that the later ones need, its finding is the last. If `mon_host` is set, the
/// ticket comes from the monitors.
pub async fn examine_path(network: &Network, addr: EntityAddr) -> Vec<Finding> {
    // The checks run on a worker, since the caller's runtime may have no timers or I/O driver.
    let task_network = network.clone();
    let task = network.workers.spawn(async move {
        let mut findings = Vec::new();
        if let Err(last) = run_checks(&task_network, addr, &mut findings).await {
            findings.push(last);
        }
        findings
    });
    task.await.unwrap_or_else(|error| vec![Finding::failure("tcp", error, "osd-netctl doctor")])
}

/// Appends each step's finding, or returns the one that ends the examination.
async fn run_checks(
    network: &Network,
    addr: EntityAddr,
    findings: &mut Vec<Finding>,
) -> Result<(), Finding> {
    let config = network.config();
    let time_limit = config.options.ms_connection_ready_timeout;
    findings.push(check_tcp(addr, time_limit, config.options.ms_async_rdma_cm).await?);

    let monitor = connect_to_monitor(network, time_limit).await?;
    let name = client_name(monitor.as_ref());
    let client = TestClient::connect(network, name, StackType::Rdma, addr).await;
    let client = client.map_err(|error| explain_connect_error(config, addr, error))?;
    findings.push(describe_authentication(network, &client.connection));
    findings.push(check_rdma(config, &client.connection));
    findings.push(check_large_frames(&client, time_limit).await);

    // Heartbeats and the fallback need TCP too. A peer that requires RDMA refuses this connection,
    // which is no fault.
    if client.connection.transport() == Transport::Rdma
        && let Ok(client) = TestClient::connect(network, name, StackType::Posix, addr).await
    {
        findings.push(check_large_frames(&client, time_limit).await);
    }
    Ok(())
}

async fn check_tcp(
    addr: EntityAddr,
    time_limit: Duration,
    uses_cm: bool,
) -> Result<Finding, Finding> {
    let (socket, began) = (addr.socket(), Instant::now());
    let check_route =
        format!("ip route get {0} && ping -c 3 {0}    # and check the firewalls", socket.ip());
    let Ok(connected) = timeout(time_limit, TcpStream::connect(socket)).await else {
        let detail = format!("{socket} does not answer within {time_limit:?}");
        return Err(Finding::failure("tcp", detail, check_route));
    };
    match connected.map_err(Error::from) {
        Ok(_) => {
            let detail = format!("{socket} accepts connections, in {:.1?}", began.elapsed());
            Ok(Finding::ok("tcp", detail))
        }
        Err(Error::Refused) if uses_cm => {
            Ok(Finding::ok("tcp", format!("{socket} refuses TCP, as Ceph does with rdma_cm")))
        }
        Err(error @ Error::Refused) => {
            Err(Finding::failure("tcp", format!("{socket}: {error}"), "ss -ltnp    # on the peer"))
        }
        Err(error) => Err(Finding::failure("tcp", format!("{socket}: {error}"), check_route)),
    }
}

/// Fetches tickets from the monitors. Returns `None` if the options name no monitor.
pub(super) async fn connect_to_monitor(
    network: &Network,
    time_limit: Duration,
) -> Result<Option<Monitor>, Finding> {
    if network.config().options.mon_host.is_empty() {
        return Ok(None);
    }
    match timeout(time_limit, Monitor::connect(network)).await {
        Ok(Ok(monitor)) => Ok(Some(monitor)),
        Ok(Err(error)) => Err(authentication_failure(network.config(), error)),
        Err(_) => {
            let detail = format!("no monitor of mon_host answers within {time_limit:?}");
            Err(Finding::failure("monitor", detail, "ceph status"))
        }
    }
}

pub(super) fn client_name(monitor: Option<&Monitor>) -> EntityName {
    monitor.map_or(EntityName::client(fastrand::i64(1..)), Monitor::client_name)
}

fn explain_connect_error(config: &Config, addr: EntityAddr, error: Error) -> Finding {
    match error {
        Error::Auth(_) => authentication_failure(config, error),
        Error::Rdma(ref why) if why.kind() == RdmaFaultKind::Gid => {
            let fix = match config.options.ms_async_rdma_gid_idx {
                Some(_) => UNSET_GID_INDEX,
                None => {
                    "ceph config show osd.N ms_async_rdma_gid_idx    # a stock OSD needs the same kind of GID here"
                }
            };
            Finding::failure("rdma", error, fix)
        }
        Error::Rdma(_) => Finding::failure("rdma", error, "osd-netctl doctor    # on both hosts"),
        _ => {
            let fix = format!("ss -ltnp 'sport = {}'    # on the peer", addr.socket().port());
            Finding::failure("handshake", error, fix)
        }
    }
}

fn authentication_failure(config: &Config, error: impl Display) -> Finding {
    let name = &config.options.name;
    let fix = format!("ceph-authtool --list KEYRING    # compare {name} on both hosts");
    Finding::failure("authentication", error, fix)
}

fn describe_authentication(network: &Network, connection: &Connection) -> Finding {
    let peer = connection.peer_name().map(|name| name.to_string()).unwrap_or_default();
    let identity = match network.auth.connect_with {
        Some(_) => format!("as {}", network.config().options.name),
        None => "without a key".into(),
    };
    let mode = connection.mode();
    Finding::ok("authentication", format!("{peer} accepts us {identity}, in {mode} mode"))
}

/// Reports whether the connection was upgraded to RDMA, and if not, why it stayed on TCP.
fn check_rdma(config: &Config, connection: &Connection) -> Finding {
    let transport = connection.transport();
    if transport != Transport::Tcp {
        return Finding::ok("rdma", format!("the connection moved to {transport}"));
    }
    let why = fallback_fault(connection)
        .unwrap_or(RdmaFaultKind::Other.because("this build has no RDMA"));
    let (detail, fix) = if let Some(cause) = explain_wrong_gid_index(config, connection) {
        (format!("{cause}; {why}"), UNSET_GID_INDEX)
    } else if why.kind() == RdmaFaultKind::Gid {
        (why.to_string(), UNSET_GID_INDEX)
    } else if why.kind() == RdmaFaultKind::Blocked {
        let fix = if is_on_infiniband(config, connection) {
            "grep -v 0x0000 /sys/class/infiniband/*/ports/*/pkeys/*    # both hosts need the same partition"
        } else {
            "sudo iptables -I INPUT -p udp --dport 4791 -j ACCEPT    # on both hosts; and compare their MTUs"
        };
        (format!("RDMA is blocked, though TCP passes: {why}"), fix)
    } else {
        (why.to_string(), "osd-netctl doctor --ms-type async+rdma    # on both hosts")
    };
    Finding::problem("rdma", Verdict::without_rdma(config), detail, fix)
}

#[cfg(feature = "rdma")]
fn explain_wrong_gid_index(config: &Config, connection: &Connection) -> Option<String> {
    super::host::explain_wrong_gid_index(
        config,
        osd_net_msgr::messenger::socket_addrs(connection)?.local.ip(),
    )
}

#[cfg(not(feature = "rdma"))]
fn explain_wrong_gid_index(_: &Config, _: &Connection) -> Option<String> {
    None
}

#[cfg(feature = "rdma")]
fn is_on_infiniband(config: &Config, connection: &Connection) -> bool {
    let addrs = osd_net_msgr::messenger::socket_addrs(connection);
    addrs.is_some_and(|addrs| super::host::is_on_infiniband(config, addrs.local.ip()))
}

#[cfg(not(feature = "rdma"))]
fn is_on_infiniband(_: &Config, _: &Connection) -> bool {
    false
}

/// Sends a large payload, which an osd-net daemon echoes. A Ceph OSD does not, but it finishes
/// an orderly close only once it has read everything, which proves one direction.
async fn check_large_frames(client: &TestClient, time_limit: Duration) -> Finding {
    let check = "large frames";
    let payload = format!("{} KiB over {}", LARGE_PAYLOAD >> 10, client.connection.transport());
    let is_osd_net = client.is_echoed(vec![0], time_limit / 3).await;
    if client.is_echoed(vec![0; LARGE_PAYLOAD], time_limit / 3).await {
        return Finding::ok(check, format!("{payload} went there and back"));
    }
    if !is_osd_net && client.connection.close().await.is_ok() {
        let detail = format!("{payload} arrived; the way back can be tested only with osd-net");
        return Finding::ok(check, detail);
    }
    let ip = client.connection.peer_addr().socket().ip();
    let fix = format!("tracepath {ip}    # give every host and switch the same MTU");
    let detail = format!("{payload} did not get through, though small frames do");
    Finding::failure(check, detail, fix)
}
