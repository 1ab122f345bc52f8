use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Finding, Verdict, without_rdma};
use crate::cluster::Monitor;
use crate::config::StackType;
use crate::note::Note;
use crate::{
    Connection, EntityAddr, EntityName, EntityType, Error, Inbox, Network, Received, Transport,
};

/// Many frames of the largest MTU, and enough for an RDMA READ.
const LARGE: usize = 256 << 10;

/// Tests the path to an OSD's public address step by step: TCP, authentication, RDMA, and large
/// frames. It stops at a step that the later ones need, and touches no object.
pub async fn examine_path(network: &Network, addr: EntityAddr) -> Vec<Finding> {
    let ours = network.clone();
    let examined = network.workers.spawn(async move {
        let mut findings = Vec::new();
        if let Err(last) = examine(&ours, addr, &mut findings).await {
            findings.push(last);
        }
        findings
    });
    examined.await.unwrap_or_else(|error| vec![failure("tcp", error, "osd-netctl doctor")])
}

fn failure(check: &'static str, detail: impl ToString, fix: impl ToString) -> Finding {
    Finding::bad(check, Verdict::Failure, detail, fix)
}

async fn examine(
    network: &Network,
    addr: EntityAddr,
    findings: &mut Vec<Finding>,
) -> Result<(), Finding> {
    let (config, socket) = (network.config(), addr.socket());
    let patience = config.options.ms_connection_ready_timeout;
    findings.push(reach(addr, patience).await?);

    let refused = |error: &dyn std::fmt::Display| {
        let fix = format!(
            "ceph-authtool --list KEYRING    # compare {} on both hosts",
            config.options.name
        );
        failure("authentication", error, fix)
    };
    let monitor = match config.options.mon_host.is_empty() {
        true => None,
        false => {
            let silent = |_| {
                failure(
                    "monitor",
                    format!("no monitor of mon_host answers within {patience:?}"),
                    "ceph status",
                )
            };
            Some(
                timeout(patience, Monitor::connect(network))
                    .await
                    .map_err(silent)?
                    .map_err(|error| refused(&error))?,
            )
        }
    };
    let name =
        monitor.as_ref().map_or(EntityName::client(fastrand::i64(1..)), Monitor::client_name);
    let dial = async |stack| {
        let ((handler, inbox), mut builder) = (Inbox::new(), network.messenger(name));
        builder.stack = stack;
        let messenger = builder.build(handler);
        messenger
            .connect(EntityType::OSD, addr)
            .await
            .map(|connection| (connection, inbox, messenger))
    };

    let (connection, inbox, _messenger) =
        dial(StackType::Rdma).await.map_err(|error| match error {
            Error::Auth(_) => refused(&error),
            Error::Rdma(_) => failure("rdma", error, "osd-netctl doctor    # on both hosts"),
            _ => failure(
                "handshake",
                error,
                format!("ss -ltnp 'sport = {}'    # on the peer", socket.port()),
            ),
        })?;
    let who = connection.peer_name().map(|it| it.to_string()).unwrap_or_default();
    let key = if network.auth.dial_with.is_some() {
        format!("as {}", config.options.name)
    } else {
        "without a key".into()
    };
    findings.push(Finding::ok(
        "authentication",
        format!("{who} accepts us {key}, in {} mode", connection.mode()),
    ));

    findings.push(match (connection.transport(), connection.fallback_reason()) {
        (Transport::Tcp, why) => {
            let why = why.unwrap_or("this build has no RDMA".into());
            let is_blocked = why.contains("though TCP works") || why.contains("does not answer");
            let (detail, fix) = match is_blocked {
                true => (
                    format!("RDMA is blocked, though TCP passes: {why}"),
                    "sudo iptables -I INPUT -p udp --dport 4791 -j ACCEPT    # on both hosts; and compare their MTUs",
                ),
                false => (why, "osd-netctl doctor --ms-type async+rdma    # on both hosts"),
            };
            Finding::bad("rdma", without_rdma(config), detail, fix)
        }
        (transport, _) => Finding::ok("rdma", format!("the connection moved to {transport}")),
    });

    findings.push(large_frames(&connection, &inbox, patience).await);
    // Heartbeats and fallbacks need TCP too, unless the peer will have none.
    if connection.transport() == Transport::Rdma
        && let Ok((connection, inbox, _messenger)) = dial(StackType::Posix).await
    {
        findings.push(large_frames(&connection, &inbox, patience).await);
    }
    Ok(())
}

async fn reach(addr: EntityAddr, patience: Duration) -> Result<Finding, Finding> {
    let (socket, began) = (addr.socket(), Instant::now());
    let route =
        format!("ip route get {0} && ping -c 3 {0}    # and check the firewalls", socket.ip());
    match timeout(patience, TcpStream::connect(socket)).await.map(|it| it.map_err(Error::from)) {
        Ok(Ok(_)) => Ok(Finding::ok(
            "tcp",
            format!("{socket} accepts connections, in {:.1?}", began.elapsed()),
        )),
        Ok(Err(error @ Error::Refused)) => {
            Err(failure("tcp", format!("{socket}: {error}"), "ss -ltnp    # on the peer"))
        }
        Ok(Err(error)) => Err(failure("tcp", format!("{socket}: {error}"), route)),
        Err(_) => {
            Err(failure("tcp", format!("{socket} does not answer within {patience:?}"), route))
        }
    }
}

/// An osd-net daemon sends the data back. Ceph does not, but closes only once it has read it all.
async fn large_frames(connection: &Connection, inbox: &Inbox, patience: Duration) -> Finding {
    let (check, size) =
        ("large frames", format!("{} KiB over {}", LARGE >> 10, connection.transport()));
    let echoes = async |len| {
        let _ = connection.try_send(Note::Inquiry.encode().with_data(vec![0; len]));
        let echo = async {
            while !matches!(inbox.recv().await?, Received::Message(_, it) if it.data.len() == len) {
            }
            Some(())
        };
        matches!(timeout(patience / 3, echo).await, Ok(Some(())))
    };
    let (is_osd_net, is_echoed) = (echoes(1).await, echoes(LARGE).await);
    if is_echoed {
        return Finding::ok(check, format!("{size} went there and back"));
    } else if !is_osd_net && connection.close().await.is_ok() {
        return Finding::ok(
            check,
            format!("{size} arrived; the way back can be tested only with osd-net"),
        );
    }
    let fix = format!(
        "tracepath {}    # give every host and switch the same MTU",
        connection.peer_addr().socket().ip()
    );
    failure(check, format!("{size} did not get through, though small frames do"), fix)
}
