//! Paths and devices that fail under load.

use osd_net::{Connection, Counter, Policy, Transport};
use osd_net_rdma::verbs::{Libibverbs, Verbs};
use osd_net_rdma::{Settings, Stat};
use osd_net_tests::daemon::{Daemon, command};
use osd_net_tests::lab::{Process, shell};
use osd_net_tests::numbered::{expect, send, stream};
use osd_net_tests::rig::{Node, Rig};
use osd_net_tests::spy::{Spy, Trick};
use osd_net_tests::wait::until;

use crate::daemons::{RDMA, flags};
use crate::{RXE0, RXE1, RXE2};

async fn lossless(from: &Rig, to: &Rig) -> (Node, Connection, Node) {
    from.pair(
        from.client().policy(Policy::lossless_client()),
        to.osd(0).policy(Policy::stateful_server()),
    )
    .await
}

fn len(n: u64) -> usize {
    if n.is_multiple_of(100) { 100_000 } else { n as usize % 2000 }
}

pub async fn twenty_thousand_messages_cross_fifty_queue_pair_errors() {
    let spy = Spy::default();
    let rig = Rig::rdma(RXE0, spy.clone(), Settings::default());
    let (client, connection, server) = lossless(&rig, &rig).await;
    for round in 0..50 {
        let first = round * 400;
        until("it is back on RDMA", || {
            let links = client.count(Counter::Reconnects) + 1;
            links > round
                && [&client, &server].iter().all(|it| it.count(Counter::RdmaUpgrades) == links)
        });
        // Whichever side posts next fails, with messages on their way and more to come.
        send(&connection, first..first + 300, len).await;
        expect(&server, first..first + 20, len).await;
        spy.play(Trick::Fail);
        tokio::join!(
            send(&connection, first + 300..first + 400, len),
            expect(&server, first + 20..first + 400, len)
        );
        assert!(spy.has_played());
    }
    until("the last has resumed", || client.count(Counter::Reconnects) >= 50);
    assert!(rig.device().stat(Stat::FlushedUnsignalled) > 0);
    drop((client, server));
    rig.expect_all_returned();
}

/// The sockets between two local addresses go over loopback, so the link carries only RDMA.
pub async fn a_lossless_session_leaves_a_cut_path_and_returns_with_it() {
    let on = |ip, device: &str| {
        Rig::rdma(ip, Libibverbs, Settings { device: Some(device.into()), ..Settings::default() })
    };
    let (from, to) = (on(RXE1, "rxe1"), on(RXE2, "rxe2"));
    let (client, connection, server) = lossless(&from, &to).await;

    send(&connection, 0..3000, len).await;
    expect(&server, 0..100, len).await;
    shell("ip link set va down");
    expect(&server, 100..3000, len).await;
    until("it says why it is on TCP", || {
        connection.fallback_reason().is_some_and(|why| why.contains("is down"))
    });
    assert!(connection.transport() == Transport::Tcp && client.count(Counter::RdmaFallbacks) > 0);

    shell("ip link set va up");
    until("it returns", || connection.transport() == Transport::Rdma);
    let before = to.device().stat(Stat::Reads);
    stream(&connection, &server, 3000..3500, len).await;
    assert_eq!(to.device().stat(Stat::Reads), before + 5);
}

pub async fn deleting_a_device_neither_crashes_nor_hangs_the_daemon() {
    let ip = "203.0.113.1";
    shell(&format!("ip link add d9 type dummy && ip addr add {ip}/24 dev d9 && ip link set d9 up"));
    shell("rdma link add rxe9 type rxe netdev d9");
    let has_address = |port: &osd_net_rdma::verbs::Port| {
        port.gids.iter().any(|gid| gid.value.to_canonical().to_string() == ip)
    };
    until("it has its address", || Libibverbs.ports().unwrap().iter().any(has_address));

    let daemon = Daemon::start(&flags(ip));
    let devices = || daemon.admin("rdma status")["devices"].clone();
    let mut load = command("bench-osd", &format!("{RDMA} --addr {} --seconds 100", daemon.addr));
    let mut load = Process::spawn(
        load.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()),
    );
    until("the load is on", || devices()[0]["counters"]["sends"].as_u64().unwrap() > 50);
    // The kernel holds this up until every process has closed the device.
    shell("rdma link delete rxe9");

    assert_eq!(load.wait().code(), Some(1), "the lossy session's end is reported");
    assert!(daemon.log().contains("RDMA device rxe9 is lost"), "{}", daemon.log());
    assert_eq!(daemon.bench(&format!("{RDMA} --verify --ops 100"))["transport"], "tcp");
    daemon.stop();
}
