//! Queue pairs, links and devices that fail under load.

use osd_net::{Counter, Transport};
use osd_net_rdma::verbs::{Libibverbs, Port, Verbs};
use osd_net_rdma::{Settings, Stat};
use osd_net_tests::daemon::{Daemon, command};
use osd_net_tests::faulty_verbs::{Fault, FaultyVerbs};
use osd_net_tests::lab::{Process, shell};
use osd_net_tests::numbered::{expect, send, stream};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;

use crate::support::{RDMA, RXE0, daemon_flags, rigs_across_the_link};

/// One message in a hundred is long enough for an RDMA READ.
fn message_len(n: u64) -> usize {
    if n.is_multiple_of(100) { 100_000 } else { n as usize % 2000 }
}

pub(crate) async fn twenty_thousand_messages_survive_fifty_queue_pair_errors() {
    let verbs = FaultyVerbs::default();
    let rig = Rig::rdma(RXE0, verbs.clone(), Settings::default());
    let (client, connection, server) = rig.lossless_pair(&rig).await;
    for round in 0..50 {
        let first = round * 400;
        until("the session is back on RDMA", || {
            let links = client.count(Counter::Reconnects) + 1;
            links > round
                && [&client, &server].iter().all(|node| node.count(Counter::RdmaUpgrades) == links)
        });
        send(&connection, first..first + 300, message_len).await;
        expect(&server, first..first + 20, message_len).await;
        // The QP of whichever side posts next fails, while messages are in flight and more follow.
        verbs.inject(Fault::QpError);
        tokio::join!(
            send(&connection, first + 300..first + 400, message_len),
            expect(&server, first + 20..first + 400, message_len)
        );
        assert!(!verbs.has_pending_fault());
    }
    until("the session has resumed after the last error", || {
        client.count(Counter::Reconnects) >= 50
    });
    assert!(rig.device().stat(Stat::FlushedUnsignalled) > 0);
    drop((client, server));
    rig.expect_all_returned();
}

/// TCP between two local addresses uses loopback, so taking the link down affects only RDMA.
pub(crate) async fn a_lossless_session_falls_back_while_the_link_is_down_and_upgrades_again() {
    let [from, to] = rigs_across_the_link(&Settings::default());
    let (client, connection, server) = from.lossless_pair(&to).await;

    send(&connection, 0..3000, message_len).await;
    expect(&server, 0..100, message_len).await;
    shell("ip link set va down");
    expect(&server, 100..3000, message_len).await;
    until("the fallback reason names the port", || {
        connection.fallback_reason().is_some_and(|why| why.contains("is down"))
    });
    assert!(connection.transport() == Transport::Tcp && client.count(Counter::RdmaFallbacks) > 0);

    shell("ip link set va up");
    until("the session is back on RDMA", || connection.transport() == Transport::Rdma);
    let before = to.device().stat(Stat::Reads);
    stream(&connection, &server, 3000..3500, message_len).await;
    assert_eq!(to.device().stat(Stat::Reads), before + 5);
}

pub(crate) async fn deleting_a_device_neither_crashes_nor_hangs_the_daemon() {
    let ip = "203.0.113.1";
    shell(&format!("ip link add d9 type dummy && ip addr add {ip}/24 dev d9 && ip link set d9 up"));
    shell("rdma link add rxe9 type rxe netdev d9");
    let has_address =
        |port: &Port| port.gids.iter().any(|gid| gid.value.to_canonical().to_string() == ip);
    until("the new device has its GID", || Libibverbs.ports().unwrap().iter().any(has_address));

    let daemon = Daemon::start(&daemon_flags(ip));
    let devices = || daemon.admin("rdma status")["devices"].clone();
    let mut load = command("bench-osd", &format!("{RDMA} --addr {} --seconds 100", daemon.addr));
    let mut load = Process::spawn(
        load.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()),
    );
    until("the load has started", || devices()[0]["counters"]["sends"].as_u64().unwrap() > 50);
    // This command blocks until every process has closed the device.
    shell("rdma link delete rxe9");

    assert_eq!(load.wait().code(), Some(1), "the lossy session's end is reported");
    assert!(daemon.log().contains("RDMA device rxe9 is lost"), "{}", daemon.log());
    assert_eq!(daemon.bench(&format!("{RDMA} --verify --ops 100"))["transport"], "tcp");
    daemon.stop();
}
